"""Defines what a condition is given, a `Call`, and what it returns, a `Risk`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from detaudit.ops.gpus import Gpu
from detaudit.record.forecast.target import target

# The atomic updates of one warp are issued together, so timing has little hold on their order.
WARP = 32
# Two terms give the same sum in either order, so it takes this many for the order to matter.
FEWEST_TERMS = 3
FLAG_SETTLES = "`torch.use_deterministic_algorithms(True)` settles it"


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
        if position < len(self.args):
            return self.args[position]
        return self.kwargs.get(name, default)

    def get(self, name: str, absent: Any = None) -> Any:
        """Return an argument that only some of the op's overloads or relatives have, or else `absent`."""
        if name in _parameters(self.func):
            return self[name]
        return absent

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
    _: KW_ONLY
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
        doubt = f"{reason}, but a call this small fits one warp and is likely to repeat, unlike a larger one"
        return Risk(row, doubt, certain=False, op=op)
    return Risk(row, reason, op=op)


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


@functools.cache
def _parameters(func: Any) -> dict[str, tuple[int, Any]]:
    """Map the name of each of the op's parameters to its position and its default."""
    declared = func._schema.arguments
    return {parameter.name: (position, parameter.default_value) for position, parameter in enumerate(declared)}
