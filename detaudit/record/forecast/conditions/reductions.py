"""Conditions of scans, selections, losses, sparse products and solvers."""

import functools
import importlib.util
import math

import torch

from detaudit.record.forecast.conditions.call import WARP, Call, Condition, Risk, inexact
from detaudit.record.forecast.conditions.collisions import exact_limit

# These are lengths of a row. CUDA scans a row in tiles of some thousands of elements, depending on the GPU and the
# dtype, and it takes several tiles to race.
_SCAN_MAY_VARY = 8192
_SCAN_VARIES = 100_000
_FLAG_SETTLES = "`torch.use_deterministic_algorithms(True)` settles it"


def _long_scan(row: str, length: int) -> Risk | None:
    if length <= _SCAN_MAY_VARY:
        return None
    if length < _SCAN_VARIES:
        return Risk(row, f"a row of {length:,} elements may span enough of CUDA's tiles to vary", certain=False)
    return Risk(row, f"one row holds all {length:,} elements")


def _scan(call: Call) -> Risk | None:
    """Judge a cumulative sum or product. Only one over a single long row can vary."""
    values = call["self"]
    if values.numel() <= _SCAN_MAY_VARY or values.shape[call["dim"]] != values.numel():
        return None
    values = values.to(call.get("dtype") or values.dtype)
    if not inexact(values):
        return None
    if "logcumsumexp" in call.op:
        return _long_scan("cuda-cumprod", values.numel())
    if "cumprod" in call.op:
        # Nothing rounds among zeros and ones, or once the product has left the dtype's range.
        running = values.reshape(-1).abs().double().log().cumsum(0)
        limits = torch.finfo(values.dtype)
        in_range = (running > math.log(limits.tiny)) & (running < math.log(limits.max))
        return (
            _long_scan("cuda-cumprod", values.numel()) if (in_range & (running != 0))[_SCAN_MAY_VARY:].any() else None
        )
    whole = values.is_floating_point() and not values.frac().any()
    if whole and values.abs().double().sum() <= exact_limit(values.dtype):
        return None
    return _long_scan("cuda-cumsum", values.numel())


def _multinomial(call: Call) -> Risk | None:
    weights, draws = call["self"], call["num_samples"]
    if not call["replacement"] or draws == 1 or not _SCAN_MAY_VARY < weights.shape[-1] == weights.numel():
        return None
    reason = f"one of {draws:,} draws from {weights.numel():,} classes may fall on a boundary; {_FLAG_SETTLES}"
    return Risk("cuda-multinomial", reason, certain=False)


def _median(call: Call) -> Risk | None:
    values, dim = call["self"], call.get("dim")
    if dim is None:
        return None
    if values.dim() == 0 or values.numel() == 0:
        return Risk("cuda-median", None)
    # The median is found by sorting, since `median` itself may raise under the deterministic flag.
    ranks = ((~values.isnan()).sum(dim, keepdim=True) - 1).clamp(min=0) // 2
    ties = int((values == values.sort(dim).values.gather(dim, ranks)).sum(dim).max())
    reason = f"the median occurs {ties:,} times in one slice, so its index can change" if ties > 1 else None
    return Risk("cuda-median", reason, certain=values.shape[dim] > WARP)


@functools.cache
def _has_cute_topk() -> bool:
    return torch.__version__ >= "2.13" and all(map(importlib.util.find_spec, ("cutlass", "tvm_ffi")))


def _topk(call: Call) -> Risk | None:
    values, k = call["self"], call["k"]
    if k not in (64, 128, 256, 512, 1024) or values.dtype != torch.float32 or not _has_cute_topk():
        return None
    if not (call["largest"] and call["sorted"]) or call["dim"] % values.dim() != values.dim() - 1:
        return None
    top = values.topk(min(k + 1, values.shape[-1])).values
    if not (top[..., 1:] == top[..., :-1]).any():
        return None
    reason = f"values tie among the top {k}, and with enough rows the CuTe kernel is chosen; {_FLAG_SETTLES}"
    return Risk("cuda-topk", reason, certain=False)


