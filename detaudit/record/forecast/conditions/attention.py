"""Conditions of fused attention, and the backend that CUDA would choose for a call made on the CPU."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch

from detaudit.record.forecast.conditions.call import Call, Condition, Risk

_SETTLES = "`torch.use_deterministic_algorithms(True)` settles it"
_HALVES = (torch.float16, torch.bfloat16)
_REMEMBERED = 4096
# On an H200 the efficient backend varied with this many keys, and repeated with 512.
_KEYS_SEEN_TO_VARY = 4096


@dataclass(frozen=True)
class _Backends:
    flash: bool
    efficient: bool
    cudnn: bool

    @classmethod
    def now(cls) -> "_Backends":
        cuda = torch.backends.cuda
        return cls(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled())


@dataclass(frozen=True, kw_only=True)
class _Shape:
    heads: int  # over the whole batch
    keys: int
    width: int
    dtype: torch.dtype
    masked: bool = False
    grouped: bool = False  # fewer key heads than query heads


# `sdpa_kernel` usually covers the forward pass alone, so what it allowed is kept by autograd's sequence number.
_allowed: OrderedDict[int, _Backends] = OrderedDict()


def _note_backends(call: Call) -> None:
    # Autograd has just made this op's node.
    _allowed[torch.autograd._get_sequence_nr() - 1] = _Backends.now()  # type: ignore[attr-defined]
    if len(_allowed) > _REMEMBERED:
        _allowed.popitem(last=False)


def _blocks(row: str, keys: int, op: str | None = None) -> Risk | None:
    """Flash and cuDNN add one term for each block of 64 or 128 keys."""
    if keys <= 128:
        return None
    if keys <= 256:
        return Risk(row, f"{keys} keys make three blocks on some GPUs and head sizes; {_SETTLES}", False, op)
    return Risk(row, f"{keys:,} keys span three or more blocks", op=op)


def _splits(shape: _Shape, op: str | None = None) -> Risk | None:
    row = "cuda-efficient-attention"
    if shape.keys <= 64:
        return None
    # Many wide heads keep the GPU busy with fewer splits.
    if shape.keys < _KEYS_SEEN_TO_VARY or (shape.dtype in _HALVES and shape.width > 128 and shape.heads > 64):
        reason = f"{shape.keys:,} keys may be split over blocks, though a call of this size can repeat; {_SETTLES}"
        return Risk(row, reason, False, op)
    return Risk(row, f"{shape.keys:,} keys are split over several blocks", op=op)


def _translate(shape: _Shape, backends: _Backends) -> Risk | None:
    if shape.dtype in _HALVES and shape.width <= 256:
        if backends.flash and not shape.masked:
            return _blocks("cuda-flash-attention", shape.keys, "aten._scaled_dot_product_flash_attention_backward")
        if backends.cudnn and not backends.efficient and shape.width % 8 == 0:
            return _blocks("cuda-cudnn-attention", shape.keys, "aten._scaled_dot_product_cudnn_attention_backward")
    alignment = 8 if shape.dtype in _HALVES else 4
    if not backends.efficient or shape.dtype == torch.float64 or shape.width % alignment:
        return None  # the math backend
    risk = _splits(shape, "aten._scaled_dot_product_efficient_attention_backward")
    if risk and shape.grouped:
        return Risk(risk.row, f"only some versions fuse attention with grouped queries; {_SETTLES}", False, risk.op)
    return risk


def _shape(call: Call) -> _Shape:
    query, key = call["query"], call["key"]
    heads, length = (1, 2) if "scaled_dot_product" in call.op else (2, 1)
    packed = query.dim() != 4 or call.get("cu_seqlens_k") is not None
    return _Shape(
        heads=0 if packed else len(query) * query.shape[heads],
        keys=call.get("max_k", call.get("max_seqlen_k")) if packed else key.shape[length],
        width=query.shape[-1],
        dtype=query.dtype,
        masked=call.get("attn_mask") is not None,
        grouped=not packed and key.shape[heads] != query.shape[heads],
    )


def _fused(call: Call) -> Risk | None:
    node = torch._C._current_autograd_node()
    if not call.args[0].any() or (node is not None and "Attention" in node.name() and not node.next_functions[0][0]):
        return None  # only the query's gradient varies
    if "for_cpu" in call.op:
        return _translate(_shape(call), _allowed.get(node._sequence_nr() if node else -1) or _Backends.now())
    if "efficient" in call.op:
        return None if call.get("num_splits_key") == 1 else _splits(_shape(call))
    return _blocks("cuda-cudnn-attention" if "cudnn" in call.op else "cuda-flash-attention", _shape(call).keys)


def _ancestors(edge: tuple[Any, int], count: int) -> list[tuple[Any, Any]]:
    """The nodes that made a value through their first inputs, each with its result's shape and dtype."""
    found: list[tuple[Any, Any]] = []
    while edge[0] is not None and len(found) < count:
        node, position = edge
        found.append((node, node._input_metadata[position]))
        edge = node.next_functions[0] if node.next_functions else (None, 0)
    return found


def _unfused(call: Call) -> Risk | None:
    """With dropout the CPU spells attention out in plain ops, of which only the softmax is its own."""
    node, weights = torch._C._current_autograd_node(), call["output"]
    if node is None or node.name() != "SafeSoftmaxBackward0" or not weights.is_cpu or weights.dim() != 4:
        return None
    backends = _allowed.get(node._sequence_nr())
    scores = [each for each, _ in _ancestors(node.next_functions[0], 4)]
    product = next((each for each in scores if each.name() == "BmmBackward0"), None)
    if backends is None or product is None or not call["grad_output"].any():
        return None
    query, key = (_ancestors(edge, 8) for edge in product.next_functions)
    if not query:
        return None
    # Half precision is widened just before the query is scaled.
    scaled = next((at for at, (each, _) in enumerate(query) if each.name() == "MulBackward1"), len(query))
    widened = len(query) > scaled + 2 and query[scaled + 1][0].name() == "ToCopyBackward0"
    shape = _Shape(
        heads=weights.shape[0] * weights.shape[1],
        keys=weights.shape[-1],
        width=query[0][1].shape[-1],
        dtype=query[scaled + 2][1].dtype if widened else weights.dtype,
        masked=scores[0].name() == "AddBackward0",
        grouped=any(each.name() == "CloneBackward0" and len(result.shape) == 5 for each, result in key),
    )
    return _translate(shape, backends)


def _flash_attn(call: Call) -> Risk | None:
    keys = call.get("max_seqlen_k") or call["k"].shape[1]
    if call["deterministic"] or keys <= 128:
        return None
    reason = f"`deterministic=True` is not passed, and there are {keys:,} keys"
    return Risk("cuda-flash-attn", reason, certain=keys > 256)


CUDA: dict[str, Condition] = {
    "aten._scaled_dot_product_flash_attention_for_cpu aten._safe_softmax": _note_backends,
    "aten._scaled_dot_product_flash_attention_for_cpu_backward aten._scaled_dot_product_flash_attention_backward "
    "aten._flash_attention_backward aten._scaled_dot_product_efficient_attention_backward "
    "aten._efficient_attention_backward aten._scaled_dot_product_cudnn_attention_backward "
    "aten._cudnn_attention_backward": _fused,
    "aten._softmax_backward_data": _unfused,
    "flash_attn._flash_attn_backward flash_attn._flash_attn_varlen_backward": _flash_attn,
}
