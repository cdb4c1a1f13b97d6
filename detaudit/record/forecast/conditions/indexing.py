"""Conditions of the ops that write through indices."""

import dataclasses
import math

import torch

from detaudit.record.forecast.conditions import collisions
from detaudit.record.forecast.conditions.call import Call, Condition, Risk, inexact, race
from detaudit.record.forecast.conditions.collisions import Updates, clash, rounding

# CUDA's index kernels take up to this many indices one after another.
_SERIAL_INDICES = 16
# On the CPU, calls with fewer elements than these stay on one thread.
_CPU_ADD_GRAIN = 32768
_CPU_WRITE_GRAIN = 3000


def _along(call: Call) -> Updates:
    return collisions.along(call["self"], call["dim"], call["index"], call["source"])


def _from_empty(call: Call, updates: Updates) -> Updates:
    return updates if call.get("include_self", True) else dataclasses.replace(updates, target=None)


def _row_race(row: str, reason: str | None, updates: Updates) -> Risk:
    if reason and len(updates.slots) <= _SERIAL_INDICES:
        few = f"{reason}, but CUDA takes up to {_SERIAL_INDICES} indices in turn; a longer index can vary"
        return Risk(row, few, certain=False)
    return race(row, reason, updates.size)


def _index_add(call: Call) -> Risk | None:
    if call["alpha"] == 0:
        return None
    updates = _along(call)
    if call["alpha"] != 1:
        updates = dataclasses.replace(updates, values=updates.values * call["alpha"])
    return _row_race("cuda-index-add", rounding(updates), updates)


def _index_reduce(call: Call) -> Risk:
    updates = _from_empty(call, _along(call))
    reason = rounding(updates, product=call["reduce"] == "prod") if call["reduce"] in ("mean", "prod") else None
    return _row_race("cuda-index-reduce", reason, updates)


def _index_copy(call: Call) -> Risk:
    updates = _along(call)
    return race("cuda-index-copy", clash(updates), updates.size)


def _scatter(call: Call) -> Risk | None:
    how = "sum" if "scatter_add" in call.op else call.get("reduce")
    if call.get("src") is None or how in ("amax", "amin") or call["index"].numel() == 0:
        return None
    updates = _from_empty(call, collisions.scattered(call["self"], call["dim"], call["index"], call["src"]))
    if how is None:
        return race("cuda-scatter", clash(updates), updates.size)
    if how in ("prod", "multiply"):
        return race("cuda-scatter-prod", rounding(updates, product=True), updates.size)
    return race("cuda-scatter-add", rounding(updates), updates.size)


def _index_put(call: Call) -> Risk | None:
    if call["accumulate"] or call["values"].numel() == 1:
        return None
    updates = collisions.indexed(call["self"], call["indices"], call["values"])
    return race("cuda-index-put", clash(updates), updates.size) if updates else None


def _put(call: Call) -> Risk:
    updates = collisions.flat(call["self"], call["index"], call["source"])
    return race("cuda-put", rounding(updates) if call["accumulate"] else clash(updates), updates.size)


def _unpooled(call: Call) -> Updates:
    return collisions.per_plane(call["indices"], call["self"], tuple(call["output_size"]))


def _max_unpool(call: Call) -> Risk:
    return race("cuda-max-unpool", clash(_unpooled(call)), call["self"].numel())


def _bincount(call: Call) -> Risk | None:
    bins, weights = call["self"], call["weights"]
    if weights is None or bins.numel() == 0:
        return None
    if weights.dtype != torch.float32:
        # The kernel converts such weights too.
        weights = weights.double()
    return race("cuda-bincount", rounding(Updates(bins.long(), weights, (int(bins.max()) + 1,))), len(bins))


def _embedding(call: Call) -> Risk | None:
    indices, gradient = call["indices"].reshape(-1), call["grad_output"]
    lookups, rows = len(indices), min(len(indices), call["num_weights"])
    if (
        (lookups <= 3072 and not call["scale_grad_by_freq"])
        or rows * math.ceil(gradient.shape[-1] / 1024) >= 4 * call.gpu.multiprocessors
        or lookups // 10 <= 3 * rows
    ):
        return None
    kept = indices != call["padding_idx"]
    # Lookups are first summed in tens, so a row needs over twenty to get three terms.
    kept &= indices.bincount()[indices] > 20
    if not rounding(Updates(indices[kept].long(), gradient.reshape(lookups, -1)[kept], (call["num_weights"],))):
        return None
    return Risk("cuda-embedding", f"{lookups:,} lookups fall on a table of only {call['num_weights']:,} rows")


def _embedding_bag(call: Call) -> Risk | None:
    # Mode 2 is `max`.
    if call["mode"] != 2 or call.get("sparse"):
        return None
    gradient = call["grad"]
    rows = call["maximum_indices"][: len(gradient)]
    filled = (call["bag_size"][: len(gradient), None] > 0) & (rows >= 0)
    width = gradient.shape[1]
    slots = rows.long() * width + torch.arange(width, device=rows.device)
    reason = rounding(Updates(slots[filled], gradient[filled], (call["num_weights"] * width,)))
    return race("cuda-embedding-bag-max", reason and "three or more bags share a maximum", gradient.numel())


def _cpu_reason(updates: Updates, accumulate: bool) -> str | None:
    if accumulate:
        return rounding(updates) if updates.values.dtype == torch.float32 and updates.size >= _CPU_ADD_GRAIN else None
    return clash(updates) if updates.size >= _CPU_WRITE_GRAIN else None


def _cpu_index_put(call: Call) -> Risk | None:
    if call["accumulate"] and not inexact(call["self"]):
        return None
    updates = collisions.indexed(call["self"], call["indices"], call["values"])
    return Risk("cpu-index-put", _cpu_reason(updates, call["accumulate"])) if updates else None


def _cpu_put(call: Call) -> Risk:
    reason = _cpu_reason(collisions.flat(call["self"], call["index"], call["source"]), call["accumulate"])
    return Risk("cpu-put-accumulate" if call["accumulate"] else "cpu-put", reason)


def _cpu_index_copy(call: Call) -> Risk:
    return Risk("cpu-index-copy", _cpu_reason(_along(call), accumulate=False))


def _cpu_max_unpool(call: Call) -> Risk:
    return Risk("cpu-max-unpool", clash(_unpooled(call)))


CUDA: dict[str, Condition] = {
    "aten.index_add aten.index_add_": _index_add,
    "aten.index_reduce aten.index_reduce_": _index_reduce,
    "aten.index_copy aten.index_copy_": _index_copy,
    "aten.scatter aten.scatter_ aten.scatter_add aten.scatter_add_ aten.scatter_reduce aten.scatter_reduce_": _scatter,
    "aten.index_put aten.index_put_ aten._index_put_impl aten._index_put_impl_ aten._unsafe_index_put": _index_put,
    "aten.put aten.put_": _put,
    "aten.max_unpool2d aten.max_unpool3d": _max_unpool,
    "aten.bincount": _bincount,
    "aten.embedding_dense_backward": _embedding,
    "aten._embedding_bag_backward aten._embedding_bag_dense_backward": _embedding_bag,
}
CPU: dict[str, Condition] = {
    "aten.index_put aten.index_put_ aten._index_put_impl aten._index_put_impl_ aten._unsafe_index_put": _cpu_index_put,
    "aten.put aten.put_": _cpu_put,
    "aten.index_copy aten.index_copy_": _cpu_index_copy,
    "aten.max_unpool2d aten.max_unpool3d": _cpu_max_unpool,
}