def _histc(call: Call) -> Risk | None:
    values = call["self"]
    if not values.is_floating_point():
        return None
    large = values.numel() > exact_limit(values.dtype)
    return Risk("cuda-histc", f"one bin may count most of {values.numel():,} elements" if large else None, False)


def _nll_loss2d(call: Call) -> Risk | None:
    scores, target = call["self"], call["target"]
    if scores.dim() < 3 or call["reduction"] == 0 or target.is_floating_point() or target.numel() == 0:
        return None
    blocks_each = max(math.ceil(target[0].numel() / 1024) // 128, 1)
    blocks = blocks_each * int((target != call["ignore_index"]).flatten(1).any(1).sum())
    reason = f"the loss is added up from {blocks:,} partial sums" if blocks >= 3 else None
    return Risk("cuda-nll-loss2d", reason, op="aten.nll_loss2d_forward")


def _ctc_loss(call: Call) -> Risk:
    scores, targets = call["log_probs"], call["targets"]
    frames, batch, classes = scores.shape
    lengths, input_lengths = (torch.as_tensor(call[name]).tolist() for name in ("target_lengths", "input_lengths"))
    rows = targets.tolist() if targets.dim() == 2 else [row.tolist() for row in targets[: sum(lengths)].split(lengths)]
    repeats = any(len(set(row[:length])) < length for row, length in zip(rows, lengths, strict=True))
    large = 2 * frames + 24 * batch // 10 + 2 * classes // 10 > 450
    reason = f"a label repeats within a target, over {frames:,} frames" if repeats and large else None
    fits_cudnn = (
        scores.is_cpu
        and torch.backends.cudnn.enabled
        and (call["blank"], targets.dim(), scores.dtype) == (0, 1, torch.float32)
        and set(input_lengths) == {frames}
        and max(lengths) < 256
    )
    if fits_cudnn:
        # The targets arrive here as int64, whatever they were. Only int32 ones go to cuDNN.
        doubt = reason and f"{reason}; int32 targets settle it, since cuDNN's steady kernel then takes the call"
        return Risk("cuda-ctc-loss", doubt, certain=False, may_not_run=True)
    return Risk("cuda-ctc-loss", reason)


def _sparse_product(call: Call) -> Risk | None:
    operands = [arg for arg in call.args if isinstance(arg, torch.Tensor)]
    sparse = [operand for operand in operands if operand.layout in (torch.sparse_coo, torch.sparse_csr)]
    if len(sparse) != 1 or not inexact(sparse[0]):
        return None
    if call.op == "aten.bmm":
        return Risk("cuda-sparse-bmm", f"cuSPARSE chooses how to split this sparse product; {_FLAG_SETTLES}", False)
    return Risk("cuda-sparse-mm", "cuSPARSE chooses how to split this sparse product, and no flag settles it", False)


def _lstsq(call: Call) -> Risk | None:
    if torch.__version__ >= "2.14" or call["driver"] not in (None, "gelsy") or call["self"].shape[-1] < 2:
        return None
    return Risk("cpu-lstsq", "the driver is gelsy")


CPU: dict[str, Condition] = {"aten.linalg_lstsq": _lstsq}
CUDA: dict[str, Condition] = {
    "aten.cumsum aten.cumsum_ aten.cumprod aten.cumprod_ aten.logcumsumexp aten._logcumsumexp": _scan,
    "aten.multinomial": _multinomial,
    "aten.median aten.nanmedian": _median,
    "aten.topk": _topk,
    "aten.histc": _histc,
    "aten.nll_loss2d_forward aten.nll_loss2d aten.nll_loss_nd aten.cross_entropy_loss": _nll_loss2d,
    "aten._ctc_loss_backward": _ctc_loss,
}
# These ops are very common, so the judge looks at the layouts before anything else.
SPARSE: dict[str, Condition] = {
    "aten.mm aten.addmm aten.addmm_ aten._sparse_addmm aten._sparse_mm aten.mv aten.addmv aten.addmv_ aten.bmm "
    "aten.matmul aten.linear": _sparse_product,
}
