"""Records tensors that leave torch: read into Python, pickled, or handed to other code as memory."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.frames import true_caller
from detaudit.record.intervene.pins import Pins
from detaudit.record.intervene.unwritten import Unwritten
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.patching import wrap
from detaudit.record.values.fingerprints import Fingerprints
from detaudit.record.watch.attribution import Attribution
from detaudit.record.watch.races import Races
from detaudit.record.watch.results import Results
from detaudit.terms import Role
from detaudit.trace.events import plain_value, unread_value
from detaudit.trace.sites import Kind

MAX_WATCHED = 64
# Where ops are recorded, all of these show as one op, `_local_scalar_dense`.
_TO_NUMBER = ("item", "is_nonzero", "__bool__", "__int__", "__index__", "__float__", "__complex__")
# These methods copy a tensor's values into Python, and keep its memory inside torch.
_COPYING = ("tolist", "__repr__")
_TORCH = os.path.dirname(torch.__file__) + os.sep


class TensorReads:
    """Wraps the ways out of torch that no op shows, such as `tolist`, `numpy` and `data_ptr`."""

    def __init__(
        self,
        log: EventLog,
        fingerprints: Fingerprints,
        attribution: Attribution,
        pins: Pins,
        results: Results,
        races: Races,
    ) -> None:
        self._log = log
        self._fingerprints = fingerprints
        self._attribution = attribution
        self._pins = pins
        self._results = results
        self._races = races
        self.unwritten = Unwritten()

    def install(self, undo: ExitStack) -> None:
        plan = self._log.plan
        if not plan.follows_python:
            return
        for name in (*_COPYING, "numpy"):
            wrap(undo, torch.Tensor, name, partial(self._method, name))
        if plan.records_ops:
            for name in ("data_ptr", "__dlpack__"):
                wrap(undo, torch.Tensor, name, partial(self._method, name))
            for name in ("frombuffer", "from_dlpack"):
                wrap(undo, torch, name, partial(self._adopt, name))
        if plan.finds_models and not plan.is_all_ops:
            for name in _TO_NUMBER:
                wrap(undo, torch.Tensor, name, self._to_number)
        if plan.follows_io:
            wrap(undo, torch, "load", self._load)
        if plan.finds_models:
            wrap(undo, torch.Tensor, "__reduce_ex__", self._pickle)

    def read(self, tensor: torch.Tensor, how: str, thread: ThreadState, frame: FrameType | None) -> None:
        """Record a read, which is a result whoever makes it. The comparison sets aside a library's own."""
        if thread.depth.records_ops:
            self._emit(Kind.READ, how, tensor, thread, frame)
        if not self._log.plan.finds_models:
            return
        by_user = self._log.frames.by_user(frame)
        if by_user and thread.scope.parent is None:
            self._results.record(Role.READ, [("", tensor)], thread, frame)
        elif thread.optimizing and not by_user:
            # What an optimizer reads goes into the parameters, which are results.
            return
        elif how != "numpy" or not self.unwritten.has_fill(tensor, in_part=True):
            self._results.record(Role.READ, [("", tensor)], thread, frame, incidental=True)

    def _to_number(self, original: Callable[..., Any], tensor: torch.Tensor, /) -> Any:
        """Record a call such as `item()` in a step whose ops are not recorded."""
        number = original(tensor)
        thread = self._log.thread()
        if not (thread.depth.records_ops or thread.paused or internals.compiling()):
            thread.paused += 1
            try:
                self.read(tensor, "item", thread, sys._getframe(1))
            finally:
                thread.paused -= 1
        return number

    def _pickle(self, original: Callable[..., Any], tensor: torch.Tensor, protocol: int, /) -> Any:
        """Record a pickled tensor. Libraries pickle for their own ends, so theirs is only a read, not a save."""
        thread = self._log.thread()
        caller = true_caller(sys._getframe())
        if not (thread.paused or internals.compiling()):
            if self._log.frames.by_user(caller):
                self._results.record(Role.SAVED, [("", tensor)], thread, caller)
            else:
                self._results.record(Role.READ, [("", tensor)], thread, caller, incidental=True)
        return original(tensor, protocol)

    def _method(
        self, name: str, original: Callable[..., Any], tensor: torch.Tensor, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Record a call of the tensor's method `name`, which copies its values or hands its memory over, or both."""
        thread = self._log.thread()
        # Take the caller's frame. A local that held this function's own would be a cycle, and keep all callers' locals
        # alive.
        frame = sys._getframe(1)
        if thread.paused or internals.compiling():
            return original(tensor, *args, **kwargs)
        thread.paused += 1
        try:
            copies = name in _COPYING
            if not copies and thread.depth.records_ops:
                self._hand_over(tensor, name, thread, frame)
            if copies or (name == "numpy" and not self.unwritten.has_fill(tensor)):
                self.read(tensor, name, thread, frame)
            if name == "__repr__":
                self._races.printed(tensor)
            result = original(tensor, *args, **kwargs)
            if name == "numpy":
                self._races.viewed(tensor, result)
            return result
        finally:
            thread.paused -= 1

    def _hand_over(self, tensor: torch.Tensor, how: str, thread: ThreadState, frame: FrameType) -> None:
        caller = true_caller(frame)
        if caller is None or caller.f_code.co_filename.startswith(_TORCH):
            return
        self._emit(Kind.HANDOVER, how, tensor, thread, frame)
        self.watch(thread, tensor)

    @staticmethod
    def watch(thread: ThreadState, *tensors: object) -> None:
        """Have these tensors hashed again when the enclosing boundary ends, since they may be written unseen."""
        watched = thread.scope.watched
        if watched is not None and len(watched) < MAX_WATCHED:
            watched += [tensor for tensor in tensors if isinstance(tensor, torch.Tensor)]

    def _emit(self, kind: Kind, how: str, tensor: torch.Tensor, thread: ThreadState, frame: FrameType | None) -> None:
        site = self._attribution.op(kind, how, thread, frame)
        if kind is Kind.READ:
            self._races.read(site, [tensor], at_once=how != "numpy")
        else:
            self._races.hand_over(site, tensor)
        self._pins.in_place(site, thread.scope, [tensor])
        self._log.emit(site, 0, [self._fingerprints.of(tensor)], [])

    def _adopt(self, name: str, original: Callable[..., torch.Tensor], /, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Record that a tensor is laid over memory from outside torch."""
        tensor = original(*args, **kwargs)
        thread = self._log.thread()
        if thread.depth.records_ops and not thread.paused:
            site = self._log.site(Kind.ADOPT, name, thread.phase, thread, sys._getframe())
            self._log.emit(site, 0, [], [unread_value(internals.storage_id(tensor))])
        return tensor

    def _load(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Record whether the file exists, since trying to load a checkpoint is one way of testing that."""
        thread = self._log.thread()
        if args and isinstance(args[0], str | os.PathLike) and not thread.paused:
            site = self._log.site(Kind.FILE, "torch.load", thread.phase, thread, sys._getframe())
            exists = os.access(args[0], os.F_OK)
            self._log.emit(site, 0, [plain_value(int(exists))], [])
        return original(*args, **kwargs)
