"""Conditions of fused attention, whose backward kernels add up the query's gradient in no fixed order.

It takes three terms for the order to matter, so the risk depends on the number of keys. A call that runs on another
device than the forecast is for is judged by the backend that the forecast's GPU would choose.
"""

from collections import OrderedDict
from typing import Any

import torch

from detaudit.record.forecast.conditions import backends
from detaudit.record.forecast.conditions.backends import HALVES, Preferences, Shape
from detaudit.record.forecast.conditions.call import Call, Condition, Risk
from detaudit.record.forecast.target import present

_SETTLES = "`torch.use_deterministic_algorithms(True)` settles it"
_REMEMBERED = 4096
# On an H200 the efficient backend varied with this many keys, and repeated with 512.
_KEYS_SEEN_TO_VARY = 4096

# This keeps what only the forward pass shows, such as an enclosing `sdpa_kernel`, for the backward pass. The key has
# the sequence number of autograd's latest node at the time.
_noted: OrderedDict[tuple[str, int], Any] = OrderedDict()


def _note(what: str, value: object) -> None:
    _noted[what, torch.autograd._get_sequence_nr() - 1] = value  # type: ignore[attr-defined]
    if len(_noted) > _REMEMBERED:
        _noted.popitem(last=False)


def _recall(what: str, node: Any) -> Any:
    return None if node is None else _noted.get((what, node._sequence_nr()))


def _preferences(call: Call) -> Preferences:
    return Preferences.now(present(call.device))


def _runs_elsewhere(call: Call) -> bool:
    """Return whether the forecast is for a device that may choose another backend than this one did."""
    real = present(call.device)
    return real is None or real.capability != call.gpu.capability


def _blocks(row: str, keys: int, op: str | None = None) -> Risk | None:
    """Return the risk of the flash or cuDNN backend, which add one term for each block of 64 or 128 keys."""
    if keys <= 128:
        return None
    if keys <= 256:
        return Risk(row, f"{keys} keys make three blocks on some GPUs and head sizes; {_SETTLES}", False, op)
    return Risk(row, f"{keys:,} keys span three or more blocks", op=op)


def _splits(shape: Shape, op: str | None = None) -> Risk | None:
    """Return the risk of the memory-efficient backend, which may split the keys over several blocks."""
    row = "cuda-efficient-attention"
    if shape.keys <= 64:
        return None
    # Many wide heads keep the GPU busy with fewer splits.
    if shape.keys < _KEYS_SEEN_TO_VARY or (shape.dtype in HALVES and shape.width > 128 and shape.heads > 64):
        reason = f"{shape.keys:,} keys may be split over blocks, though a call of this size can repeat; {_SETTLES}"
        return Risk(row, reason, False, op)
    return Risk(row, f"{shape.keys:,} keys are split over several blocks", op=op)


def _translate(call: Call, shape: Shape, preferences: Preferences) -> Risk | None:
    """Return the risk of the backend that the forecast's GPU would choose for this call."""
    backend = backends.choose(shape, preferences, call.gpu)
    if backend == backends.MATH:
        return None
    if backend == backends.FLASH:
        return _blocks("cuda-flash-attention", shape.keys, "aten._scaled_dot_product_flash_attention_backward")
    if backend == backends.CUDNN:
        return _blocks("cuda-cudnn-attention", shape.keys, "aten._scaled_dot_product_cudnn_attention_backward")
    risk = _splits(shape, "aten._scaled_dot_product_efficient_attention_backward")
    if risk and shape.grouped:
        return Risk(risk.row, f"only some versions fuse attention with grouped queries; {_SETTLES}", False, risk.op)
    return risk


def _shape(call: Call) -> Shape:
    query, key = call["query"], call["key"]
    heads, length = (1, 2) if "scaled_dot_product" in call.op else (2, 1)
    packed = query.dim() != 4 or call.get("cu_seqlens_k") is not None
    return Shape(
        heads=0 if packed else len(query) * query.shape[heads],
        queries=0 if packed else query.shape[length],
        keys=call.get("max_k", call.get("max_seqlen_k")) if packed else key.shape[length],
        width=query.shape[-1],
        dtype=query.dtype,
        masked=call.get("attn_mask", call.get("attn_bias")) is not None,
        learned_mask=call.get("grad_input_mask", [False])[-1],
        causal=call.get("is_causal", False),
        dropout=call.get("dropout_p", 0.0),
        grouped=not packed and key.shape[heads] != query.shape[heads],
    )


