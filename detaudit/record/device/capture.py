"""What the recorder puts off while a graph is captured, since nothing runs until the graph is replayed."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from detaudit.record.device.uses import Uses
from detaudit.record.internals import storage_id
from detaudit.record.log.logged_site import LoggedSite
from detaudit.trace.events import STORAGE

CapturedEvent = tuple[LoggedSite, int, list[Any], list[Any]]  # site, constants, inputs and outputs
# Takes what turns captured values into those of the replay that has just been queued.
AfterReplay = Callable[[Callable[[list[Any]], list[Any]]], None]


class Capture:
    """The recorder's part of one graph. The graph's kernels use its memory, so it must live as long."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.uses = Uses()
        self.before: list[Callable[[], None]] = []  # each replay
        self.script: list[CapturedEvent | AfterReplay] = []  # in the order of capture
        # The ops that may take random numbers, each with its generator unless that is the device's default one.
        self.draws: list[tuple[LoggedSite, torch.Generator | None]] = []
        self.hashes: dict[Hashable, Any] = {}  # the buffers that the graph's own hash kernels fill
        self.replays = 0
        # Weak references keep the ids of the graph's temporaries from going to later tensors.
        self._storages: dict[int, StorageWeakRef] = {}

    def claim(self, tensor: torch.Tensor) -> None:
        """Have events with this tensor recorded at each replay."""
        if (storage := storage_id(tensor)) not in self._storages:
            self._storages[storage] = StorageWeakRef(tensor.untyped_storage())

    def takes(self, event: CapturedEvent) -> bool:
        """Keep the event for the replays, unless it has really happened, as the host's work does."""
        taken = any(value[STORAGE] in self._storages for value in (*event[2], *event[3]))
        if taken:
            self.script.append(event)
        return taken
