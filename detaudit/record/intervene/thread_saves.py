"""Tests whether what a thread saves can change before it is written.

A `state_dict` holds the live tensors. A thread that saves one usually wins the race with the next update, so a few of
its saves are delayed, as a busy disk would delay them. If the tensors change meanwhile, an `Overtaken` note names the
line that handed them to the thread.
"""

import itertools
import queue
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch

from detaudit.record.log.event_log import EventLog
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.patching import hook, wrap
from detaudit.tensors import contents
from detaudit.terms import Frame, Phase, Role
from detaudit.trace.notes import Overtaken
from detaudit.trace.plan import HoldKind, Plan
from detaudit.trace.sites import Kind, Line, Place, line_of, user_frame

Function = Callable[..., Any]
Stack = tuple[Frame, ...]
_DELAYED_SAVES_OF_A_LINE = 2
_LONGEST_DELAY_S = 5.0
_LONGEST_SAVE_S = 60.0
_POLL_S = 0.005
# At most this many objects that were handed to a thread are remembered.
_MOST_REMEMBERED = 256
# This many items of a container are taken to be handed over with it.
_MOST_ITEMS = 8
# The main thread is taken to be waiting after this many idle polls in a row.
_IDLE_POLLS = 4


class ThreadSaves:
    def __init__(self, log: EventLog, fingerprint: Callable[[torch.Tensor], int]) -> None:
        self._log = log
        self._fingerprint = fingerprint
        # For each object's id, this has the stack that handed it to a thread. The latest comes last.
        self._handovers: dict[int, Stack] = {}
        self._delayed_saves: Counter[Place] = Counter()
        self._has_saved = threading.Event()
        self._held_lines = _held_lines(log.plan)

    def install(self, undo: ExitStack) -> None:
        if self._log.plan.follows_io:
            wrap(undo, threading.Thread, "__init__", self._new_thread)
            wrap(undo, threading.Thread, "start", self._start)
            wrap(undo, queue.Queue, "put", self._hand_over)
            hook(undo, "concurrent.futures.thread", "ThreadPoolExecutor.submit", self._hand_over)

    def _new_thread(self, original: Function, thread: threading.Thread, /, *args: Any, **kwargs: Any) -> None:
        original(thread, *args, **kwargs)
        if not self._log.frames.by_user(sys._getframe()):
            return
        if stack := self._remember_handover([*args, *kwargs.values()]):
            self._handovers[id(thread)] = stack

    def _start(self, original: Function, thread: threading.Thread, /) -> None:
        stack = self._handovers.pop(id(thread), ())
        with self._awaiting_save(stack):
            original(thread)

    def _hand_over(self, original: Function, owner: object, /, *args: Any, **kwargs: Any) -> Any:
        stack: Stack = ()
        if self._log.frames.by_user(sys._getframe()):
            stack = self._remember_handover([*args, *kwargs.values()])
        with self._awaiting_save(stack):
            return original(owner, *args, **kwargs)

    def _remember_handover(self, arguments: list[object]) -> Stack:
        """Remember that the running line hands `arguments` to a thread, and return its stack."""
        stack = self._log.frames.stack(sys._getframe())
        for holder in _tensor_holders(arguments):
            # Removing the entry first moves it to the end.
            self._handovers.pop(id(holder), None)
            self._handovers[id(holder)] = stack
        oldest = list(self._handovers)[:-_MOST_REMEMBERED]
        for key in oldest:
            self._handovers.pop(key, None)
        return stack

    @contextmanager
    def _awaiting_save(self, stack: Stack) -> Iterator[None]:
        """Make a held line wait, at the end of this block, until what it hands over has been written."""
        is_held = bool(stack) and line_of(stack) in self._held_lines
        if is_held:
            self._has_saved.clear()
        yield
        if is_held:
            was_saved = self._has_saved.wait(_LONGEST_SAVE_S)
            # A line that is not always followed by a save must not cost this wait each time.
            if not was_saved:
                self._held_lines.discard(line_of(stack))

    @contextmanager
    def saving(self, value: object, thread: ThreadState, frame: FrameType) -> Iterator[None]:
        """Surround a save, and delay it if a thread makes it. Each further run of a round adds a step's delay."""
        log = self._log
        delays_saves = log.plan.follows_io and log.plan.provoke and log.run.number > 0
        if delays_saves and threading.current_thread() is not threading.main_thread():
            self._delay(value, thread, frame)
        try:
            yield
        finally:
            self._has_saved.set()

    def _delay(self, value: object, thread: ThreadState, frame: FrameType) -> None:
        """Delay one save, and note whether its tensors changed meanwhile."""
        log = self._log
        stack = self._handover_of(value) or log.frames.stack(frame)
        site = log.site(Kind.RESULT, Role.SAVED, Phase.SETUP, thread, frame)
        site = log.vary(site, stack=stack)
        if site.place.line in self._held_lines or not user_frame(stack):
            return
        if self._delayed_saves[site.place] >= _DELAYED_SAVES_OF_A_LINE:
            return
        self._delayed_saves[site.place] += 1
        step = log.step
        with thread.pause():
            tensors = [tensor for _, tensor in contents(value, saved=True).tensors]
            if not tensors:
                return
            before = list(map(self._fingerprint, tensors))
            # One step is added, since the next may end before its update.
            self._wait_for_step(step + 1 + log.run.number)
            after = list(map(self._fingerprint, tensors))
        if before != after:
            log.note(Overtaken(site=site, step=step))

    def _handover_of(self, value: object) -> Stack | None:
        """Return the stack that handed `value`, or one of its items, to a thread."""
        for holder in _tensor_holders([value]):
            if stack := self._handovers.get(id(holder)):
                return stack
        return None

    def _wait_for_step(self, step: int) -> None:
        """Wait until the program reaches `step`, or until the main thread waits too, as it may for this save."""
        deadline = time.monotonic() + _LONGEST_DELAY_S
        idle_polls = 0
        while self._log.step < step and idle_polls < _IDLE_POLLS and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            if _main_thread_waits():
                idle_polls += 1
            else:
                idle_polls = 0


def _held_lines(plan: Plan) -> set[Line | None]:
    """Return the lines that are to wait for the saves that they hand over."""
    places = [hold.place for hold in plan.holds_of(HoldKind.IN_ORDER)]
    return {place.line for place in places if isinstance(place, Place) and place.op == Role.SAVED}


def _main_thread_waits() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame is None or frame.f_code.co_filename == threading.__file__


def _tensor_holders(values: list[object]) -> list[object]:
    """Return those of `values` that can hold tensors, and those of their first items that can."""
    found = list(values)
    for value in values:
        if type(value) is dict:
            found += itertools.islice(value.values(), _MOST_ITEMS)
        elif type(value) is list or type(value) is tuple:
            found += value[:_MOST_ITEMS]
    return [value for value in found if isinstance(value, dict | list | tuple | torch.Tensor | torch.nn.Module)]
