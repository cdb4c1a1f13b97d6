"""Conditions of fused attention, whose backward kernels add up the query's gradient in no fixed order.

It takes three terms for the order to matter, so the risk depends on the number of keys. A call that runs on another
device than the forecast is for is judged by the backend that the forecast's GPU would choose.
"""

from collections import OrderedDict
from typing import Any, NamedTuple

import torch

from detaudit.record.forecast.conditions import backends
from detaudit.record.forecast.conditions.backends import HALVES, Preferences, Shape
from detaudit.record.forecast.conditions.call import FLAG_SETTLES, Call, Condition, Risk
from detaudit.record.forecast.target import present

_MOST_NOTES = 4096
# The flash and cuDNN backends add one term for each block of 64 or 128 keys. These are two blocks of either size.
_TWO_SMALL_BLOCKS = 128
_TWO_LARGE_BLOCKS = 256
# The efficient backend does not split up to this many keys.
_KEYS_NEVER_SPLIT = 64
# On an H200 the efficient backend varied with this many keys, and repeated with 512.
_KEYS_SEEN_TO_VARY = 4096

# This keeps what only the forward pass shows, such as an enclosing `sdpa_kernel`, for the backward pass. The key has
# the sequence number of autograd's latest node at the time.
_notes: OrderedDict[tuple[str, int], Any] = OrderedDict()


class _Ancestor(NamedTuple):
    """An autograd node, with the metadata of the result that its forward op gave."""

    node: Any
    result: Any


def _note(what: str, value: object) -> None:
    latest_node = torch.autograd._get_sequence_nr() - 1  # type: ignore[attr-defined]
    _notes[what, latest_node] = value
    if len(_notes) > _MOST_NOTES:
        _notes.popitem(last=False)


def _recall(what: str, node: Any) -> Any:
    if node is None:
        return None
    return _notes.get((what, node._sequence_nr()))


def _note_preferences(call: Call) -> None:
    _note("preferences", _preferences(call))


def _note_triangle(call: Call) -> None:
    _note("triangle", True)


def _note_dropout(call: Call) -> None:
    _note("dropout", 1 - float(call["p"]))


def _preferences(call: Call) -> Preferences:
    return Preferences.now(present(call.device))


def _runs_elsewhere(call: Call) -> bool:
    """Return whether the forecast is for a device that may choose another backend than this one did."""
    real = present(call.device)
    return real is None or real.capability != call.gpu.capability


def _risk_of_blocks(row: str, keys: int, op: str | None = None) -> Risk | None:
    """Return the risk of the flash or cuDNN backend."""
    if keys <= _TWO_SMALL_BLOCKS:
        return None
    if keys <= _TWO_LARGE_BLOCKS:
        reason = f"{keys} keys make three blocks on some GPUs and head sizes; {FLAG_SETTLES}"
        return Risk(row, reason, certain=False, op=op)
    return Risk(row, f"{keys:,} keys span three or more blocks", op=op)


def _risk_of_splits(shape: Shape, op: str | None = None) -> Risk | None:
    """Return the risk of the memory-efficient backend, which may split the keys over several blocks."""
    row = "cuda-efficient-attention"
    if shape.keys <= _KEYS_NEVER_SPLIT:
        return None
    # Many wide heads keep the GPU busy with fewer splits.
    has_many_wide_heads = shape.dtype in HALVES and shape.width > 128 and shape.heads > 64
    if shape.keys < _KEYS_SEEN_TO_VARY or has_many_wide_heads:
        reason = f"{shape.keys:,} keys may be split over blocks, though a call of this size can repeat; {FLAG_SETTLES}"
        return Risk(row, reason, certain=False, op=op)
    return Risk(row, f"{shape.keys:,} keys are split over several blocks", op=op)


def _risk_on_forecast_gpu(call: Call, shape: Shape, preferences: Preferences) -> Risk | None:
    """Return the risk of the backend that the forecast's GPU would choose for this call."""
    backend = backends.choose(shape, preferences, call.gpu)
    if backend == backends.MATH:
        return None
    if backend == backends.FLASH:
        return _risk_of_blocks("cuda-flash-attention", shape.keys, "aten._scaled_dot_product_flash_attention_backward")
    if backend == backends.CUDNN:
        return _risk_of_blocks("cuda-cudnn-attention", shape.keys, "aten._scaled_dot_product_cudnn_attention_backward")
    risk = _risk_of_splits(shape, "aten._scaled_dot_product_efficient_attention_backward")
    if risk and shape.grouped:
        reason = f"only some versions fuse attention with grouped queries; {FLAG_SETTLES}"
        return Risk(risk.row, reason, certain=False, op=risk.op)
    return risk


def _fused(call: Call) -> Risk | None:
    node = torch._C._current_autograd_node()
    # Only the query's gradient varies, so there is no risk if that is zero or not needed.
    if not call.args[0].any() or _has_frozen_query(node):
        return None
    shape = _shape_of_fused(call)
    if "scaled_dot_product" in call.op and _runs_elsewhere(call):
        preferences = _recall("preferences", node) or _preferences(call)
        return _risk_on_forecast_gpu(call, shape, preferences)
    if "efficient" in call.op:
        if call.get("num_splits_key") == 1:
            return None
        return _risk_of_splits(shape)
    row = "cuda-cudnn-attention" if "cudnn" in call.op else "cuda-flash-attention"
    return _risk_of_blocks(row, shape.keys)


def _has_frozen_query(node: Any) -> bool:
    if node is None or "Attention" not in node.name():
        return False
    query_node, _ = node.next_functions[0]
    return not query_node


