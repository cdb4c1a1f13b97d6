"""Judges one call against the table of known ops, before the op runs.

Call `may_race` and `forecast` from a dispatch mode, with the mode popped. They read the values of the arguments, so on
a GPU they wait for it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from detaudit.ops.known import Flag, KnownOp
from detaudit.ops.table import by_id
from detaudit.record.forecast.conditions import attention, cudnn, indexing, reductions, vision, windows
from detaudit.record.forecast.conditions.call import Call, Condition, Risk


def _by_op(*groups: dict[str, Condition]) -> dict[str, Condition]:
    """Merge tables whose keys list several ops, separated by spaces, into one table with a key for each op."""
    return {op: condition for group in groups for ops, condition in group.items() for op in ops.split()}


_SPARSE = _by_op(reductions.SPARSE)
_CUDA = _SPARSE | _by_op(attention.CUDA, cudnn.CUDA, indexing.CUDA, reductions.CUDA, vision.CUDA, windows.CUDA)
_FORECAST = _CUDA | _by_op(cudnn.BETWEEN_PROCESSES)
# These conditions apply even when torch has a single thread.
_CPU_SERIAL = _by_op(reductions.CPU)
_CPU = _CPU_SERIAL | _by_op(indexing.CPU)

WATCHED: frozenset[str] = frozenset(_CUDA) | frozenset(_CPU)


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What a call is expected to do on CUDA."""

    row: str
    # This is the op that CUDA would run.
    op: str
    reason: str
    # A prediction that is not certain rests on a choice that cannot be seen, and is only a remark.
    certain: bool
    # The op would raise, since the deterministic flag is on and CUDA has no deterministic kernel for it.
    raises: bool = False


def may_race(op: str, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> KnownOp | None:
    """Return the row under which this call may vary when it is repeated, on the device where its tensors are."""
    device = _device(args)
    if device == "cpu":
        risk = _assess(_CPU if torch.get_num_threads() > 1 else _CPU_SERIAL, op, func, args, kwargs)
    elif device == "cuda":
        risk = _assess(_CUDA, op, func, args, kwargs)
    else:
        return None
    if risk is None or risk.reason is None:
        return None
    row = by_id(risk.row)
    return None if _switched(row) or _raises(row) else row


def forecast(op: str, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], on: str = "cuda") -> Prediction | None:
    """Predict whether this call would vary or raise on CUDA, or on the GPU that `on` names, as in `cuda:a100`.

    Pass forward ops too, since the backward of attention is judged by what its forward showed.
    """
    risk = _assess(_FORECAST, op, func, args, kwargs, on) if _device(args) in ("cpu", "cuda") else None
    if risk is None or _switched(row := by_id(risk.row)):
        return None
    if _raises(row):
        reason = "`torch.use_deterministic_algorithms(True)` is on, and CUDA has no deterministic kernel for this op"
        if risk.may_not_run:
            reason += ", unless cuDNN takes the call"
        return Prediction(row=row.id, op=risk.op or op, reason=reason, certain=not risk.may_not_run, raises=True)
    if risk.reason is None:
        return None
    return Prediction(row=row.id, op=risk.op or op, reason=risk.reason, certain=risk.certain)


def _device(args: Sequence[Any]) -> str | None:
    first = args[0] if args else None
    if isinstance(first, list | tuple) and first:
        first = first[0]
    return first.device.type if isinstance(first, torch.Tensor) else None


def _assess(
    conditions: dict[str, Condition],
    op: str,
    func: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    on: str = "cuda",
) -> Risk | None:
    if op not in conditions:
        return None
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    if any(tensor.layout != torch.strided for tensor in tensors) != (op in _SPARSE):
        return None
    # Reading a subclass would run its code, collectives included, and reading anything breaks a graph capture.
    if any(type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for tensor in tensors):
        return None
    if _device(args) == "cuda" and torch.cuda.is_current_stream_capturing():
        return None
    try:
        with torch.no_grad():
            return conditions[op](Call(op, func, args, kwargs, on))
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
        # Arguments that make no sense are for the op itself to reject, in its own words.
        return None


def _strict() -> bool:
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()


def _switched(row: KnownOp) -> bool:
    """Return whether the deterministic flag has switched the row's ops to a deterministic kernel."""
    on = _strict() if row.strict_only else torch.are_deterministic_algorithms_enabled()
    return on and row.flag is Flag.SWITCHES


def _raises(row: KnownOp) -> bool:
    return row.flag is Flag.RAISES and _strict()