def _fused(call: Call) -> Risk | None:
    node = torch._C._current_autograd_node()
    if not call.args[0].any() or (node is not None and "Attention" in node.name() and not node.next_functions[0][0]):
        # Only the query's gradient varies, and here it is zero or not needed.
        return None
    if "scaled_dot_product" in call.op and _runs_elsewhere(call):
        return _translate(call, _shape(call), _recall("preferences", node) or _preferences(call))
    if "efficient" in call.op:
        return None if call.get("num_splits_key") == 1 else _splits(_shape(call))
    return _blocks("cuda-cudnn-attention" if "cudnn" in call.op else "cuda-flash-attention", _shape(call).keys)


def _ancestors(edge: tuple[Any, int], count: int) -> list[tuple[Any, Any]]:
    """Follow first inputs back from an autograd edge. Return up to `count` nodes, each with its result's metadata."""
    found: list[tuple[Any, Any]] = []
    while edge[0] is not None and len(found) < count:
        node, position = edge
        found.append((node, node._input_metadata[position]))
        edge = node.next_functions[0] if node.next_functions else (None, 0)
    return found


def _unfused(call: Call) -> Risk | None:
    """Judge attention that ran as plain ops, as it does on the CPU with dropout.

    Only its softmax is peculiar to attention. So this starts from the backward of that, and rebuilds the arguments of
    the original call from the autograd graph.
    """
    node, weights = torch._C._current_autograd_node(), call["output"]
    if node is None or node.name() != "SafeSoftmaxBackward0" or weights.dim() != 4 or not _runs_elsewhere(call):
        return None
    preferences = _recall("preferences", node)
    scores = [each for each, _ in _ancestors(node.next_functions[0], 4)]
    product = next((each for each in scores if each.name() == "BmmBackward0"), None)
    if preferences is None or product is None or not call["grad_output"].any():
        return None
    query, key = (_ancestors(edge, 8) for edge in product.next_functions)
    if not query:
        return None
    # Half precision is widened just before the query is scaled.
    scaled = next((at for at, (each, _) in enumerate(query) if each.name() == "MulBackward1"), len(query))
    widened = len(query) > scaled + 2 and query[scaled + 1][0].name() == "ToCopyBackward0"
    # `is_causal` becomes a triangular mask, which is made just after the query is scaled.
    causal = scaled < len(query) and bool(_recall("triangle", query[scaled][0]))
    masked = scores[0].name() == "AddBackward0" and not causal
    shape = Shape(
        heads=weights.shape[0] * weights.shape[1],
        queries=weights.shape[-2],
        keys=weights.shape[-1],
        width=query[0][1].shape[-1],
        dtype=query[scaled + 2][1].dtype if widened else weights.dtype,
        masked=masked,
        learned_mask=masked and scores[0].next_functions[1][0] is not None,
        causal=causal,
        dropout=_recall("dropout", node) or 0.0,
        grouped=any(each.name() == "CloneBackward0" and len(result.shape) == 5 for each, result in key),
    )
    return _translate(call, shape, preferences)


def _flash_attn(call: Call) -> Risk | None:
    keys = call.get("max_seqlen_k") or call["k"].shape[1]
    if call["deterministic"] or keys <= 128:
        return None
    reason = f"`deterministic=True` is not passed, and there are {keys:,} keys"
    return Risk("cuda-flash-attn", reason, certain=keys > 256)


CUDA: dict[str, Condition] = {
    # The first three entries are forward ops, which only leave notes for the backward pass.
    "aten._scaled_dot_product_flash_attention_for_cpu aten._scaled_dot_product_flash_attention "
    "aten._scaled_dot_product_efficient_attention aten._scaled_dot_product_cudnn_attention "
    "aten._safe_softmax": lambda call: _note("preferences", _preferences(call)),
    "aten.tril aten.tril_": lambda call: _note("triangle", True),
    "aten.bernoulli_": lambda call: _note("dropout", 1 - float(call["p"])),
    "aten._scaled_dot_product_flash_attention_for_cpu_backward aten._scaled_dot_product_flash_attention_backward "
    "aten._flash_attention_backward aten._scaled_dot_product_efficient_attention_backward "
    "aten._efficient_attention_backward aten._scaled_dot_product_cudnn_attention_backward "
    "aten._cudnn_attention_backward": _fused,
    "aten._softmax_backward_data": _unfused,
    "flash_attn._flash_attn_backward flash_attn._flash_attn_varlen_backward": _flash_attn,
}
