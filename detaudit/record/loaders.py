"""Follows DataLoaders and their workers."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from detaudit.record import internals
from detaudit.record.journal import Journal
from detaudit.record.patching import transparent, wrap
from detaudit.report.model import Phase


class Loaders:
    def __init__(self, journal: Journal, finish: Callable[[], None]) -> None:
        self._journal, self._finish = journal, finish

    def install(self, undo: ExitStack) -> None:
        wrap(undo, *internals.LOADER_NEXT, self._next_batch)
        wrap(undo, *internals.LOADER_WORKER, self._load_in_worker)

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
        self._journal.step, lane.phase, lane.loading = 0, Phase.DATA, 1
        try:
            original(*args, **kwargs)
        finally:
            self._finish()
