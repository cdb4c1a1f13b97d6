"""Compares the ops of a module's own code, to find the line at which its values start to differ.

For the calls that the task names, the first side saves the output of every op. The second side looks for each of its
own outputs among those, and remembers which op made which tensor. From a tensor that differs, it follows the inputs
back to the earliest op whose output the first side does not have.
"""

import sys
import traceback
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detaudit.record import applying, autograd_engine, internals
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import pass_on
from detaudit.record.sides import values
from detaudit.record.sides.calls import ModuleCall, ModuleCalls
from detaudit.record.sides.comparer import Comparer, PointContext
from detaudit.record.sides.matching import Match
from detaudit.record.values.host import dense
from detaudit.record.values.stored import StoredTensor
from detaudit.tensors import contents
from detaudit.terms import Frame
from detaudit.trace.sides import Culprit, Point, PointKind
from detaudit.trace.sites import user_frame

# At most this many outputs are compared in one module call.
MAX_OPS = 2000
_AUTOGRAD_FUNCTION_FILE = torch.autograd.function.__file__


class _Status(Enum):
    """How an op's output compares with the first side's values."""

    # It equals one of them, up to rounding.
    EQUAL = auto()
    # It differs from that of the same op on the same line.
    DIFFERS = auto()
    # The same op gave a shape that cannot be matched.
    UNMATCHED = auto()
    # The first side has no such op.
    NEW = auto()


class _OpPlace(NamedTuple):
    """The module call and the line that an op belongs to."""

    context: PointContext
    stack: tuple[Frame, ...]


@dataclass(eq=False)
class _OpOutput:
    number: int
    op: str
    stack: tuple[Frame, ...]
    status: _Status
    inputs: list["_OpOutput"]
    # The tensor is kept alive, so that its memory is not used again.
    tensor: Tensor


@dataclass
class _OpGraph:
    """The ops of one module call, in one direction, by the tensors that they made."""

    counts: Counter[str] = field(default_factory=Counter)
    by_view: dict[tuple[object, ...], _OpOutput] = field(default_factory=dict)
    # This is the latest op that changed each storage in place.
    writers: dict[int, _OpOutput] = field(default_factory=dict)
    # These are the calls of `detach` that the first side does not make.
    detaches: list[_OpOutput] = field(default_factory=list)

    def origins(self, tensors: list[Tensor]) -> list[_OpOutput]:
        """Return, for each of the tensors that is known here, the latest op that made or changed it."""
        found = []
        for tensor in tensors:
            candidates = [self.by_view.get(_view(tensor)), self.writers.get(internals.storage_id(tensor))]
            if known := list(filter(None, candidates)):
                found.append(max(known, key=lambda output: output.number))
        return found

    def suspects(self, tensor: Tensor) -> list[_OpOutput]:
        """Return, earliest first, the ops behind a tensor whose outputs the first side does not have."""
        reached = self.origins([tensor])
        # The list grows during the loop.
        for output in reached:
            if output.status is not _Status.EQUAL:
                reached += [each for each in dict.fromkeys(output.inputs) if each not in reached]
        suspects = [output for output in reached if output.status in (_Status.DIFFERS, _Status.NEW)]
        return sorted(suspects, key=lambda output: output.number)


