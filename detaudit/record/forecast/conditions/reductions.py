"""Conditions of scans, selections, losses, sparse products and solvers."""

import functools
import importlib.util
import math

import torch

from detaudit.record.forecast.conditions.call import FEWEST_TERMS, FLAG_SETTLES, WARP, Call, Condition, Risk, is_inexact
from detaudit.record.forecast.conditions.collisions import exact_limit

# These are lengths of a row. CUDA scans a row in tiles of some thousands of elements, depending on the GPU and the
# dtype, and it takes several tiles to race.
_SCAN_MAY_VARY = 8192
_SCAN_VARIES = 100_000
# This is the number of `reduction="none"` in the arguments of a loss.
_NO_REDUCTION = 0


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
    if not is_inexact(values):
        return None
    if "logcumsumexp" in call.op:
        return _long_scan("cuda-cumprod", values.numel())
    if "cumprod" in call.op:
        if _product_rounds(values):
            return _long_scan("cuda-cumprod", values.numel())
        return None
    if _sum_is_exact(values):
        return None
    return _long_scan("cuda-cumsum", values.numel())


def _product_rounds(values: torch.Tensor) -> bool:
    """Return whether a running product still rounds where the scan may vary.

    Nothing rounds among zeros and ones, or once the product has left the dtype's range.
    """
    logarithms = values.reshape(-1).abs().double().log().cumsum(0)
    limits = torch.finfo(values.dtype)
    in_range = (logarithms > math.log(limits.tiny)) & (logarithms < math.log(limits.max))
    rounds = in_range & (logarithms != 0)
    return bool(rounds[_SCAN_MAY_VARY:].any())


def _sum_is_exact(values: torch.Tensor) -> bool:
    are_whole = values.is_floating_point() and not values.frac().any()
    return are_whole and bool(values.abs().double().sum() <= exact_limit(values.dtype))


def _multinomial(call: Call) -> Risk | None:
    weights = call["self"]
    draws = call["num_samples"]
    if not call["replacement"] or draws == 1:
        return None
    is_one_long_row = weights.shape[-1] == weights.numel() and weights.numel() > _SCAN_MAY_VARY
    if not is_one_long_row:
        return None
    reason = f"one of {draws:,} draws from {weights.numel():,} classes may fall on a boundary; {FLAG_SETTLES}"
    return Risk("cuda-multinomial", reason, certain=False)


def _median(call: Call) -> Risk | None:
    values = call["self"]
    dim = call.get("dim")
    if dim is None:
        return None
    if values.dim() == 0 or values.numel() == 0:
        return Risk("cuda-median", None)
    # The median is found by sorting, since `median` itself may raise under the deterministic flag.
    counts = (~values.isnan()).sum(dim, keepdim=True)
    ranks = (counts - 1).clamp(min=0) // 2
    medians = values.sort(dim).values.gather(dim, ranks)
    ties = int((values == medians).sum(dim).max())
    reason = None
    if ties > 1:
        reason = f"the median occurs {ties:,} times in one slice, so its index can change"
    return Risk("cuda-median", reason, certain=values.shape[dim] > WARP)


@functools.cache
def _has_cute_topk() -> bool:
    return torch.__version__ >= "2.13" and all(map(importlib.util.find_spec, ("cutlass", "tvm_ffi")))


def _topk(call: Call) -> Risk | None:
    values = call["self"]
    k = call["k"]
    if k not in (64, 128, 256, 512, 1024) or values.dtype != torch.float32 or not _has_cute_topk():
        return None
    is_along_last_axis = call["dim"] % values.dim() == values.dim() - 1
    if not (call["largest"] and call["sorted"] and is_along_last_axis):
        return None
    top = values.topk(min(k + 1, values.shape[-1])).values
    if not (top[..., 1:] == top[..., :-1]).any():
        return None
    reason = f"values tie among the top {k}, and with enough rows the CuTe kernel is chosen; {FLAG_SETTLES}"
    return Risk("cuda-topk", reason, certain=False)


def _histc(call: Call) -> Risk | None:
    values = call["self"]
    if not values.is_floating_point():
        return None
    reason = None
    if values.numel() > exact_limit(values.dtype):
        reason = f"one bin may count most of {values.numel():,} elements"
    return Risk("cuda-histc", reason, certain=False)


