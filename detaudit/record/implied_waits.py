"""Knows the ops in which the host waits for the current CUDA stream, as it must to read a value or to copy one.

The check for missing waits has to know of these, or it would report uses that they have put in order.
"""

from dataclasses import replace
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.device.streams import Streams
from detaudit.record.patching import pass_on, transparent
from detaudit.record.signatures import Signature, tensors_in

_MASKS = (torch.bool, torch.uint8)


def noting_wait(op: Signature, streams: Streams, own: bool) -> Signature:
    """Return `op`, changed to report its wait to `streams`. `own` means that the recorder is making the call."""

    @transparent
    def call(*args: Any, **kwargs: Any) -> Any:
        device = _waited_device(op, args, kwargs)
        waits_for_cuda = device is not None and device.type == "cuda"
        if waits_for_cuda and streams.backend and not internals.faking():
            streams.follows(streams.backend.current(device), None, own=own)
        return pass_on(op.call, args, kwargs)

    return replace(op, call=call)


def _waited_device(op: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device | None:
    """Return the device whose current stream this call waits for, if there is one."""
    # A cast is a copy too, and under autocast every other op is one.
    is_cast = op.name == "aten._to_copy" and kwargs.get("device") in (None, args[0].device)
    if is_cast:
        return None
    named = dict(op.named(args, kwargs))
    tensors = tensors_in(named.values())
    devices = [tensor.device for tensor in tensors]
    if isinstance(named.get("device"), torch.device):
        devices.append(named["device"])
    device = next((used for used in devices if used.type != "cpu"), None)
    if device is None or not any(tensor.numel() for tensor in tensors):
        return None
    if op.copies:
        waits = any(used.type == "cpu" for used in devices) and _copy_waits(named)
    elif "indices" in named:
        waits = _indexing_waits(named)
    else:
        # Given an `output_size`, `repeat_interleave` need not read anything from the device.
        waits = named.get("output_size") is None
    return device if waits else None


def _copy_waits(named: dict[str, Any]) -> bool:
    """Return whether a copy between the host and a device makes the host wait."""
    if not named.get("non_blocking"):
        return True
    # An op without `src` makes a new tensor, and for a non-blocking copy that is pinned.
    if "src" not in named:
        return False
    # CUDA waits for any copy to pageable memory.
    targets = tensors_in([named["self"]])
    return any(target.is_cpu and not internals.is_pinned(target) for target in targets)


def _indexing_waits(named: dict[str, Any]) -> bool:
    """Return whether indexing waits: to read the length of a mask's result, or to copy host indices or values."""
    indices = tensors_in([named["indices"]])
    masks = [index for index in indices if index.dtype in _MASKS]
    values = named.get("values")
    values_on_host = values is not None and values.is_cpu
    fills_by_mask = values_on_host and len(indices) == len(masks) == 1 and not named.get("accumulate")
    if fills_by_mask and not masks[0].is_cpu:
        # Torch calls `masked_fill_` for this case.
        return False
    return bool(masks) or values_on_host or any(index.is_cpu for index in indices)
