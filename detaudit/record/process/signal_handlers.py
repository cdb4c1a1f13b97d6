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


class _DelayingHandler:
    """Stands in for a signal handler, and puts the call off while the recorder is at work."""

    def __init__(self, handler: Callable[..., object], handlers: "SignalHandlers") -> None:
        self.handler = handler
        self._handlers = handlers

    @transparent
    def __call__(self, number: int, frame: FrameType | None) -> None:
        stack = _stack_of(frame)
        unfinished = unfinished_frame(stack) or self._handlers.approaching_frame(stack)
        if unfinished:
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
        reminder_class = _reminder_class(number)
        frame.f_locals[name] = reminder_class()


@cache
def _reminder_class(number: Any) -> type:
    """Return a class whose objects raise the signal again when freed, as a frame's locals are when it returns.

    Freeing one runs no Python code, so the handler is called only after the frame has gone. Events pay nothing for
    this.
    """
    raise_signal = partial(_thread.interrupt_main, number)
    return type("Reminder", (), {"__del__": staticmethod(raise_signal)})


class SignalHandlers:
    def __init__(self) -> None:
        # These are the functions as they were before `install`.
        self._get_handler = _signal.getsignal
        self._set_handler = _signal.signal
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
            handler = self._get_handler(number)
            if _is_worth_delaying(handler):
                self._set_handler(number, _DelayingHandler(handler, self))
        stand_in(undo, _signal, "signal", self._on_set)
        stand_in(undo, _signal, "getsignal", self._on_get)

    def _uninstall(self) -> None:
        self._active = False
        for number in _signal.valid_signals():
            handler = self._get_handler(number)
            if isinstance(handler, _DelayingHandler):
                self._set_handler(number, handler.handler)

    def _on_set(self, original: Callable[..., Any], number: int, handler: Any, /) -> Any:
        if self._active and _is_worth_delaying(handler):
            handler = _DelayingHandler(handler, self)
        previous_handler = original(number, handler)
        return _unwrapped(previous_handler)

    def _on_get(self, original: Callable[..., Any], number: int, /) -> Any:
        return _unwrapped(original(number))


def _is_worth_delaying(handler: object) -> bool:
    """Return whether to wrap a handler.

    An event loop's handler does nothing. The loop learns of signals from a pipe, and would get a delayed one twice.
    """
    module = getattr(handler, "__module__", None) or ""
    return callable(handler) and not module.startswith(("asyncio.unix_events", "uvloop"))


def _unwrapped(handler: object) -> object:
    """Return a handler as the program gave it."""
    if isinstance(handler, _DelayingHandler):
        return handler.handler
    return handler
