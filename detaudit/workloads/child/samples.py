"""For `--vary batch`: gives a model each sample of its batch alone, and without its padding."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from detaudit.errors import RunError
from detaudit.record import internals
from detaudit.record.sides.parts import Part
from detaudit.tensors import contents, label, rebuild
from detaudit.workloads.child.arguments import Arguments
from detaudit.workloads.child.loops import BuiltModel, Loop
from detaudit.workloads.child.watcher import Watcher
from detaudit.workloads.snapshot import Snapshot

MASK = "attention_mask"
_CHANNELS = (1, 3, 4)


class Samples:
    """A model's inputs, taken apart into samples."""

    def __init__(self, built: BuiltModel, axis: int) -> None:
        self._axis, self._built = axis, built
        self._inputs = Arguments(built.model, built.args, built.kwargs).by_name
        tensors = [(f"{name}{path}", t) for name, value in self._inputs.items() for path, t in contents(value).tensors]
        mask = next((t for name, t in tensors if name.endswith((MASK, f"'{MASK}']")) and "decoder" not in name), None)
        self._mask = mask if mask is not None and mask.dim() == 2 and axis == 0 else None
        first = next(iter(self._inputs.values()), None)
        # A "listed" batch is a Python list of samples, instead of a tensor with a batch axis.
        self._listed = _is_list_of_samples(first) and not any(map(torch.is_tensor, self._inputs.values()))
        sizes = [t.shape[axis] for t in (self._mask, *(t for _, t in tensors)) if t is not None and t.dim() > axis]
        self.size = len(first) if self._listed and first else next(iter(sizes), 0)
        if self.size < 2:
            shapes = ", ".join(f"{name} is {label(t.dtype, tuple(t.shape))}" for name, t in tensors[:4])
            raise RunError(
                f"the inputs have no batch of two or more samples along axis {axis} ({shapes or 'no tensor'}); "
                "give a larger batch, or name another axis, as in `batch=1`"
            )
        split = [name for name, tensor in tensors if self._is_split(tensor)]
        how = "as the entries of a list" if self._listed else f"along axis {axis} of {', '.join(split[:6])}"
        padded = self._mask is not None and not bool(self._mask.bool().all())
        self.description = f"the batch was split into {self.size} samples {how}" + ", without their padding" * padded

    def __iter__(self) -> Iterator[tuple[Part, Arguments]]:
        length = 0 if self._mask is None else self._mask.shape[1]
        for row in range(self.size):
            kept = () if self._mask is None else tuple(self._mask[row].nonzero().flatten().tolist())
            # A sample that is all padding has nothing to compare.
            if kept or not length:
                part = Part(rows=range(row, row + 1), batch=self.size, kept=kept, length=length)
                values = [self._sample(name, value, part) for name, value in self._inputs.items()]
                count = len(self._built.args)
                keywords = dict(zip(self._built.kwargs, values[count:], strict=True))
                yield part, Arguments(self._built.model, values[:count], keywords)

    def _is_split(self, tensor: Tensor) -> bool:
        return tensor.dim() > self._axis and tensor.shape[self._axis] == self.size

    def _sample(self, name: str, value: Any, part: Part) -> Any:
        """Return one sample's share of the input called `name`."""
        row = part.rows.start
        is_sequence = isinstance(value, list | tuple) and len(value) == self.size
        if self._listed or (is_sequence and isinstance(value, list) and not contents(value).tensors):
            return type(value)([value[row]]) if is_sequence else value
        has_decoder = getattr(getattr(self._built.model, "config", None), "is_encoder_decoder", False)
        trims = part.is_trimmed and "decoder" not in name and not (has_decoder and name == "labels")

        def cut(tensor: Tensor) -> Tensor:
            if not self._is_split(tensor):
                return tensor
            sample = tensor.narrow(self._axis, row, 1)
            return sample[:, list(part.kept)] if trims and tensor.shape[1:2] == (part.length,) else sample

        return rebuild(value, cut)


def _is_list_of_samples(value: object) -> bool:
    """Return whether this is a list of samples, as a detector takes its images, and not a list of batches."""
    if not isinstance(value, list) or len(value) < 2:
        return False
    if not all(isinstance(item, Tensor) and item.dim() for item in value):
        return all(isinstance(item, Mapping | str) for item in value)
    return all(item.dim() == 3 and len(item) in _CHANNELS for item in value) or len(set(map(len, value))) > 1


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
