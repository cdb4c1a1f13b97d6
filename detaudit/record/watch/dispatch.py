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
from detaudit.record.watch.known_ops import Args, Kwargs
from detaudit.record.watch.ops import Ops

# The key is the id of the op.
_SIGNATURES: dict[int, Signature] = {}
# Looking up an enum's member for each op would be slow.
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
        self._ops = ops
        self._thread = thread
        self._ident = get_ident()
        self._view = ops.attribution.view
        self._streams = ops.streams
        # This has what `noting_wait` has returned, by the id of its op and by whether the recorder makes the call.
        self._noting_waits: dict[tuple[int, bool], Signature] = {}
        # Otherwise, ops are only provoked.
        self._recording = thread.depth.records_ops

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None, skip: int = 0
    ) -> Any:
        """Run an op, and record or provoke it if need be.

        `types` has the tensor subclasses among the arguments. `skip` counts the recorder's frames between this one and
        the program's.
        """
        try:
            op = _SIGNATURES.get(id(func))
            if op is None:
                op = _SIGNATURES.setdefault(id(func), signature(func))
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
            may_wait_for_device = op.may_wait and self._streams.backend and self._recording
            if may_wait_for_device and not types and not compiling():
                by_recorder = bool(thread.paused) and is_own_call(sys._getframe(skip).f_back)
                key = id(op), by_recorder
                if key not in self._noting_waits:
                    self._noting_waits[key] = noting_wait(op, self._streams, by_recorder)
                op = self._noting_waits[key]
            if op.ignored or thread.paused or compiling():
                return pass_on(op.call, args, kwargs)
            if not self._recording:
                needs_a_look = not op.simple or op.watched or op.copies
                if not needs_a_look:
                    return pass_on(op.call, args, kwargs)

            frame = sys._getframe(skip).f_back
            # The two most common kinds of op take a shortcut past `Ops.record`.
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
            if self._recording:
                return self._ops.record(op, thread, frame, args, kwargs)
            return self._ops.only_provoke(op, thread, frame, args, kwargs)
        except Exception as error:
            if mended_args := with_tensors_for_numbers(func, args, error):
                return OpMode.__torch_dispatch__(self, func, types, mended_args, kwargs, skip + 1)
            leaving(error)
            raise

    def dispatch_from(self, frames: int, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """Take an op that comes by the detour of `PlainPaths`, which has added `frames` frames to the stack."""
        return self.__torch_dispatch__(func, (), args, kwargs, self._OWN_FRAMES + frames)


class MarkingMode(OpMode):
    """The mode of a thread that the program started, which also marks the autograd nodes made there."""

    _OWN_FRAMES = 2

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None, skip: int = 1
    ) -> Any:
        marks = self._thread.marks
        makes_no_marks = self._thread.paused or get_ident() != self._ident or compiling()
        if marks is None or makes_no_marks:
            return super().__torch_dispatch__(func, types, args, kwargs, skip)
        try:
            marks.settle()
            result = super().__torch_dispatch__(func, types, args, kwargs, skip)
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
    innermost = looking_up[-1]
    if innermost is stack[-1]:
        return innermost
    has_arrived = any(frame.f_code is OpMode.__torch_dispatch__.__code__ for frame in stack)
    if is_inside_op() and not has_arrived:
        return innermost
    return None
