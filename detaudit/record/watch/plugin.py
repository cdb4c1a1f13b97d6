"""The plugins for torch's own work: modules, backward passes, steps, loaders, reads and saves."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import TYPE_CHECKING

import torch

from detaudit.record import internals
from detaudit.record.finalizers import Finalizers
from detaudit.record.frames import true_caller
from detaudit.record.intervene.thread_saves import ThreadSaves
from detaudit.record.intervene.unwritten_state import StateNames
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.plugins import CorePlugin
from detaudit.record.watch.backward import Backward
from detaudit.record.watch.functions import Functions
from detaudit.record.watch.loaders import Loaders
from detaudit.trace.notes import ChangedBits, End
from detaudit.trace.plan import Plan
from detaudit.trace.sites import Kind

if TYPE_CHECKING:
    from detaudit.record.core import Core


class WatchPlugin(CorePlugin):
    def __init__(self, core: "Core") -> None:
        super().__init__(core)
        log = core.log
        self._finalizers = Finalizers(log)
        self._loaders = Loaders(log, core.depths, core.process.finish)
        self._thread_saves = ThreadSaves(log, core.fingerprint_now)
        self._state_names = StateNames(log, core.reads.unwritten)
        self._functions = Functions(log, core.boundaries, core.attribution, core.ops.opaque)
        self._backward = Backward(
            log,
            core.streams,
            core.fingerprints,
            core.boundaries,
            core.attribution,
            core.measurements,
            core.results,
            core.names,
            core.steps.after_backward,
            core.steps.optimized,
            core.paths,
        )

    def install(self, undo: ExitStack) -> None:
        core = self.host
        self._finalizers.install(undo)
        core.delays.install(undo)
        core.steps.install(undo)
        self._loaders.install(undo)
        core.reads.install(undo)
        self._thread_saves.install(undo)
        self._state_names.install(undo)
        core.modules.install(undo)
        self._functions.install(undo)
        self._backward.install(undo)
        core.modules.before_model_call = self._state_names.before_call
        core.process.saves.on_save = self._saving

    def write_notes(self, end: End) -> None:
        """Note the ops whose bits the dispatch mode may have changed."""
        log = self.host.log
        recorded_ops = (site.op for site in log.sites if site.kind is Kind.OP)
        for op in sorted(self.host.paths.changed(recorded_ops)):
            log.note(ChangedBits(op=op))

    @contextmanager
    def _saving(self, value: object, thread: ThreadState, frame: FrameType, is_checkpoint: bool) -> Iterator[None]:
        """Record `value` as saved. The save itself runs inside this context."""
        caller = true_caller(frame)
        # Pickling a tensor saves its whole storage, and the tensor itself has been recorded.
        is_storage = caller and caller.f_code.co_filename == torch.storage.__file__
        if is_storage or internals.compiling():
            yield
            return
        with self._thread_saves.saving(value, thread, frame):
            self.host.results.of_saved(value, thread, frame, is_checkpoint)
            yield


class PlainPathsPlugin(CorePlugin):
    """Keeps the dispatch mode from changing the bits of ops."""

    @staticmethod
    def is_needed(plan: Plan) -> bool:
        return plan.provoke or plan.records_ops

    def install(self, undo: ExitStack) -> None:
        self.host.paths.install(undo)
