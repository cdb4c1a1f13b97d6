"""Conditions of the ops that write through indices."""

import dataclasses
import math

import torch

from detaudit.record.forecast.conditions import collisions
from detaudit.record.forecast.conditions.call import Call, Condition, Risk, is_inexact, race
from detaudit.record.forecast.conditions.collisions import Updates, overwrite_reason, rounding_reason

# CUDA's index kernels take up to this many indices one after another.
_SERIAL_INDICES = 16
# On the CPU, calls with fewer elements than these stay on one thread.
_CPU_ADD_GRAIN = 32768
_CPU_WRITE_GRAIN = 3000
# This is the number of `mode="max"` in the arguments of `embedding_bag`.
_BAG_MODE_MAX = 2


def _row_updates(call: Call) -> Updates:
    return collisions.of_index_add(call["self"], call["dim"], call["index"], call["source"])


def _applying_include_self(call: Call, updates: Updates) -> Updates:
    """Leave out the target's own values, if the call says that they take no part."""
    if call.get("include_self", True):
        return updates
    return dataclasses.replace(updates, target=None)


def _race_of_rows(row: str, reason: str | None, updates: Updates) -> Risk:
    """Return the risk of an op that updates whole rows, one for each index."""
    if reason and len(updates.slots) <= _SERIAL_INDICES:
        few = f"{reason}, but CUDA takes up to {_SERIAL_INDICES} indices in turn; a longer index can vary"
        return Risk(row, few, certain=False)
    return race(row, reason, updates.size)


def _index_add(call: Call) -> Risk | None:
    if call["alpha"] == 0:
        return None
    updates = _row_updates(call)
    if call["alpha"] != 1:
        updates = dataclasses.replace(updates, values=updates.values * call["alpha"])
    return _race_of_rows("cuda-index-add", rounding_reason(updates), updates)


def _index_reduce(call: Call) -> Risk:
    updates = _applying_include_self(call, _row_updates(call))
    reason = None
    # The other reductions take a minimum or a maximum, which is the same in any order.
    if call["reduce"] in ("mean", "prod"):
        reason = rounding_reason(updates, product=call["reduce"] == "prod")
    return _race_of_rows("cuda-index-reduce", reason, updates)


def _index_copy(call: Call) -> Risk:
    updates = _row_updates(call)
    return race("cuda-index-copy", overwrite_reason(updates), updates.size)


def _scatter(call: Call) -> Risk | None:
    reduction = "sum" if "scatter_add" in call.op else call.get("reduce")
    if call.get("src") is None or reduction in ("amax", "amin") or call["index"].numel() == 0:
        return None
    updates = _applying_include_self(call, collisions.of_scatter(call["self"], call["dim"], call["index"], call["src"]))
    if reduction is None:
        return race("cuda-scatter", overwrite_reason(updates), updates.size)
    if reduction in ("prod", "multiply"):
        return race("cuda-scatter-prod", rounding_reason(updates, product=True), updates.size)
    return race("cuda-scatter-add", rounding_reason(updates), updates.size)


def _index_put(call: Call) -> Risk | None:
    if call["accumulate"] or call["values"].numel() == 1:
        return None
    updates = collisions.of_index_put(call["self"], call["indices"], call["values"])
    if updates is None:
        return None
    return race("cuda-index-put", overwrite_reason(updates), updates.size)


def _put(call: Call) -> Risk:
    updates = collisions.of_put(call["self"], call["index"], call["source"])
    reason = rounding_reason(updates) if call["accumulate"] else overwrite_reason(updates)
    return race("cuda-put", reason, updates.size)


def _unpool_updates(call: Call) -> Updates:
    return collisions.of_pooling(call["indices"], call["self"], tuple(call["output_size"]))


def _max_unpool(call: Call) -> Risk:
    return race("cuda-max-unpool", overwrite_reason(_unpool_updates(call)), call["self"].numel())


def _bincount(call: Call) -> Risk | None:
    bins = call["self"]
    weights = call["weights"]
    if weights is None or bins.numel() == 0:
        return None
    if weights.dtype != torch.float32:
        # The kernel converts such weights too.
        weights = weights.double()
    updates = Updates(bins.long(), weights, (int(bins.max()) + 1,))
    return race("cuda-bincount", rounding_reason(updates), len(bins))


def _embedding(call: Call) -> Risk | None:
    indices = call["indices"].reshape(-1)
    lookups = len(indices)
    rows = call["num_weights"]
    if not _embedding_adds_atomically(call, lookups):
        return None
    kept = indices != call["padding_idx"]
    # Lookups are first summed in tens, so a row needs over twenty to get three terms.
    kept &= indices.bincount()[indices] > 20
    updates = Updates(indices[kept].long(), call["grad_output"].reshape(lookups, -1)[kept], (rows,))
    if not rounding_reason(updates):
        return None
    return Risk("cuda-embedding", f"{lookups:,} lookups fall on a table of only {rows:,} rows")


