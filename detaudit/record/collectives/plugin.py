"""The plugin for collectives."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from detaudit.record.collectives.callbacks import Callbacks
from detaudit.record.collectives.recording import Collectives
from detaudit.record.plugins import CorePlugin

if TYPE_CHECKING:
    from detaudit.record.core import Core


class CollectivesPlugin(CorePlugin):
    def __init__(self, core: "Core") -> None:
        self._collectives = Collectives(core.log, core.fingerprints, core.store, core.pins, core.streams, core.races)
        self._callbacks = Callbacks(core.log, core.boundaries, self._collectives, core.dispatch_mode)
        core.ops.record_collective = self._collectives.record

    def install(self, undo: ExitStack) -> None:
        self._collectives.install(undo)
        self._callbacks.install(undo)

    def forked(self) -> None:
        self._collectives.forked()
