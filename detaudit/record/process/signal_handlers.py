"""Keeps the program's signal handlers from running in the middle of an event.

Python runs a handler between any two bytecodes. Without the recorder there are none inside an op, where autograd is off
and a random generator may be between two states. So a signal waits for the recorder, as it otherwise waits for the op.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from types import FrameType
from typing import Any

from detaudit.record.patching import pass_on, stand_in, transparent, unfinished_frame


class _Patient:
    """Stands in for a signal handler, and puts the call off while the recorder is at work."""

    def __init__(self, handler: Callable[..., object], handlers: "SignalHandlers") -> None:
        self.handler, self._handlers = handler, handlers

    @transparent
    def __call__(self, number: int, frame: FrameType | None) -> None:
        stack = _stack_of(frame)
        if unfinished := unfinished_frame(stack) or self._handlers.approaching_frame(stack):
            _raise_again_after(unfinished, number)
        else:
            pass_on(self.handler, (number, frame), {})


def _stack_of(frame: FrameType | None) -> list[FrameType]:
    """Return `frame` and its callers, outermost first."""
    stack = []
    while frame is not None:
        stack.append(frame)
        frame = frame.f_back
    return stack[::-1]


def _raise_again_after(frame: FrameType, number: int) -> None:
    """Have the signal raised again when `frame` returns, by leaving a reminder among its locals."""
    name = f"<signal {number}>"
    # A second reminder would free the first, which would raise the signal at once, and so on for ever.
    if name not in frame.f_locals:
        frame.f_locals[name] = _reminder(number)()


@cache
def _reminder(number: Any) -> type:
    """Return a class whose objects raise the signal again when freed, as a frame's locals are when it returns.

    Freeing one runs no Python code, so the handler is called only after the frame has gone. Events pay nothing for
    this.
    """
    return type("Reminder", (), {"__del__": staticmethod(partial(_thread.interrupt_main, number))})


class SignalHandlers:
    def __init__(self) -> None:
        self._get, self._set = _signal.getsignal, _signal.signal
        self._active = False
        # This finds the frame in which torch is about to hand the recorder an op. It is set once torch is loaded.
        self.approaching_frame: Callable[[list[FrameType]], FrameType | None] = lambda stack: None

    def install(self, undo: ExitStack) -> None:
        if threading.current_thread() is not threading.main_thread():
            # Only the main thread runs handlers, or may set them.
            return
        self._active = True
        undo.callback(self._uninstall)
        for number in _signal.valid_signals():
            if _is_worth_delaying(handler := self._get(number)):
                self._set(number, _Patient(handler, self))
        stand_in(undo, _signal, "signal", self._setting)
        stand_in(undo, _signal, "getsignal", self._getting)

    def _uninstall(self) -> None:
        self._active = False
        for number in _signal.valid_signals():
            if isinstance(handler := self._get(number), _Patient):
                self._set(number, handler.handler)

    def _setting(self, original: Callable[..., Any], number: int, handler: Any, /) -> Any:
        delays = self._active and _is_worth_delaying(handler)
        return _as_given(original(number, _Patient(handler, self) if delays else handler))

    def _getting(self, original: Callable[..., Any], number: int, /) -> Any:
        return _as_given(original(number))


def _is_worth_delaying(handler: object) -> bool:
    """Return whether to wrap a handler. An event loop's does nothing: the loop reads a pipe, and would hear twice."""
    module = getattr(handler, "__module__", None) or ""
    return callable(handler) and not module.startswith(("asyncio.unix_events", "uvloop"))


def _as_given(handler: object) -> object:
    return handler.handler if isinstance(handler, _Patient) else handler
