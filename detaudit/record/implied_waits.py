"""Knows the ops in which the host waits for the current stream, as it must to read a value or to copy one."""

from dataclasses import replace
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.device.streams import Streams
from detaudit.record.patching import pass_on, transparent
from detaudit.record.signatures import Signature, tensors_in

_MASKS = (torch.bool, torch.uint8)


def noting_wait(op: Signature, streams: Streams, own: bool) -> Signature:
    """The op, changed to tell `streams` of its wait as it runs. `own` says that the recorder is making the call."""

    @transparent
    def call(*args: Any, **kwargs: Any) -> Any:
        device = _waited_device(op, args, kwargs)
        if device and streams.backend and device.type == "cuda" and not internals.faking():
            streams.follows(streams.backend.current(device), None, own=own)
        return pass_on(op.call, args, kwargs)

    return replace(op, call=call)


def _waited_device(op: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device | None:
    """The device whose current stream this call waits for, if there is one."""
    named = dict(op.named(args, kwargs))
    tensors = tensors_in(named.values())
    devices = [tensor.device for tensor in tensors]
    if isinstance(named.get("device"), torch.device):
        devices.append(named["device"])
    device = next((each for each in devices if each.type != "cpu"), None)
    if device is None or not any(tensor.numel() for tensor in tensors):
        return None
    if op.copies:
        waits = any(each.type == "cpu" for each in devices) and _copy_waits(named)
    elif "indices" in named:
        waits = _indexing_waits(named)
    else:
        waits = named.get("output_size") is None  # which spares `repeat_interleave` its read
    return device if waits else None


def _copy_waits(named: dict[str, Any]) -> bool:
    """For a copy between the host and a device."""
    if not named.get("non_blocking"):
        return True
    # CUDA waits for any copy to pageable memory. A new tensor for a non-blocking copy is pinned.
    targets = tensors_in([named["self"]]) if "src" in named else []
    return any(target.is_cpu and not internals.is_pinned(target) for target in targets)


def _indexing_waits(named: dict[str, Any]) -> bool:
    """The length of a mask's result is read from the device, and indices or values of the host's are copied to it."""
    indices = tensors_in([named["indices"]])
    masks = [index for index in indices if index.dtype in _MASKS]
    values = named.get("values")
    values_on_host = values is not None and values.is_cpu
    fills_by_mask = values_on_host and len(indices) == len(masks) == 1 and not named.get("accumulate")
    if fills_by_mask and not masks[0].is_cpu:
        return False  # torch calls `masked_fill_` for that
    return bool(masks) or values_on_host or any(index.is_cpu for index in indices)
