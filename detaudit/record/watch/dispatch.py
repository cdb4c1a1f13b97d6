"""The dispatch mode: takes each op from torch's dispatcher, and sends it the shortest way through the recorder."""

import sys
from threading import get_ident
from types import FrameType
from typing import Any

from detaudit.record import internals
from detaudit.record.implied_waits import noting_wait
from detaudit.record.internals import compiling
from detaudit.record.keys import heed_lazy_bits, is_inside_op
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.patching import is_own_call, leaving, pass_on
from detaudit.record.plain_paths import PlainPaths
from detaudit.record.signatures import Category, Signature, signature, tensors_in, with_tensors_for_numbers
from detaudit.record.watch.ops import Args, Kwargs, Ops
from detaudit.trace.plan import Depth

_SIGNATURES: dict[int, Signature] = {}
# Looking up an enum's member takes longer than much of the rest.
_VIEW = Category.VIEW
_NO_KWARGS: dict[str, Any] = {}
# Torch runs Python code in these files before it calls the mode, and autograd is already off by then.
_LOOKING_UP = ("/torch/_ops.py", "/torch/_library/simple_registry.py")


class OpMode(internals.Mode):
    """The dispatch mode of one thread of the program. Autograd carries it over to its device threads."""

    # After a detour (see `plain_paths.py`), this class has so many frames above the one that takes the op.
    _OWN_FRAMES = 1

    def __init__(self, ops: Ops, thread: ThreadState, paths: PlainPaths) -> None:
        super().__init__()
        self.paths = paths
        self._ops, self._thread, self._ident = ops, thread, get_ident()
        self._view = ops.attribution.view
        self._streams = ops.streams
        self._recording = thread.depth is Depth.OPS

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None, up: int = 0
    ) -> Any:
        """Run an op, and record or provoke it if need be. `up` counts the frames to skip to reach the program's."""
        try:
            op = _SIGNATURES.get(id(func)) or _SIGNATURES.setdefault(id(func), signature(func))
            kwargs = kwargs or _NO_KWARGS
            # Half of all calls end here.
            if op.ignored and not types:
                return pass_on(op.call, args, kwargs)
            heed_lazy_bits()
            thread = self._thread
            if thread.team and get_ident() != self._ident:
                thread = thread.of_this_thread()
            if types and internals.is_distributed(types):
                # The subclass then handles the op, and its local ops and collectives come here one by one.
                return NotImplemented
            if op.may_wait and self._streams.backend and self._recording and not (types or compiling()):
                own = bool(thread.paused) and is_own_call(sys._getframe(up).f_back)
                op = noting_wait(op, self._streams, own)
            if op.ignored or thread.paused or compiling():
                return pass_on(op.call, args, kwargs)
            if not self._recording and op.simple and not (op.watched or op.copies):
                return pass_on(op.call, args, kwargs)
            frame = sys._getframe(up).f_back
            if not types and self._recording:
                if op.simple:
                    return self._ops.compute(op, thread, frame, args, kwargs)
                if op.category is _VIEW and not op.split:
                    self._view(op.name, thread, frame)
                    return pass_on(op.call, args, kwargs)
            if internals.faking():
                return pass_on(op.call, args, kwargs)
            if op.split and not types and not any(tensor.is_nested for tensor in tensors_in(args)):
                return self.paths.run(self, op.split, args, kwargs)
            return (self._ops.record if self._recording else self._ops.only_provoke)(op, thread, frame, args, kwargs)
        except Exception as error:
            if mended := with_tensors_for_numbers(func, args, error):
                return OpMode.__torch_dispatch__(self, func, types, mended, kwargs, up + 1)
            leaving(error)
            raise

    def dispatch_from(self, frames: int, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """Take an op that comes by the detour of `PlainPaths`, which has added `frames` frames to the stack."""
        return self.__torch_dispatch__(func, (), args, kwargs, self._OWN_FRAMES + frames)


class MarkingMode(OpMode):
    """The mode of a thread that the program started, which also marks the autograd nodes made there."""

    _OWN_FRAMES = 2

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None, up: int = 1
    ) -> Any:
        marks = self._thread.marks
        if marks is None or self._thread.paused or get_ident() != self._ident or compiling():
            return super().__torch_dispatch__(func, types, args, kwargs, up)
        try:
            marks.settle()
            result = super().__torch_dispatch__(func, types, args, kwargs, up)
            marks.expect(result, internals.sequence_number())
        except Exception as error:
            leaving(error)
            raise
        return result


def approaching_frame(stack: list[FrameType]) -> FrameType | None:
    """Return the frame in which torch is about to hand a mode an op, if any. `stack` has the outermost frame first."""
    looking_up = [frame for frame in stack if frame.f_code.co_filename.endswith(_LOOKING_UP)]
    if not looking_up:
        return None
    has_arrived = any(frame.f_code is OpMode.__torch_dispatch__.__code__ for frame in stack)
    is_on_the_way = looking_up[-1] is stack[-1] or (is_inside_op() and not has_arrived)
    return looking_up[-1] if is_on_the_way else None
