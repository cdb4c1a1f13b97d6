"""Defines what a condition is given, a `Call`, and what it returns, a `Risk`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from detaudit.ops.gpus import Gpu
from detaudit.record.forecast.target import target

# The atomic updates of one warp are issued together, so timing has little hold on their order.
WARP = 32


class Call:
    """One call of an op, with its arguments by their names in the schema."""

    def __init__(self, op: str, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], forecast: str) -> None:
        self.op = op
        self.func = func
        self.args = args
        self.kwargs = kwargs
        self._forecast = forecast

    def __getitem__(self, name: str) -> Any:
        position, default = _parameters(self.func)[name]
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def get(self, name: str, absent: Any = None) -> Any:
        """Return an argument that only some of the op's overloads or relatives have, or else `absent`."""
        return self[name] if name in _parameters(self.func) else absent

    @property
    def device(self) -> torch.device:
        return torch.device(self.args[0].device)

    @property
    def gpu(self) -> Gpu:
        """The GPU that the call is judged for."""
        return target(self._forecast, self.device)


@dataclass(frozen=True)
class Risk:
    """The finding that a call falls under a row of the table of known ops.

    If `reason` is None, these arguments cannot make it vary, though the deterministic flag may still make it raise.
    """

    row: str
    reason: str | None
    # A risk that is not certain is only a remark in the report.
    certain: bool = True
    # This is the op that CUDA would run, if it is not the one that was called.
    op: str | None = None
    # CUDA may choose a deterministic kernel instead, which would not raise either.
    may_not_run: bool = False


Condition = Callable[[Call], Risk | None]


def race(row: str, reason: str | None, threads: int, op: str | None = None) -> Risk:
    """Return the risk of a CUDA kernel whose threads race. It is not certain if they all fit in one warp."""
    if reason and threads <= WARP:
        return Risk(
            row,
            f"{reason}, but a call this small fits one warp and is likely to repeat, unlike a larger one",
            False,
            op,
        )
    return Risk(row, reason, op=op)


def inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


@functools.cache
def _parameters(func: Any) -> dict[str, tuple[int, Any]]:
    return {each.name: (position, each.default_value) for position, each in enumerate(func._schema.arguments)}
