"""Tells whether `set_` is given memory whose history the trace has, or memory that may come from elsewhere.

A storage's id cannot tell, since a new storage often gets that of a dead one.
"""

import weakref

import torch


class Adoptions:
    """Memory arrives only once, though cuDNN's RNNs lay a tensor over their weights at every call."""

    def __init__(self) -> None:
        # Torch keeps a storage's Python object for as long as the storage lives.
        self._arrived: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def is_known(self, source: object) -> bool:
        """`source` is what `set_` is given. From now on it counts as known."""
        if not isinstance(source, torch.UntypedStorage):
            return isinstance(source, torch.Tensor)
        others_may_write = source.device.type == "cpu" and source.is_shared()
        was_adopted = source in self._arrived
        self._arrived.add(source)
        return was_adopted and not others_may_write
