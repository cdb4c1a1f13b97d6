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

# Each of these tables maps the name of an op to its condition.
_CUDA = reductions.SPARSE | attention.CUDA | cudnn.CUDA | indexing.CUDA | reductions.CUDA | vision.CUDA | windows.CUDA
_FORECAST = _CUDA | cudnn.BETWEEN_PROCESSES
# These conditions apply even when torch has a single thread.
_CPU_SERIAL = reductions.CPU
_CPU = _CPU_SERIAL | indexing.CPU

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
        conditions = _CPU if torch.get_num_threads() > 1 else _CPU_SERIAL
    elif device == "cuda":
        conditions = _CUDA
    else:
        return None
    risk = _assess(conditions, op, func, args, kwargs)
    if risk is None or risk.reason is None:
        return None
    row = by_id(risk.row)
    if _is_switched(row) or _raises(row):
        return None
    return row


def forecast(op: str, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], on: str = "cuda") -> Prediction | None:
    """Predict whether this call would vary or raise on CUDA, or on the GPU that `on` names, as in `cuda:a100`.

    Pass forward ops too, since the backward of attention is judged by what its forward showed.
    """
    if _device(args) not in ("cpu", "cuda"):
        return None
    risk = _assess(_FORECAST, op, func, args, kwargs, on)
    if risk is None:
        return None
    row = by_id(risk.row)
    if _is_switched(row):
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
    """Return the type of device that the first argument is on, if that is a tensor or a list of them."""
    first = args[0] if args else None
    if isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, torch.Tensor):
        return first.device.type
    return None


def _assess(
    conditions: dict[str, Condition],
    op: str,
    func: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    on: str = "cuda",
) -> Risk | None:
    """Evaluate the op's condition, if it has one and its arguments can be read without harm."""
    if op not in conditions:
        return None
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    # The conditions of sparse products are only for sparse operands, and all others only for dense ones.
    has_sparse = any(tensor.layout != torch.strided for tensor in tensors)
    needs_sparse = op in reductions.SPARSE
    if has_sparse != needs_sparse:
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


def _flag_is_strict() -> bool:
    """Return whether the deterministic flag is on, and is not set to warn only."""
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()


def _is_switched(row: KnownOp) -> bool:
    """Return whether the deterministic flag has switched the row's ops to a deterministic kernel."""
    if row.flag is not Flag.SWITCHES:
        return False
    if row.strict_only:
        return _flag_is_strict()
    return torch.are_deterministic_algorithms_enabled()


def _raises(row: KnownOp) -> bool:
    return row.flag is Flag.RAISES and _flag_is_strict()
