"""Follows DataLoaders and their workers."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.journal import Journal
from detaudit.record.patching import transparent, wrap
from detaudit.record.plan import HoldKind
from detaudit.report.model import Phase
from detaudit.trace.events import Kind

_UNORDERED = "DETAUDIT_UNORDERED"  # set while a loader starts workers that take batches as they become free


class Loaders:
    def __init__(self, journal: Journal, finish: Callable[[], None]) -> None:
        self._journal, self._finish = journal, finish

    def install(self, undo: ExitStack) -> None:
        wrap(undo, torch.utils.data.DataLoader, "__init__", self._built)
        wrap(undo, *internals.LOADER_START, self._start_workers)
        wrap(undo, *internals.LOADER_NEXT, self._next_batch)
        wrap(undo, *internals.LOADER_WORKER, self._load_in_worker)

    def _built(self, original: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        if _is_unordered(loader):
            journal = self._journal
            mark = journal.mark(Kind.OP, "DataLoader", Phase.DATA, journal.lane(), sys._getframe())
            loader.in_order = journal.holds(HoldKind.IN_ORDER, mark.site.place)
            if not loader.in_order:
                journal.writer.note("unordered", site=mark.number, step=journal.step)

    @staticmethod
    def _start_workers(original: Callable[..., None], iterator: object, loader: Any, /) -> None:
        if not _is_unordered(loader):
            return original(iterator, loader)
        os.environ[_UNORDERED] = "1"
        try:
            return original(iterator, loader)
        finally:
            os.environ[_UNORDERED] = ""

    @transparent
    def _next_batch(self, original: Callable[..., Any], iterator: object, /) -> Any:
        lane = self._journal.lane()
        lane.loading += 1
        lane.phase = Phase.DATA
        try:
            return original(iterator)
        finally:
            lane.loading -= 1

    def _load_in_worker(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        lane = self._journal.lane()
        self._journal.loads_data = True
        self._journal.writer.batch = 1  # the loader may end it without warning
        self._journal.writer.note("loader")
        self._journal.step, lane.phase, lane.loading = 0, Phase.DATA, 1
        lane.pooled = bool(os.environ.get(_UNORDERED))
        try:
            original(*args, **kwargs)
        finally:
            self._finish()


def _is_unordered(loader: Any) -> bool:
    return bool(loader.num_workers > 1 and not loader.in_order)
