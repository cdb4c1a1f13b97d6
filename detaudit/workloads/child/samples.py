"""For `--vary batch`: gives a model each sample of its batch alone, and without its padding."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from detaudit.errors import RunError
from detaudit.record import internals
from detaudit.record.sides.parts import Part
from detaudit.tensors import contents, dtype_and_shape, rebuild
from detaudit.workloads.child.arguments import Arguments
from detaudit.workloads.child.loops import BuiltModel, Loop
from detaudit.workloads.child.watcher import Watcher
from detaudit.workloads.snapshot import Snapshot

_MASK = "attention_mask"
# An image has one of these numbers of channels.
_CHANNELS = (1, 3, 4)


class Samples:
    """A model's inputs, taken apart into samples."""

    def __init__(self, built: BuiltModel, axis: int) -> None:
        self._axis = axis
        self._built = built
        self._inputs = Arguments(built.model, built.args, built.kwargs).by_name
        tensors = _tensors_by_path(self._inputs)
        self._mask = _padding_mask(tensors) if axis == 0 else None
        first = next(iter(self._inputs.values()), None)
        # A batch may be a Python list of samples, instead of a tensor with a batch axis.
        self._is_list = _is_list_of_samples(first) and not any(map(torch.is_tensor, self._inputs.values()))
        self.size = len(first) if self._is_list and first else self._length_of_axis(tensors)
        if self.size < 2:
            shapes = ", ".join(
                f"{path} is {dtype_and_shape(tensor.dtype, tuple(tensor.shape))}" for path, tensor in tensors[:4]
            )
            raise RunError(
                f"the inputs have no batch of two or more samples along axis {axis} ({shapes or 'no tensor'}); "
                "give a larger batch, or name another axis, as in `batch=1`"
            )
        self.description = self._describe(tensors)

    def __iter__(self) -> Iterator[tuple[Part, Arguments]]:
        positional_count = len(self._built.args)
        for row in range(self.size):
            part = self._part(row)
            # A sample that is all padding has nothing to compare.
            if part.length and not part.kept:
                continue
            values = [self._sample(name, value, part) for name, value in self._inputs.items()]
            keywords = dict(zip(self._built.kwargs, values[positional_count:], strict=True))
            yield part, Arguments(self._built.model, values[:positional_count], keywords)

    def _length_of_axis(self, tensors: list[tuple[str, Tensor]]) -> int:
        """Return the size of the batch, by the mask or else by the first tensor that has the batch axis."""
        if self._mask is not None:
            return self._mask.shape[self._axis]
        for _, tensor in tensors:
            if tensor.dim() > self._axis:
                return tensor.shape[self._axis]
        return 0

    def _describe(self, tensors: list[tuple[str, Tensor]]) -> str:
        if self._is_list:
            how = "as the entries of a list"
        else:
            split = [path for path, tensor in tensors if self._is_split(tensor)]
            how = f"along axis {self._axis} of {', '.join(split[:6])}"
        if self._mask is not None and not self._mask.bool().all():
            how += ", without their padding"
        return f"the batch was split into {self.size} samples {how}"

    def _part(self, row: int) -> Part:
        """Return where one sample lies in the batch, and which of its positions are not padding."""
        rows = range(row, row + 1)
        if self._mask is None:
            return Part(rows=rows, batch=self.size, kept=(), length=0)
        kept = tuple(self._mask[row].nonzero().flatten().tolist())
        return Part(rows=rows, batch=self.size, kept=kept, length=self._mask.shape[1])

    def _is_split(self, tensor: Tensor) -> bool:
        return tensor.dim() > self._axis and tensor.shape[self._axis] == self.size

    def _is_split_by_entry(self, value: object) -> bool:
        """Return whether the value is a sequence with one entry for each sample."""
        if not isinstance(value, list | tuple) or len(value) != self.size:
            return False
        return self._is_list or (isinstance(value, list) and not contents(value).tensors)

    def _follows_mask(self, name: str) -> bool:
        """Return whether the input has the mask's positions. A decoder's inputs and labels have their own."""
        config = getattr(self._built.model, "config", None)
        if name == "labels" and getattr(config, "is_encoder_decoder", False):
            return False
        return "decoder" not in name

    def _sample(self, name: str, value: Any, part: Part) -> Any:
        """Return one sample's share of the input called `name`."""
        row = part.rows.start
        if self._is_split_by_entry(value):
            return type(value)([value[row]])
        if self._is_list:
            return value
        drops_padding = part.is_trimmed and self._follows_mask(name)

        def cut(tensor: Tensor) -> Tensor:
            if not self._is_split(tensor):
                return tensor
            sample = tensor.narrow(self._axis, row, 1)
            if drops_padding and tensor.shape[1:2] == (part.length,):
                return sample[:, list(part.kept)]
            return sample

        return rebuild(value, cut)


def _tensors_by_path(inputs: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
    found = []
    for name, value in inputs.items():
        found += [(f"{name}{path}", tensor) for path, tensor in contents(value).tensors]
    return found


def _padding_mask(tensors: list[tuple[str, Tensor]]) -> Tensor | None:
    """Return the first attention mask that is not a decoder's, if it has the shape `[batch, positions]`."""
    for path, tensor in tensors:
        if path.endswith((_MASK, f"'{_MASK}']")) and "decoder" not in path:
            return tensor if tensor.dim() == 2 else None
    return None


def _is_list_of_samples(value: object) -> bool:
    """Return whether this is a list of samples, as a detector takes its images, and not a list of batches."""
    if not isinstance(value, list) or len(value) < 2:
        return False
    if not all(isinstance(item, Tensor) and item.dim() > 0 for item in value):
        return all(isinstance(item, Mapping | str) for item in value)
    are_images = all(item.dim() == 3 and len(item) in _CHANNELS for item in value)
    # Tensors of one batch would all have its size as their length.
    lengths = {len(item) for item in value}
    return are_images or len(lengths) > 1


class SampleLoop(Loop):
    """The forward loop, run once for each sample. Each finds the model in the state that the whole batch did."""

    def __init__(self, built: BuiltModel, spec: Mapping[str, Any], watcher: Watcher, axis: int) -> None:
        super().__init__(built, spec, watcher)
        self._samples = Samples(built, axis)

    def _forward(self, arguments: Arguments) -> None:
        self._watcher.remark(self._samples.description)
        with ExitStack() as undo:
            internals.allow_single_values(undo)
            for _ in self._steps(arguments.by_name):
                before = Snapshot(self._model, parameters=False)
                for part, sample in self._samples:
                    if self._watcher.wants_sample(part):
                        before.restore()
                        self._call(sample)
