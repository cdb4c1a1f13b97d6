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
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType, ModuleType
from typing import Any

import torch

from detaudit.record.log.event_log import EventLog
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.patching import when_imported, wrap
from detaudit.tensors import contents
from detaudit.terms import Frame, Phase, Role
from detaudit.trace.notes import Overtaken
from detaudit.trace.plan import HoldKind
from detaudit.trace.sites import Kind, Line, Place, line_of, user_frame

Function = Callable[..., Any]
Stack = tuple[Frame, ...]
# This many of the saves at each line are delayed.
DELAYS = 2
LONGEST_DELAY_S = 5.0
LONGEST_SAVE_S = 60.0
_POLL_S = 0.005
# At most this many objects that were handed to a thread are remembered.
_REMEMBERED = 256
_MOST_ITEMS = 8
# The main thread is taken to be waiting after this many idle polls in a row.
_IDLE_POLLS = 4


class ThreadSaves:
    def __init__(self, log: EventLog, fingerprint: Callable[[torch.Tensor], int]) -> None:
        self._log = log
        self._fingerprint = fingerprint
        # For each object's id, this has the stack that handed it to a thread.
        self._handed: dict[int, Stack] = {}
        self._delays: dict[Place, int] = {}
        self._has_saved = threading.Event()
        held = (hold.place for hold in log.plan.holds if hold.kind is HoldKind.IN_ORDER)
        self._held: set[Line | None] = {each.line for each in held if isinstance(each, Place) and each.op == Role.SAVED}

    def install(self, undo: ExitStack) -> None:
        if self._log.plan.is_script:
            wrap(undo, threading.Thread, "__init__", self._new_thread)
            wrap(undo, threading.Thread, "start", self._start)
            wrap(undo, queue.Queue, "put", self._hand_over)
            when_imported(undo, "concurrent.futures.thread", partial(self._watch_pools, undo))

    def _watch_pools(self, undo: ExitStack, module: ModuleType) -> None:
        wrap(undo, module.ThreadPoolExecutor, "submit", self._hand_over)

    def _new_thread(self, original: Function, thread: threading.Thread, /, *args: Any, **kwargs: Any) -> None:
        original(thread, *args, **kwargs)
        if self._log.frames.by_user(sys._getframe()) and (stack := self._remember([*args, *kwargs.values()])):
            self._handed[id(thread)] = stack

    def _start(self, original: Function, thread: threading.Thread, /) -> None:
        with self._awaiting_save(self._handed.pop(id(thread), ())):
            original(thread)

    def _hand_over(self, original: Function, owner: object, /, *args: Any, **kwargs: Any) -> Any:
        stack = self._remember([*args, *kwargs.values()]) if self._log.frames.by_user(sys._getframe()) else ()
        with self._awaiting_save(stack):
            return original(owner, *args, **kwargs)

    def _remember(self, arguments: list[object]) -> Stack:
        stack = self._log.frames.stack(sys._getframe())
        for each in _with_items(arguments):
            self._handed.pop(id(each), None)
            self._handed[id(each)] = stack
        for key in list(self._handed)[:-_REMEMBERED]:
            self._handed.pop(key, None)
        return stack

    @contextmanager
    def _awaiting_save(self, stack: Stack) -> Iterator[None]:
        """Make a held line wait, at the end of this block, until what it hands over has been written."""
        is_held = bool(stack) and line_of(stack) in self._held
        if is_held:
            self._has_saved.clear()
        yield
        if is_held and not self._has_saved.wait(LONGEST_SAVE_S):
            self._held.discard(line_of(stack))

    @contextmanager
    def saving(self, value: object, thread: ThreadState, frame: FrameType) -> Iterator[None]:
        """Surround a save, and delay it if a thread makes it. Each further run of a round adds a step's delay."""
        log = self._log
        is_tried = log.plan.is_script and log.plan.provoke and log.run.number > 0
        if is_tried and threading.current_thread() is not threading.main_thread():
            self._try(value, thread, frame)
        try:
            yield
        finally:
            self._has_saved.set()

    def _try(self, value: object, thread: ThreadState, frame: FrameType) -> None:
        """Delay one save, and note whether its tensors changed meanwhile."""
        log = self._log
        handed = (self._handed.get(id(each)) for each in _with_items([value]))
        stack = next(filter(None, handed), None) or log.frames.stack(frame)
        site = log.vary(log.site(Kind.RESULT, Role.SAVED, Phase.SETUP, thread, frame), stack=stack)
        delays = self._delays.get(site.place, 0)
        if delays >= DELAYS or site.place.line in self._held or not user_frame(stack):
            return
        self._delays[site.place] = delays + 1
        step = log.step
        with thread.pause():
            tensors = [tensor for _, tensor in contents(value, saved=True).tensors]
            before = list(map(self._fingerprint, tensors))
            if tensors:
                # One step is added, since the next may end before its update.
                self._wait_for_step(step + 1 + log.run.number)
            has_changed = before != list(map(self._fingerprint, tensors))
        if has_changed:
            log.note(Overtaken(site=site, step=step))

    def _wait_for_step(self, step: int) -> None:
        """Wait until the program reaches `step`, or until the main thread waits too, as it may for this save."""
        deadline = time.monotonic() + LONGEST_DELAY_S
        idle_polls = 0
        while self._log.step < step and idle_polls < _IDLE_POLLS and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            idle_polls = idle_polls + 1 if _main_thread_waits() else 0


def _main_thread_waits() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame is None or frame.f_code.co_filename == threading.__file__


def _with_items(values: list[object]) -> list[object]:
    """Return those of `values` that can hold tensors, and those of their first items that can."""
    found = list(values)
    for value in values:
        if type(value) is dict:
            found += itertools.islice(value.values(), _MOST_ITEMS)
        elif type(value) is list or type(value) is tuple:
            found += value[:_MOST_ITEMS]
    return [each for each in found if isinstance(each, dict | list | tuple | torch.Tensor | torch.nn.Module)]
