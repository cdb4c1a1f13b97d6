"""Brings out faults that often hide: rare races, and memory that is read before it is written.

An op that is known to race is repeated until it gives another result. New memory is filled with a value that differs
from run to run.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from detaudit.record import internals, tensor_parts
from detaudit.record.intervene.arrays import MAX_FILL, float_filler
from detaudit.record.signatures import Signature
from detaudit.record.values.expanded import copy_without_repeats
from detaudit.record.values.host import same_bits

# This many calls are repeated at each site.
CALLS_TO_PROVOKE = 2
MAX_REPEATS = 200
MIN_REPEATS = 3
SECONDS_FOR_ONE_CALL = 0.25
SECONDS_FOR_ONE_RUN = 5.0
# A pattern of zeros and ones repeats after this many elements.
_PATTERN_LENGTH = 61
# A filler is a number, or a pattern of zeros and ones.
Fill = float | tuple[int, ...]


def filler(tensor: torch.Tensor, run: int, salt: int) -> Fill:
    """Return this run's filler for unwritten memory: finite, so that zero times it is zero, or a valid index."""
    if tensor.is_floating_point() or tensor.is_complex():
        return float_filler(run, salt)
    # Only 0 and 1 are safe indices. Recordings know nothing of each other, so each takes its own pattern of them.
    if salt:
        return _pattern(run + salt)
    return run % 2


@functools.cache
def _pattern(number: int) -> tuple[int, ...]:
    bits = xxh3_64_intdigest(str(number).encode())
    return tuple((bits >> position) & 1 for position in range(_PATTERN_LENGTH))


def filled_values(tensor: torch.Tensor, value: Fill) -> float | torch.Tensor:
    """Return what `tensor` holds when filled with `value`: the number itself, or the pattern in the tensor's shape."""
    if not isinstance(value, tuple):
        return value
    pattern = torch.tensor(value, dtype=torch.uint8, device=tensor.device)
    repeated = pattern.repeat(tensor.numel() // _PATTERN_LENGTH + 1)
    return repeated[: tensor.numel()].view(tensor.shape).to(tensor.dtype)


def fill(tensor: torch.Tensor, value: Fill) -> bool:
    """Fill a new allocation, and return whether that could be done."""
    if torch.are_deterministic_algorithms_enabled():
        torch_has_filled_it = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
        if torch_has_filled_it:
            return False
    if tensor.is_meta or tensor_parts.parts(tensor) is not None:
        return False
    if not 0 < tensor.numel() * tensor.element_size() <= MAX_FILL:
        return False
    try:
        with internals.syncs_allowed():
            values = filled_values(tensor, value)
        if isinstance(values, torch.Tensor):
            tensor.copy_(values)
        else:
            tensor.fill_(values)
    except RuntimeError:
        # The dtype has no arithmetic, or the strides overlap.
        return False
    return True


class RepeatableCall:
    """An op with its arguments as they were before it ran, so that it can run again.

    Given the `generator` that the op is about to draw from, each repeat draws the same numbers from a copy of it.
    """

    def __init__(
        self,
        signature: Signature,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        generator: torch.Generator | None = None,
    ) -> None:
        self.signature = signature
        self.args, self.kwargs = self._with_copies(args, kwargs)
        self._generator = None if generator is None else generator.clone_state()

    def _with_copies(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments, with a copy in place of each that the op writes."""
        written = {*self.signature.written, *self.signature.workspaces}
        values = []
        for name, value in self.signature.named(args, kwargs):
            if name in written:
                value = _clone(value)
            values.append(value)
        positional = values[: len(args)]
        by_keyword = values[len(args) :]
        return tuple(positional), dict(zip(kwargs, by_keyword, strict=True))

    def given(self) -> tuple[list[torch.Tensor], int]:
        """Return all that the outcome should follow from: the tensors that are read, and a hash of the rest."""
        tensors, constants = self.signature.read(self.args, self.kwargs)
        if self._generator is not None:
            tensors = [*tensors, self._generator.get_state()]
        return tensors, constants

    def again(self) -> list[torch.Tensor]:
        """Run the op on fresh copies of the arguments that it writes, and return its outputs."""
        args, kwargs = self._with_copies(self.args, self.kwargs)
        if self._generator is not None:
            kwargs["generator"] = self._generator.clone_state()
        result = self.signature.call(*args, **kwargs)
        return self.signature.outputs(result, self.signature.written_by(args, kwargs))


class Repeater:
    """Repeats calls within a budget of time, to see whether they vary."""

    def __init__(self) -> None:
        self._seconds_left = SECONDS_FOR_ONE_RUN
        self.repeats = 0

    def prefer_other(
        self,
        again: Callable[[], list[torch.Tensor]],
        outputs: list[torch.Tensor],
        keep: Callable[[list[torch.Tensor], list[torch.Tensor]], None] | None = None,
    ) -> bool:
        """Repeat a call, and if another outcome turns up, put that in `outputs` and return True.

        `keep` is given both outcomes first. Any outcome could have been this run's, and going on with a rare one shows
        whether it matters.
        """
        others = self.other_outcome(again, outputs)
        if others is None:
            return False
        if keep:
            keep(outputs, others)
        hand_on(others, outputs)
        return True

    def other_outcome(
        self, again: Callable[[], list[torch.Tensor]], outputs: list[torch.Tensor]
    ) -> list[torch.Tensor] | None:
        """Return the first repeat's outcome that differs from `outputs`, or None if the budget runs out first."""
        started = time.monotonic()
        limit = min(SECONDS_FOR_ONE_CALL, self._seconds_left)
        try:
            for repeat in range(MAX_REPEATS):
                if repeat >= MIN_REPEATS and time.monotonic() - started > limit:
                    break
                self.repeats += 1
                other = again()
                if not all(map(same_bits, outputs, other)):
                    return other
            return None
        finally:
            self._seconds_left -= time.monotonic() - started


def hand_on(outcome: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
    """Write `outcome` over `outputs`, so that the program goes on with it."""
    for tensor, values in zip(outputs, outcome, strict=False):
        if tensor.shape == values.shape and not same_bits(tensor, values):
            _write_over(tensor, values)


def _write_over(tensor: torch.Tensor, values: torch.Tensor) -> None:
    # A compiled graph may return an expanded tensor.
    is_expanded = tensor.layout is torch.strided and not tensor.is_nested and 0 in tensor.stride()
    if is_expanded:
        copy_without_repeats(tensor, values)
    else:
        tensor.copy_(values)


def _clone(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_clone(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value
