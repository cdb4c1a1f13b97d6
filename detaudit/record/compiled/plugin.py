"""The plugin for compiled code and autotuners."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from detaudit.record.compiled.calls import GraphCalls
from detaudit.record.compiled.inside import Inside
from detaudit.record.compiled.tuner_caches import hide_tuner_caches
from detaudit.record.compiled.tuners import Tuners
from detaudit.record.plugins import CorePlugin

if TYPE_CHECKING:
    from detaudit.record.core import Core


class CompiledPlugin(CorePlugin):
    def __init__(self, core: "Core") -> None:
        super().__init__(core)
        inside = Inside(core.log, core.fingerprints, core.boundaries, core.names, core.streams, core.ops)
        self._calls = GraphCalls(core.log, core.fingerprints, core.generators, core.streams, core.ops, inside)
        self._tuners = Tuners(core.log, core.store)

    def install(self, undo: ExitStack) -> None:
        self._calls.install(undo)
        self._tuners.install(undo)
        if self.host.log.plan.compares_processes:
            hide_tuner_caches(undo)
