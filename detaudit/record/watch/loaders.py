"""Follows DataLoaders: marks the fetching of batches as the data phase, and records each worker as a process."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from detaudit.features import LOADERS
from detaudit.record import internals
from detaudit.record.log.event_log import EventLog
from detaudit.record.pace.depths import Depths
from detaudit.record.patching import transparent, wrap
from detaudit.terms import Phase
from detaudit.trace.notes import LoaderWorker, UnorderedLoader
from detaudit.trace.plan import HoldKind
from detaudit.trace.sites import Kind

# This variable is set while a loader starts workers that take batches as they become free.
_UNORDERED = "DETAUDIT_UNORDERED"


class Loaders:
    def __init__(self, log: EventLog, depths: Depths, finish: Callable[[], None]) -> None:
        self._log = log
        self._depths = depths
        self._finish_trace = finish

    def install(self, undo: ExitStack) -> None:
        if LOADERS.missing():
            wrap(undo, torch.utils.data.DataLoader, "__iter__", lambda *_: self._log.need(LOADERS))
            return
        wrap(undo, torch.utils.data.DataLoader, "__init__", self._built)
        wrap(undo, *internals.LOADER_START, self._start_workers)
        wrap(undo, *internals.LOADER_NEXT, self._next_batch)
        wrap(undo, *internals.LOADER_WORKER, self._load_in_worker)

    def _built(self, original: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
        """Note a new loader that hands out batches as they arrive, or switch `in_order` on if the plan holds it."""
        original(loader, *args, **kwargs)
        if not _is_unordered(loader):
            return
        log = self._log
        site = log.site(Kind.OP, "DataLoader", Phase.DATA, log.thread(), sys._getframe())
        loader.in_order = log.plan.has_hold(HoldKind.IN_ORDER, site.place)
        if not loader.in_order:
            log.note(UnorderedLoader(site=site, step=log.step))

    @staticmethod
    def _start_workers(original: Callable[..., None], iterator: object, loader: Any, /) -> None:
        """Tell the workers of an unordered loader, through their environment, that they are a pool."""
        if not _is_unordered(loader):
            return original(iterator, loader)
        os.environ[_UNORDERED] = "1"
        try:
            return original(iterator, loader)
        finally:
            os.environ[_UNORDERED] = ""

    @transparent
    def _next_batch(self, original: Callable[..., Any], iterator: object, /) -> Any:
        thread = self._log.thread()
        thread.loading += 1
        thread.phase = Phase.DATA
        try:
            return original(iterator)
        finally:
            thread.loading -= 1

    def _load_in_worker(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Run a worker's loop. Its trace is finished when the loop ends."""
        thread = self._log.thread()
        self._log.loads_data = True
        # Each event is written at once, since the loader may end the worker without warning.
        self._log.writer.batch = 1
        self._log.note(LoaderWorker())
        self._log.step = 0
        thread.phase = Phase.DATA
        thread.loading = 1
        thread.pooled = bool(os.environ.get(_UNORDERED))
        try:
            with ExitStack() as undo:
                if self._log.plan.zoom:
                    for fetcher, name in internals.LOADER_FETCHES:
                        wrap(undo, fetcher, name, self._fetch)
                original(*args, **kwargs)
        finally:
            self._finish_trace()

    @transparent
    def _fetch(self, original: Callable[..., Any], /, *args: Any) -> Any:
        self._depths.before_batch()
        return original(*args)


def _is_unordered(loader: Any) -> bool:
    return bool(loader.num_workers > 1 and not loader.in_order)
