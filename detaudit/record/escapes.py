"""Records tensors that leave torch: read into Python, saved, or handed to other code as memory."""

import os
import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.attribution import Attribution
from detaudit.record.fingerprints import Fingerprints
from detaudit.record.journal import Journal, Lane
from detaudit.record.patching import when_imported, wrap
from detaudit.record.pins import Pins
from detaudit.record.plan import Depth
from detaudit.record.results import Results
from detaudit.trace.events import Kind

MAX_WATCHED = 64
_TORCH = os.path.dirname(torch.__file__) + os.sep
# Code that reads a tensor on behalf of its caller.
_GO_BETWEENS = (os.path.join(_TORCH, "_tensor.py"), f"{os.sep}numpy{os.sep}", f"{os.sep}detaudit{os.sep}record{os.sep}")


class Escapes:
    def __init__(
        self, journal: Journal, fingerprints: Fingerprints, attribution: Attribution, pins: Pins, results: Results
    ) -> None:
        self._attribution = attribution
        self._journal, self._fingerprints, self._pins, self._results = journal, fingerprints, pins, results
        self.unwritten: dict[int, float] = {}  # storages that were filled at allocation, with the value

    def install(self, undo: ExitStack) -> None:
        if self._journal.plan.depth is not Depth.OPS:
            return
        for name in ("tolist", "__repr__", "numpy", "data_ptr", "__dlpack__"):
            wrap(undo, torch.Tensor, name, partial(self._method, name))
        for name in ("frombuffer", "from_dlpack"):
            wrap(undo, torch, name, partial(self._adopt, name))
        if self._journal.plan.script:
            wrap(undo, torch, "load", self._load)
        if self._journal.plan.find_models:
            wrap(undo, torch, "save", self._save)
            wrap(undo, pickle, "dump", self._dump)
            when_imported(undo, "safetensors.torch", lambda module: wrap(undo, module, "save_file", self._save))

    def read(self, tensor: torch.Tensor, how: str, lane: Lane, frame: FrameType | None) -> None:
        """What the user's own code reads is a result; what a library reads for itself is not."""
        self._emit(Kind.READ, how, tensor, lane, frame)
        caller = _caller(frame)
        users = caller is not None and self._journal.frames.is_user(caller.f_code.co_filename)
        if users and self._journal.plan.find_models and lane.scope.parent is None:
            self._results.record("read", [("", tensor)], lane, frame)

    def _method(
        self, name: str, original: Callable[..., Any], tensor: torch.Tensor, /, *args: Any, **kwargs: Any
    ) -> Any:
        lane = self._journal.lane()
        # Never this function's own frame: a local that holds it is a cycle, which keeps all callers' locals alive.
        frame = sys._getframe(1)
        if lane.quiet or internals.compiling():
            return original(tensor, *args, **kwargs)
        lane.quiet += 1
        try:
            if name not in ("tolist", "__repr__"):
                self._hand_over(tensor, name, lane, frame)
            if name in ("tolist", "__repr__") or (name == "numpy" and not self.is_unwritten(tensor)):
                self.read(tensor, name, lane, frame)
            return original(tensor, *args, **kwargs)
        finally:
            lane.quiet -= 1

    def _hand_over(self, tensor: torch.Tensor, how: str, lane: Lane, frame: FrameType) -> None:
        caller = _caller(frame)
        if caller is None or caller.f_code.co_filename.startswith(_TORCH):
            return
        self._emit(Kind.HANDOVER, how, tensor, lane, frame)
        self.watch(lane, tensor)

    @staticmethod
    def watch(lane: Lane, *tensors: object) -> None:
        """Have these tensors looked at again when the boundary ends, since they may be written unseen."""
        watched = lane.scope.watched
        if watched is not None and len(watched) < MAX_WATCHED:
            watched += [tensor for tensor in tensors if isinstance(tensor, torch.Tensor)]

    def _emit(self, kind: Kind, how: str, tensor: torch.Tensor, lane: Lane, frame: FrameType | None) -> None:
        mark = self._attribution.op(kind, how, lane, frame)
        self._pins.in_place(mark, lane.scope, [tensor])
        self._journal.emit(mark, 0, [self._fingerprints.of(tensor)], [])

    def is_unwritten(self, tensor: torch.Tensor) -> bool:
        """`torch.empty(n).numpy()` asks for a buffer, not for its contents."""
        if tensor.layout is not torch.strided or not tensor.is_cpu:
            return False
        filler = self.unwritten.get(internals.storage_id(tensor))
        return filler is not None and bool((tensor.detach() == filler).all())

    def _adopt(self, name: str, original: Callable[..., torch.Tensor], /, *args: Any, **kwargs: Any) -> torch.Tensor:
        tensor, lane = original(*args, **kwargs), self._journal.lane()
        if not lane.quiet:
            mark = self._journal.mark(Kind.ADOPT, name, lane.phase, lane, sys._getframe())
            self._journal.emit(mark, 0, [], [(0, internals.storage_id(tensor), 0, 0)])
        return tensor

    def _load(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Trying to load a checkpoint is also a way of testing whether it exists."""
        lane = self._journal.lane()
        if args and isinstance(args[0], str | os.PathLike) and not lane.quiet:
            mark = self._journal.mark(Kind.FILE, "torch.load", lane.phase, lane, sys._getframe())
            self._journal.emit(mark, 0, [(int(os.access(args[0], os.F_OK)), 0, 0, 0)], [])
        return original(*args, **kwargs)

    def _dump(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Libraries pickle for their own ends."""
        caller = _caller(sys._getframe())
        if caller is not None and self._journal.frames.is_user(caller.f_code.co_filename):
            return self._save(original, *args, **kwargs)
        return original(*args, **kwargs)

    def _save(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        lane = self._journal.lane()
        if not lane.quiet:
            saved = args[0] if args else kwargs.get("obj", kwargs.get("tensors"))
            saved = saved.state_dict() if isinstance(saved, torch.nn.Module) else saved
            self._results.of_value("saved", saved, lane, sys._getframe())
        lane.quiet += 1
        try:
            return original(*args, **kwargs)
        finally:
            lane.quiet -= 1


def _caller(frame: FrameType | None) -> FrameType | None:
    while frame is not None and any(part in frame.f_code.co_filename for part in _GO_BETWEENS):
        frame = frame.f_back
    return frame