def _nll_loss2d(call: Call) -> Risk | None:
    scores = call["self"]
    target = call["target"]
    if scores.dim() < 3 or call["reduction"] == _NO_REDUCTION:
        return None
    if target.is_floating_point() or target.numel() == 0:
        return None
    blocks_per_sample = max(math.ceil(target[0].numel() / 1024) // 128, 1)
    has_labels = (target != call["ignore_index"]).flatten(1).any(1)
    blocks = blocks_per_sample * int(has_labels.sum())
    reason = None
    if blocks >= FEWEST_TERMS:
        reason = f"the loss is added up from {blocks:,} partial sums"
    return Risk("cuda-nll-loss2d", reason, op="aten.nll_loss2d_forward")


def _ctc_loss(call: Call) -> Risk:
    frames, batch, classes = call["log_probs"].shape
    target_lengths = torch.as_tensor(call["target_lengths"]).tolist()
    # This is the size from which torch's CUDA kernel adds atomically.
    is_large = 2 * frames + 24 * batch // 10 + 2 * classes // 10 > 450
    reason = None
    if _has_repeated_label(call["targets"], target_lengths) and is_large:
        reason = f"a label repeats within a target, over {frames:,} frames"
    if not _ctc_fits_cudnn(call, target_lengths):
        return Risk("cuda-ctc-loss", reason)
    # The targets arrive here as int64, whatever they were. Only int32 ones go to cuDNN.
    if reason:
        reason += "; int32 targets settle it, since cuDNN's steady kernel then takes the call"
    return Risk("cuda-ctc-loss", reason, certain=False, may_not_run=True)


def _has_repeated_label(targets: torch.Tensor, lengths: list[int]) -> bool:
    rows = _target_rows(targets, lengths)
    return any(len(set(row[:length])) < length for row, length in zip(rows, lengths, strict=True))


def _target_rows(targets: torch.Tensor, lengths: list[int]) -> list[list[int]]:
    """Return the labels of each target. The targets arrive either as padded rows, or joined into one row."""
    if targets.dim() == 2:
        return targets.tolist()
    return [row.tolist() for row in targets[: sum(lengths)].split(lengths)]


def _ctc_fits_cudnn(call: Call, target_lengths: list[int]) -> bool:
    """Return whether cuDNN could take this call, were it not on the CPU."""
    scores = call["log_probs"]
    if not scores.is_cpu or not torch.backends.cudnn.enabled:
        return False
    if call["blank"] != 0 or call["targets"].dim() != 1 or scores.dtype != torch.float32:
        return False
    input_lengths = torch.as_tensor(call["input_lengths"]).tolist()
    uses_all_frames = set(input_lengths) == {len(scores)}
    return uses_all_frames and max(target_lengths) < 256


def _sparse_product(call: Call) -> Risk | None:
    operands = [arg for arg in call.args if isinstance(arg, torch.Tensor)]
    sparse = [operand for operand in operands if operand.layout in (torch.sparse_coo, torch.sparse_csr)]
    if len(sparse) != 1 or not is_inexact(sparse[0]):
        return None
    reason = "cuSPARSE chooses how to split this sparse product"
    if call.op == "aten.bmm":
        return Risk("cuda-sparse-bmm", f"{reason}; {FLAG_SETTLES}", certain=False)
    return Risk("cuda-sparse-mm", f"{reason}, and no flag settles it", certain=False)


def _lstsq(call: Call) -> Risk | None:
    if torch.__version__ >= "2.14" or call["driver"] not in (None, "gelsy") or call["self"].shape[-1] < 2:
        return None
    return Risk("cpu-lstsq", "the driver is gelsy")


CPU: dict[str, Condition] = {
    "aten.linalg_lstsq": _lstsq,
}
CUDA: dict[str, Condition] = {
    "aten.cumsum": _scan,
    "aten.cumsum_": _scan,
    "aten.cumprod": _scan,
    "aten.cumprod_": _scan,
    "aten.logcumsumexp": _scan,
    "aten._logcumsumexp": _scan,
    "aten.multinomial": _multinomial,
    "aten.median": _median,
    "aten.nanmedian": _median,
    "aten.topk": _topk,
    "aten.histc": _histc,
    "aten.nll_loss2d_forward": _nll_loss2d,
    "aten.nll_loss2d": _nll_loss2d,
    "aten.nll_loss_nd": _nll_loss2d,
    "aten.cross_entropy_loss": _nll_loss2d,
    "aten._ctc_loss_backward": _ctc_loss,
}
# These ops are very common, so the judge looks at the layouts before anything else.
SPARSE: dict[str, Condition] = {
    "aten.mm": _sparse_product,
    "aten.addmm": _sparse_product,
    "aten.addmm_": _sparse_product,
    "aten._sparse_addmm": _sparse_product,
    "aten._sparse_mm": _sparse_product,
    "aten.mv": _sparse_product,
    "aten.addmv": _sparse_product,
    "aten.addmv_": _sparse_product,
    "aten.bmm": _sparse_product,
    "aten.matmul": _sparse_product,
    "aten.linear": _sparse_product,
}
