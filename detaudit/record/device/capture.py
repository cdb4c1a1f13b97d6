"""Keeps what the recorder postpones while a CUDA graph is captured, since nothing runs until it is replayed."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from detaudit.record.device.uses import Uses
from detaudit.record.internals import storage_id
from detaudit.record.log.logged_site import LoggedSite
from detaudit.trace.events import STORAGE

# The fields are the site, the constants, the inputs and the outputs.
CapturedEvent = tuple[LoggedSite, int, list[Any], list[Any]]
# This is called after each replay is queued. Its argument turns captured values into the values of that replay.
AfterReplay = Callable[[Callable[[list[Any]], list[Any]]], None]


class Capture:
    """The recorder's data for one CUDA graph. The graph's kernels use its buffers, so it must live as long."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.uses = Uses()
        self.before_replay: list[Callable[[], None]] = []
        # These are the events to record and the functions to call after each replay, in the order of capture.
        self.script: list[CapturedEvent | AfterReplay] = []
        # These ops may draw random numbers. The generator is None if it is the device's default one.
        self.draws: list[tuple[LoggedSite, torch.Generator | None]] = []
        # The hash kernels that were captured with the graph fill these buffers.
        self.hashes: dict[Hashable, Any] = {}
        self.replays = 0
        # Weak references keep the ids of the graph's temporaries from going to later tensors.
        self._storages: dict[int, StorageWeakRef] = {}

    def claim(self, tensor: torch.Tensor) -> None:
        """Mark the tensor as the graph's, so that events which use it are recorded at each replay."""
        storage = storage_id(tensor)
        if storage not in self._storages:
            self._storages[storage] = StorageWeakRef(tensor.untyped_storage())

    def keep_for_replays(self, event: CapturedEvent) -> bool:
        """Keep the event for the replays if it uses a tensor of the graph's, and return whether it was kept.

        Any other event, such as an op on the CPU, has really happened and is recorded at once.
        """
        _, _, inputs, outputs = event
        is_in_graph = any(value[STORAGE] in self._storages for value in (*inputs, *outputs))
        if is_in_graph:
            self.script.append(event)
        return is_in_graph
