"""Forces the draws of torch's generators to extreme values."""

from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.chance.extremes import Forcing, Outcome
from detaudit.record.signatures import Signature

_UNIFORM = ("aten.rand", "aten.rand_like")
# Each of these does nothing but draw, so it can be called again.
_DRAWS = (
    *_UNIFORM,
    "aten.randn",
    "aten.randn_like",
    "aten.randint",
    "aten.randint_like",
    "aten.normal",
    "aten.normal_",
    "aten.uniform_",
    "aten.bernoulli",
    "aten.bernoulli_",
    "aten.multinomial",
    "aten.poisson",
    "aten.exponential_",
)


def has_extremes(op: Signature, args: tuple[Any, ...], result: object) -> bool:
    """Return whether the op's result is a draw that can be forced.

    A result that is a `Parameter` is not. Initial weights show a difference by themselves, unless they are overwritten.
    """
    # With no bounds, `random_` is taken to be making a seed.
    is_bounded = op.name == "aten.random_" and len(args) > 1
    if op.name not in _DRAWS and not is_bounded:
        return False
    if type(result) is not torch.Tensor or result.layout is not torch.strided:
        return False
    return not (result.is_complex() or result.is_meta or result.is_nested)


def force_op(
    forcing: Forcing, op: Signature, args: tuple[Any, ...], kwargs: dict[str, Any], drawn: torch.Tensor
) -> None:
    """Force `drawn` in place.

    A uniform draw gets one value at the edge of its range. Any other is replaced by the most extreme of many draws.
    """
    with internals.plain_torch():
        if op.name in _UNIFORM and drawn.dtype in (torch.float32, torch.float64):
            first_element = (0,) * drawn.dim()
            drawn[first_element] = forcing.uniform
            return
        values = [drawn.clone()]
        for _ in range(forcing.tries // drawn.numel()):
            values.append(op.call(*args, **kwargs).clone())
        drawn.copy_(values[forcing.index_of_extreme(_outcomes(values))])


def _outcomes(values: list[torch.Tensor]) -> list[Outcome]:
    drawn = torch.stack(values).reshape(len(values), -1).cpu().double()
    return list(zip(drawn.amin(1).tolist(), drawn.amax(1).tolist(), strict=True))
