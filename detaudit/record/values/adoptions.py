"""Tells whether `Tensor.set_` is given memory that the trace already knows, or memory that may come from elsewhere.

A storage's id cannot tell, since a new storage often gets the id of a dead one.
"""

import weakref

import torch


class Adoptions:
    """The storages that `set_` has been given. cuDNN's RNNs lay a tensor over the same weights at every call."""

    def __init__(self) -> None:
        # Torch keeps a storage's Python object for as long as the storage lives.
        self._adopted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def is_known(self, source: object) -> bool:
        """Return whether `source`, the argument of `set_`, is known. From now on it counts as known."""
        if not isinstance(source, torch.UntypedStorage):
            return isinstance(source, torch.Tensor)
        # Another process may have written shared memory since the last time.
        others_may_write = source.device.type == "cpu" and source.is_shared()
        was_adopted = source in self._adopted
        self._adopted.add(source)
        return was_adopted and not others_may_write
