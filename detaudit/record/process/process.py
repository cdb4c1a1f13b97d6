"""Follows one run in one process, from before torch is imported until the process ends."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from detaudit.features import Feature
from detaudit.record.chance.sets import SmallSets
from detaudit.record.lines.setup import UserLines
from detaudit.record.log.event_log import EventLog
from detaudit.record.outside.clock import Clock
from detaudit.record.outside.printing import Printing
from detaudit.record.outside.readings import Readings
from detaudit.record.patching import guarded, wrap
from detaudit.record.process.file_tests import watch_files
from detaudit.record.process.launches import Launches
from detaudit.record.process.live_clock import replay_clock
from detaudit.record.process.own_failures import OwnFailures
from detaudit.record.process.recursion import hide_headroom
from detaudit.record.process.saves import Saves
from detaudit.record.process.signal_handlers import SignalHandlers
from detaudit.record.process.threads import Threads
from detaudit.record.random.python_generators import PythonGenerators
from detaudit.record.random.seeds import Seeds
from detaudit.trace.notes import End
from detaudit.trace.plan import Run
from detaudit.trace.printout import Tag
from detaudit.trace.sites import FORK

_current: list["Process"] = []


class Process:
    """Owns the trace of one process, and the hooks that need no torch. Closing `undo` removes every hook."""

    def __init__(self, run: Run, on_loaded: Callable[[], None] = lambda: None) -> None:
        self.undo = ExitStack()
        self.log = EventLog(run)
        self.seeds = Seeds(self.log)
        self.threads = Threads(self.log)
        self.saves = Saves(self.log)
        self.signal_handlers = SignalHandlers()
        self.lines = UserLines(self.log)
        self.on_loaded = on_loaded
        self.on_fork: Callable[[], None] = lambda: None
        self._launches = Launches(self.log)
        self._printing = Printing(self.log)
        self._readings = Readings(self.log, on_first=lambda: self._printing.add_record(Tag.CLOCK, time.time()))
        self._readings.on_label = lambda label: self._printing.add_record(Tag.LABEL, label)
        self._child_launch = ""
        # This is true in multiprocessing's fork server.
        self._is_server = False
        # The `Recorder` replaces this, to add what is known of torch.
        self.sum_up: Callable[[End], End] = lambda end: end
        self._generators = PythonGenerators(self.log, self.seeds)

    @guarded
    def start(self) -> None:
        plan = self.log.plan
        _current.append(self)
        self.undo.callback(_current.remove, self)
        OwnFailures(self.log.run.folder).install(self.undo)
        hide_headroom(self.undo)
        self.signal_handlers.install(self.undo)
        self.threads.install(self.undo)
        # Forked workers leave through os._exit, which skips atexit.
        wrap(self.undo, os, "_exit", self._exit)
        SmallSets(self.log).install(self.undo)
        self._generators.install(self.undo)
        if plan.follows_python:
            watch_files(self.undo, self.log)
            if plan.finds_models:
                self.saves.install(self.undo)
        if plan.is_script:
            self._launches.install(self.undo)
            self._printing.install(self.undo)
            Clock(self._readings).install(self.undo)
        elif plan.setup.same_clock:
            replay_clock(self.undo, self.log)
        self.lines.install(self.undo)

    @guarded
    def finish(self, stopped: bool = False, early: bool = False) -> None:
        """Write the `End` note and close the trace, unless that has been done."""
        if self.log.open:
            self.lines.finish()
            end = End(steps=self.log.step, stopped=stopped, early=early, turns=self.seeds.turns)
            end = replace(end, readings=dict(self._readings.by_user))
            end = end if self.log.loads_data or self._is_server else self.sum_up(end)
            self.log.close(replace(end, lack=next(filter(None, map(Feature.lack, self.log.needed)), None)))

    def _exit(self, original: Callable[[int], None], /, status: int) -> None:
        try:
            self.finish()
        finally:
            original(status)

    def _forking(self, by_server: bool) -> None:
        # This settles the name that the child's is built on.
        self.log.identity.name()
        self._child_launch = self._launches.next_launch()
        # A fork server runs no more of the program and outlives it, so it may be killed before its own exit.
        if by_server:
            self._is_server = True
            self.finish()

    def _forked(self) -> None:
        self.log.forked(self._child_launch)
        if self._is_server:
            self._is_server = False
            self.log.reopen()
        self._printing.forked()
        self._readings.forked()
        self.lines.forked()
        self.on_fork()
        self.seeds.extremes.forked()
        self._generators.restart_random(FORK)


def _before_fork() -> None:
    for process in _current:
        guarded(process._forking)(sys._getframe(1).f_globals.get("__name__") == "multiprocessing.forkserver")


def _in_child() -> None:
    for process in _current:
        guarded(process._forked)()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
