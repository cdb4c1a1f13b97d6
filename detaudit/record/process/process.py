"""Follows one run in one process, from before torch is imported until the process ends."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from detaudit.features import Feature
from detaudit.record.chance.plugin import SetsPlugin
from detaudit.record.lines.digests import Digests
from detaudit.record.lines.plugin import LinesPlugin
from detaudit.record.log.event_log import EventLog
from detaudit.record.outside.plugin import OutsidePlugin
from detaudit.record.patching import guarded, wrap
from detaudit.record.plugins import Plugins, ProcessPlugin
from detaudit.record.process.files import FilesPlugin
from detaudit.record.process.launches import Launches, LaunchesPlugin
from detaudit.record.process.live_clock import LiveClockPlugin
from detaudit.record.process.own_failures import OwnFailures
from detaudit.record.process.recursion import hide_headroom
from detaudit.record.process.saves import Saves
from detaudit.record.process.signal_handlers import SignalHandlers
from detaudit.record.process.threads import Threads
from detaudit.record.random.plugin import PythonRandomPlugin
from detaudit.record.random.seeds import Seeds
from detaudit.trace.notes import End
from detaudit.trace.plan import Run

# These plugins need no torch, and are installed in this order. `recorder.py` has the table of the others.
PLUGINS: tuple[type[ProcessPlugin], ...] = (
    SetsPlugin,
    PythonRandomPlugin,
    FilesPlugin,
    # The next two both wrap `Popen`, and the later one's wrapper is the outer.
    LaunchesPlugin,
    OutsidePlugin,
    LiveClockPlugin,
    # This comes last, so that the tracer is not on while the others are installed.
    LinesPlugin,
)
_current: list["Process"] = []


class Process:
    """Owns the trace of one process, and the parts that plugins without torch share. Closing `undo` unhooks all."""

    def __init__(self, run: Run, on_loaded: Callable[[], None] = lambda: None) -> None:
        self.undo = ExitStack()
        self.log = EventLog(run)
        self.seeds = Seeds(self.log)
        self.threads = Threads(self.log)
        self.saves = Saves(self.log)
        self.signal_handlers = SignalHandlers()
        self.digests = Digests(self.log.frames)
        self.launches = Launches(self.log)
        # In a model's process, this tells the auditor that the model is loaded and its run begins.
        self.on_loaded = on_loaded
        self.is_fork_server = False
        self._child_launch = ""
        self.plugins = Plugins(PLUGINS, self, run.plan)

    @guarded
    def start(self) -> None:
        _current.append(self)
        self.undo.callback(_current.remove, self)
        OwnFailures(self.log.run.folder).install(self.undo)
        hide_headroom(self.undo)
        self.signal_handlers.install(self.undo)
        self.threads.install(self.undo)
        # Forked workers leave through os._exit, which skips atexit.
        wrap(self.undo, os, "_exit", self._exit)
        self.plugins.install(self.undo)

    @guarded
    def finish(self, stopped: bool = False, early: bool = False) -> None:
        """Write the `End` note and close the trace, unless that has been done.

        `stopped` says that detaudit ends the process. `early` adds that this is not for `--steps`, but because the
        auditor needs no more of the run.
        """
        if not self.log.open:
            return
        end = End(steps=self.log.step, stopped=stopped, early=early)
        self.plugins.write_notes(end)
        end = self.plugins.finish(end)
        missing_from_torch = filter(None, map(Feature.lack, self.log.needed))
        self.log.close(replace(end, lack=next(missing_from_torch, None)))

    def _exit(self, original: Callable[[int], None], /, status: int) -> None:
        try:
            self.finish()
        finally:
            original(status)

    def _forking(self, by_server: bool) -> None:
        # The first call of `name` fixes it, which must happen before the child builds its own name on it.
        self.log.identity.name()
        self._child_launch = self.launches.next_launch()
        # A fork server runs no more of the program and outlives it, so it may be killed before its own exit.
        if by_server:
            self.is_fork_server = True
            self.finish()

    def _forked(self) -> None:
        self.log.forked(self._child_launch)
        if self.is_fork_server:
            self.is_fork_server = False
            self.log.reopen()
        self.plugins.forked()


def _before_fork() -> None:
    for process in _current:
        by_server = sys._getframe(1).f_globals.get("__name__") == "multiprocessing.forkserver"
        guarded(process._forking)(by_server)


def _in_child() -> None:
    for process in _current:
        guarded(process._forked)()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