def _embedding_adds_atomically(call: Call, lookups: int) -> bool:
    """Return whether CUDA would choose its racing kernel, which it does when many lookups fall on few rows."""
    if lookups <= 3072 and not call["scale_grad_by_freq"]:
        return False
    rows = min(lookups, call["num_weights"])
    blocks = rows * math.ceil(call["grad_output"].shape[-1] / 1024)
    if blocks >= 4 * call.gpu.multiprocessors:
        return False
    return bool(lookups // 10 > 3 * rows)


def _embedding_bag(call: Call) -> Risk | None:
    if call["mode"] != _BAG_MODE_MAX or call.get("sparse"):
        return None
    gradient = call["grad"]
    bags = len(gradient)
    rows = call["maximum_indices"][:bags]
    has_maximum = (call["bag_size"][:bags, None] > 0) & (rows >= 0)
    width = gradient.shape[1]
    slots = rows.long() * width + torch.arange(width, device=rows.device)
    updates = Updates(slots[has_maximum], gradient[has_maximum], (call["num_weights"] * width,))
    reason = None
    if rounding_reason(updates):
        reason = "three or more bags share a maximum"
    return race("cuda-embedding-bag-max", reason, gradient.numel())


def _cpu_reason(updates: Updates, accumulate: bool) -> str | None:
    if not accumulate:
        if updates.size >= _CPU_WRITE_GRAIN:
            return overwrite_reason(updates)
        return None
    is_parallel = updates.values.dtype == torch.float32 and updates.size >= _CPU_ADD_GRAIN
    return rounding_reason(updates) if is_parallel else None


def _cpu_index_put(call: Call) -> Risk | None:
    if call["accumulate"] and not is_inexact(call["self"]):
        return None
    updates = collisions.of_index_put(call["self"], call["indices"], call["values"])
    if updates is None:
        return None
    return Risk("cpu-index-put", _cpu_reason(updates, call["accumulate"]))


def _cpu_put(call: Call) -> Risk:
    updates = collisions.of_put(call["self"], call["index"], call["source"])
    row = "cpu-put-accumulate" if call["accumulate"] else "cpu-put"
    return Risk(row, _cpu_reason(updates, call["accumulate"]))


def _cpu_index_copy(call: Call) -> Risk:
    return Risk("cpu-index-copy", _cpu_reason(_row_updates(call), accumulate=False))


def _cpu_max_unpool(call: Call) -> Risk:
    return Risk("cpu-max-unpool", overwrite_reason(_unpool_updates(call)))


CUDA: dict[str, Condition] = {
    "aten.index_add": _index_add,
    "aten.index_add_": _index_add,
    "aten.index_reduce": _index_reduce,
    "aten.index_reduce_": _index_reduce,
    "aten.index_copy": _index_copy,
    "aten.index_copy_": _index_copy,
    "aten.scatter": _scatter,
    "aten.scatter_": _scatter,
    "aten.scatter_add": _scatter,
    "aten.scatter_add_": _scatter,
    "aten.scatter_reduce": _scatter,
    "aten.scatter_reduce_": _scatter,
    "aten.index_put": _index_put,
    "aten.index_put_": _index_put,
    "aten._index_put_impl": _index_put,
    "aten._index_put_impl_": _index_put,
    "aten._unsafe_index_put": _index_put,
    "aten.put": _put,
    "aten.put_": _put,
    "aten.max_unpool2d": _max_unpool,
    "aten.max_unpool3d": _max_unpool,
    "aten.bincount": _bincount,
    "aten.embedding_dense_backward": _embedding,
    "aten._embedding_bag_backward": _embedding_bag,
    "aten._embedding_bag_dense_backward": _embedding_bag,
}
CPU: dict[str, Condition] = {
    "aten.index_put": _cpu_index_put,
    "aten.index_put_": _cpu_index_put,
    "aten._index_put_impl": _cpu_index_put,
    "aten._index_put_impl_": _cpu_index_put,
    "aten._unsafe_index_put": _cpu_index_put,
    "aten.put": _cpu_put,
    "aten.put_": _cpu_put,
    "aten.index_copy": _cpu_index_copy,
    "aten.index_copy_": _cpu_index_copy,
    "aten.max_unpool2d": _cpu_max_unpool,
    "aten.max_unpool3d": _cpu_max_unpool,
}
