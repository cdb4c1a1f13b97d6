"""Reaches autograd's nodes and its running backward pass, through torch's private API."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from detaudit.features import RECORDING

_C: Any = torch._C
# These are types of autograd nodes.
ACCUMULATE = RECORDING.find("torch._C", "_functions.AccumulateGrad")
_COPY_SLICES = RECORDING.find("torch._C", "_functions.CopySlices")


def node_number(node: Any) -> int:
    """Return the sequence number of the forward op that made an autograd node."""
    # CopySlices stands in for the node of the in-place op that came just before it.
    number: int = node._sequence_nr()
    if type(node) is _COPY_SLICES:
        return number - 1
    return number


def nodes_behind(starts: Sequence[Any]) -> list[Any]:
    """Return these autograd nodes, and all that get a gradient from them."""
    nodes = list(dict.fromkeys(starts))
    seen = {None, *nodes}
    # The list grows during the loop.
    for node in nodes:
        for target, _ in node.next_functions:
            if target not in seen:
                seen.add(target)
                nodes.append(target)
    return nodes


def after_backward(action: Callable[[], None]) -> None:
    """From inside a backward pass, have `action` called at its end, on the streams of the thread that started it."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def set_backward_starter(thread: object) -> None:
    """Make `backward_starter()` return `thread` in autograd's threads, for the passes that start from now on."""
    if thread is not None:
        _C._stash_obj_in_tls(__name__, thread)
    elif _C._is_key_in_tls(__name__):
        # A thread that ends with an object in torch's thread-local storage can hang.
        _C._remove_obj_from_tls(__name__)


def backward_starter() -> Any:
    """Return the thread that started the backward pass in progress, as given to `set_backward_starter`, or None."""
    if not _C._is_key_in_tls(__name__):
        return None
    return _C._get_obj_in_tls(__name__)