class OwnOps(internals.Mode):
    """A dispatch mode that sees the ops of the wanted calls, forward and backward.

    A side's run has no `OpMode`, which records or provokes ops, and hides some that this mode must see.
    """

    def __init__(self, log: EventLog, comparer: Comparer, calls: ModuleCalls) -> None:
        super().__init__()
        self._log = log
        self._comparer = comparer
        self._calls = calls
        self._task = comparer.task
        self._wanted = {self._call_key(*call) for call in self._task.ops_in}
        self._graphs: dict[tuple[object, ...], _OpGraph] = {}
        # For each autograd node, by its number, this is the place of the forward op that made it.
        self._nodes: dict[int, _OpPlace | None] = {}

    def install(self, undo: ExitStack) -> None:
        internals.add_mode(self)
        undo.callback(internals.remove_mode, self)
        self._comparer.find_culprit = self._find_culprit

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The op has passed the float64 mode already, or is autograd's own.
        with internals.no_overrides():
            result = pass_on(func, args, kwargs or {})
        is_paused = self._log.thread().paused
        call = self._calls.innermost
        node = internals.current_node()
        place = None
        if node is None or call:
            place = self._forward_place(None if is_paused else call)
        elif not is_paused:
            place = self._backward_place(node)
        if place:
            with self._comparer.own_work():
                self._add(place, str(func.overloadpacket), (args, kwargs), result)
        elif node is not None and not is_paused and _is_usual_tensor(result):
            self._pass_through(args, result)
        return result

    def _forward_place(self, call: ModuleCall | None) -> _OpPlace | None:
        """Return the place of a forward op if its call is wanted, and note that for the op's autograd node."""
        node_number = internals.sequence_number() - 1
        if call is None or not self._is_wanted(call.context, call.owner_call):
            self._nodes.setdefault(node_number, None)
            return None
        frame = sys._getframe()
        context = replace(call.context, point=Point(call.context.point.step, PointKind.OP, call.owner_call))
        self._nodes.setdefault(node_number, _OpPlace(context, self._log.frames.stack(_outside_function(frame))))
        return _OpPlace(context, self._log.frames.stack(frame))

    def _backward_place(self, node: Any) -> _OpPlace | None:
        """Return the place of a backward op, which is that of the forward op that made its node."""
        forward = self._nodes.get(autograd_engine.node_number(node))
        if forward is None:
            return None
        point = forward.context.point._replace(backward=1)
        return _OpPlace(replace(forward.context, point=point, recomputed=False), forward.stack)

    def _pass_through(self, args: Any, result: Tensor) -> None:
        """Let the result of a backward op outside the wanted calls keep the origin of its inputs.

        Autograd adds up gradients at whichever node comes last, which need not be the module's.
        """
        tensors = list(filter(_is_usual_tensor, args))
        for graph in self._graphs.values():
            if origins := graph.origins(tensors):
                graph.by_view[_view(result)] = replace(origins[0], tensor=result)

    def _call_key(self, step: int, call: str, piece: int) -> tuple[int, str, int]:
        # The first side makes one call for all the pieces.
        return step, call, piece if self._task.second else 0

    def _is_wanted(self, context: PointContext, call: str) -> bool:
        return self._call_key(context.point.step, call, context.piece) in self._wanted

    def _graph(self, context: PointContext, call: str, *, backward: bool) -> _OpGraph:
        key = context.point.step, call, context.piece, context.recomputed, backward
        return self._graphs.setdefault(key, _OpGraph())

    def _add(self, place: _OpPlace, op: str, arguments: object, result: object) -> None:
        """Save or match the outputs of one op. Each is named by the op, the text of its line, and a count."""
        context, stack = place
        graph = self._graph(context, context.point.call, backward=bool(context.point.backward))
        line = _text_of_line(stack)
        op_on_line = f"{op}|{line}"
        inputs = [tensor for _, tensor in contents(arguments).tensors if values.is_usual(tensor)]
        origins = graph.origins(inputs)
        for _, tensor in contents(result).tensors:
            if not values.is_usual(tensor) or graph.counts.total() >= MAX_OPS:
                continue
            graph.counts[op_on_line] += 1
            name = f"{op_on_line}|{graph.counts[op_on_line]}"
            if not self._task.second:
                self._comparer.save_or_compare(context, [(name, tensor)])
                continue
            output = _OpOutput(graph.counts.total(), op, stack, self._status(context, name, tensor), origins, tensor)
            graph.by_view[_view(tensor)] = output
            # Autograd detaches too, on the line of whatever it saves. So the line itself must say `detach`.
            is_written_detach = op == "aten.detach" and "detach" in line
            if is_written_detach and name not in self._comparer.refs(context.point):
                graph.detaches.append(output)
            if any(tensor is each for each in inputs):
                graph.writers[internals.storage_id(tensor)] = output

    def _status(self, context: PointContext, name: str, tensor: Tensor) -> _Status:
        if name.startswith(("aten.empty", "aten.new_empty")):
            return _Status.EQUAL
        refs = self._comparer.refs(context.point, context.recomputed)
        value = dense(tensor)
        candidates = list(refs.values())
        if name in refs:
            match = self._match(refs[name], value, context)
            if match is None:
                return _Status.UNMATCHED
            if match.is_near:
                return _Status.EQUAL
            # The same op may have another count on its line.
            op_on_line = name.rpartition("|")[0]
            candidates = [ref for other, ref in refs.items() if other.startswith(op_on_line)]
        for ref in candidates:
            match = self._match(ref, value, context)
            if match and match.is_near:
                return _Status.EQUAL
        return _Status.DIFFERS if name in refs else _Status.NEW

    def _match(self, ref: StoredTensor, value: Tensor, context: PointContext) -> Match | None:
        if torch.Size(ref.shape).numel() == value.numel():
            value = value.view(ref.shape)
        return self._comparer.matching.closest(ref, value, context.part)

    def _find_culprit(self, context: PointContext, tensor: Tensor) -> Culprit | None:
        """Return the first op that a difference leads back to, through values that the first side does not have."""
        if not self._is_wanted(context, context.call) or not values.is_usual(tensor):
            return None
        is_gradient = bool(context.point.backward)
        suspects = self._graph(context, context.call, backward=is_gradient).suspects(tensor)
        # What is missing from a gradient leaves no op in the backward pass, so a forward `detach` is suspected.
        if is_gradient and not suspects:
            suspects = self._graph(context, context.call, backward=False).detaches
        if not suspects:
            return None
        first = suspects[0]
        if first.status is _Status.DIFFERS:
            return Culprit(op=first.op, stack=first.stack, sure=True)
        new_lines = dict.fromkeys(user_frame(output.stack) for output in suspects if output.status is _Status.NEW)
        others = tuple(line for line in new_lines if line and line != user_frame(first.stack))
        return Culprit(op=first.op, stack=first.stack, sure=False, others=others)


def _is_usual_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and values.is_usual(value)


def _view(tensor: Tensor) -> tuple[object, ...]:
    return internals.storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def _text_of_line(stack: tuple[Frame, ...]) -> str:
    """Return the source of the line that calls an op, or its number if there is no source."""
    frame = user_frame(stack)
    if stack and not stack[-1].user:
        frame = stack[-1]
    if frame is None:
        return ""
    return frame.source.strip() or str(frame.line)


def _outside_function(frame: FrameType) -> FrameType | None:
    """Return the frame that applies the outermost `autograd.Function`, or `frame` if there is none.

    The backward ops of a Function get that line, since they have nothing to do with the ops of its forward.
    """
    outside: FrameType | None = frame
    for each, _ in traceback.walk_stack(frame):
        if each.f_code is applying.apply.__code__ or each.f_code.co_filename == _AUTOGRAD_FUNCTION_FILE:
            outside = each.f_back
    return outside