def _shape_of_fused(call: Call) -> Shape:
    query = call["query"]
    key = call["key"]
    if "scaled_dot_product" in call.op:
        head_axis = 1
        length_axis = 2
    else:
        length_axis = 1
        head_axis = 2
    # Sequences of unequal lengths are packed into one tensor, and only the longest length is known.
    is_packed = query.dim() != 4 or call.get("cu_seqlens_k") is not None
    if is_packed:
        heads = 0
        queries = 0
        keys = call.get("max_k", call.get("max_seqlen_k"))
    else:
        heads = len(query) * query.shape[head_axis]
        queries = query.shape[length_axis]
        keys = key.shape[length_axis]
    return Shape(
        heads=heads,
        queries=queries,
        keys=keys,
        width=query.shape[-1],
        dtype=query.dtype,
        masked=call.get("attn_mask", call.get("attn_bias")) is not None,
        learned_mask=call.get("grad_input_mask", [False])[-1],
        causal=call.get("is_causal", False),
        dropout=call.get("dropout_p", 0.0),
        grouped=not is_packed and key.shape[head_axis] != query.shape[head_axis],
    )


def _unfused(call: Call) -> Risk | None:
    """Judge attention that ran as plain ops, as it does on the CPU with dropout.

    Only its softmax is peculiar to attention, so it is judged at the backward of that.
    """
    softmax = torch._C._current_autograd_node()
    weights = call["output"]
    if softmax is None or softmax.name() != "SafeSoftmaxBackward0":
        return None
    if weights.dim() != 4 or not _runs_elsewhere(call):
        return None
    preferences = _recall("preferences", softmax)
    if preferences is None or not call["grad_output"].any():
        return None
    shape = _shape_of_unfused(softmax, weights)
    if shape is None:
        return None
    return _risk_on_forecast_gpu(call, shape, preferences)


def _shape_of_unfused(softmax: Any, weights: torch.Tensor) -> Shape | None:
    """Rebuild the arguments of the original call from the autograd graph. Return None if the query is frozen."""
    scores = _ancestors(softmax.next_functions[0], 4)
    product_at = _position_of("BmmBackward0", scores)
    if product_at is None:
        return None
    query_edge, key_edge = scores[product_at].node.next_functions
    query = _ancestors(query_edge, 8)
    key = _ancestors(key_edge, 8)
    if not query:
        return None
    dtype = weights.dtype
    causal = False
    scaling_at = _position_of("MulBackward1", query)
    if scaling_at is not None:
        # Half precision is widened just before the query is scaled.
        before_scaling = query[scaling_at + 1 :]
        if len(before_scaling) >= 2 and before_scaling[0].node.name() == "ToCopyBackward0":
            dtype = before_scaling[1].result.dtype
        # `is_causal` becomes a triangular mask, which is made just after the query is scaled.
        causal = bool(_recall("triangle", query[scaling_at].node))
    last_op = scores[0].node
    masked = last_op.name() == "AddBackward0" and not causal
    return Shape(
        heads=weights.shape[0] * weights.shape[1],
        queries=weights.shape[-2],
        keys=weights.shape[-1],
        width=query[0].result.shape[-1],
        dtype=dtype,
        masked=masked,
        learned_mask=masked and last_op.next_functions[1][0] is not None,
        causal=causal,
        dropout=_recall("dropout", softmax) or 0.0,
        # Grouped keys are repeated for each query head, by a copy with a fifth axis.
        grouped=any(node.name() == "CloneBackward0" and len(result.shape) == 5 for node, result in key),
    )


def _ancestors(edge: tuple[Any, int], count: int) -> list[_Ancestor]:
    """Follow first inputs back from an autograd edge, and return up to `count` nodes."""
    found: list[_Ancestor] = []
    node, position = edge
    while node is not None and len(found) < count:
        found.append(_Ancestor(node, node._input_metadata[position]))
        if not node.next_functions:
            break
        node, position = node.next_functions[0]
    return found


def _position_of(name: str, ancestors: list[_Ancestor]) -> int | None:
    for position, ancestor in enumerate(ancestors):
        if ancestor.node.name() == name:
            return position
    return None


def _flash_attn(call: Call) -> Risk | None:
    keys = call.get("max_seqlen_k") or call["k"].shape[1]
    if call["deterministic"] or keys <= _TWO_SMALL_BLOCKS:
        return None
    reason = f"`deterministic=True` is not passed, and there are {keys:,} keys"
    return Risk("cuda-flash-attn", reason, certain=keys > _TWO_LARGE_BLOCKS)


CUDA: dict[str, Condition] = {
    # These forward ops have no risk, and only leave notes for the backward pass.
    "aten._scaled_dot_product_flash_attention_for_cpu": _note_preferences,
    "aten._scaled_dot_product_flash_attention": _note_preferences,
    "aten._scaled_dot_product_efficient_attention": _note_preferences,
    "aten._scaled_dot_product_cudnn_attention": _note_preferences,
    "aten._safe_softmax": _note_preferences,
    "aten.tril": _note_triangle,
    "aten.tril_": _note_triangle,
    "aten.bernoulli_": _note_dropout,
    # These backward ops are judged.
    "aten._scaled_dot_product_flash_attention_for_cpu_backward": _fused,
    "aten._scaled_dot_product_flash_attention_backward": _fused,
    "aten._flash_attention_backward": _fused,
    "aten._scaled_dot_product_efficient_attention_backward": _fused,
    "aten._efficient_attention_backward": _fused,
    "aten._scaled_dot_product_cudnn_attention_backward": _fused,
    "aten._cudnn_attention_backward": _fused,
    "aten._softmax_backward_data": _unfused,
    "flash_attn._flash_attn_backward": _flash_attn,
    "flash_attn._flash_attn_varlen_backward": _flash_attn,
}
