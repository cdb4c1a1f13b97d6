"""Compares the ops of a module's own code, to find the line at which its values start to differ.

For the calls that the task names, the first side keeps the output of every op. The second side looks for each of its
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
from typing import Any

import torch
from torch import Tensor

from detaudit.record import applying, autograd_engine, internals
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import pass_on
from detaudit.record.sides import values
from detaudit.record.sides.calls import Visits
from detaudit.record.sides.meeting import Meeting, Spot
from detaudit.record.values.host import dense
from detaudit.record.values.stored import StoredTensor
from detaudit.tensors import contents
from detaudit.terms import Frame
from detaudit.trace.sides import Culprit, Point, PointKind
from detaudit.trace.sites import user_frame

# At most this many outputs are compared in one module call.
MAX_OPS = 2000
_FUNCTION = torch.autograd.function.__file__


class Match(Enum):
    """How an op's output compares with the first side's values."""

    # It equals one of them, up to rounding.
    EQUAL = auto()
    # It differs from that of the same op on the same line.
    DIFFERS = auto()
    # The same op gave a shape that cannot be matched.
    UNMATCHED = auto()
    # The first side has no such op.
    NEW = auto()


@dataclass(eq=False)
class Made:
    """One output of an op."""

    number: int
    op: str
    stack: tuple[Frame, ...]
    match: Match
    inputs: list["Made"]
    # The tensor is kept alive, so that its memory is not used again.
    tensor: Tensor


@dataclass
class _OwnValues:
    """The ops of one module call, in one direction, by the tensors that they made."""

    counts: Counter[str] = field(default_factory=Counter)
    by_view: dict[tuple[object, ...], Made] = field(default_factory=dict)
    # This is the latest op that changed each storage in place.
    writers: dict[int, Made] = field(default_factory=dict)
    # These are the calls of `detach` that the first side does not make.
    detaches: list[Made] = field(default_factory=list)

    def maker(self, tensor: Tensor) -> Made | None:
        found = self.by_view.get(_view(tensor)), self.writers.get(internals.storage_id(tensor))
        return max(filter(None, found), key=lambda made: made.number, default=None)


class OwnOps(internals.Mode):
    """A dispatch mode that sees the ops of the wanted calls, forward and backward."""

    def __init__(self, log: EventLog, meeting: Meeting, visits: Visits) -> None:
        super().__init__()
        self._log, self._meeting, self._visits, self._task = log, meeting, visits, meeting.task
        self._wanted = {key if self._task.second else key[:2] for key in self._task.ops_in}
        self._listings: dict[tuple[object, ...], _OwnValues] = {}
        # For each autograd node, by its number, this is the spot and the stack of its forward op.
        self._nodes: dict[int, tuple[Spot, tuple[Frame, ...]] | None] = {}

    def install(self, undo: ExitStack) -> None:
        internals.add_mode(self)
        undo.callback(internals.remove_mode, self)
        self._meeting.culprit = self._culprit

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The op has passed the float64 mode already, or is autograd's own.
        with internals.no_overrides():
            result, paused = pass_on(func, args, kwargs or {}), self._log.thread().paused
        visit, node = self._visits.stack[-1] if self._visits.stack else None, internals.current_node()
        where = None
        # A backward op belongs to the call, and the line, of the forward op that made its node.
        if node is not None and visit is None:
            where = None if paused else self._nodes.get(autograd_engine.node_number(node))
            where = where and (replace(where[0], point=where[0].point._replace(backward=1), again=False), where[1])
        else:
            if visit and not paused and self._is_wanted(visit.spot, call := visit.blame["call"]):
                spot = replace(visit.spot, point=Point(visit.spot.point.step, PointKind.OP, call))
                where = spot, self._log.frames.stack(sys._getframe())
            outside = where and (where[0], self._log.frames.stack(_outside_function(sys._getframe())))
            self._nodes.setdefault(internals.sequence_number() - 1, outside)
        if where:
            with self._meeting.aside():
                self._add(*where, str(func.overloadpacket), (args, kwargs), result)
        elif node is not None and not paused and isinstance(result, Tensor) and values.is_usual(result):
            self._pass_through(args, result)
        return result

    def _pass_through(self, args: Any, result: Tensor) -> None:
        """Let the result of a backward op outside the wanted calls keep the maker of its inputs.

        Autograd adds up gradients at whichever node comes last, which need not be the module's.
        """
        for listing in self._listings.values():
            makers = (listing.maker(each) for each in args if isinstance(each, Tensor) and values.is_usual(each))
            if made := next(filter(None, makers), None):
                listing.by_view[_view(result)] = replace(made, tensor=result)

    def _is_wanted(self, spot: Spot, call: str) -> bool:
        return (spot.point.step, call, spot.piece)[: 3 if self._task.second else 2] in self._wanted

    def _listing(self, spot: Spot, call: str) -> _OwnValues:
        key = spot.point.step, call, spot.piece, spot.again, bool(spot.point.backward)
        return self._listings.setdefault(key, _OwnValues())

    def _add(self, spot: Spot, stack: tuple[Frame, ...], op: str, given: object, result: object) -> None:
        """Keep or match the outputs of one op. Each is named by the op, the text of its line, and a count."""
        listing = self._listing(spot, spot.point.call)
        frame = stack[-1] if stack and not stack[-1].user else user_frame(stack)
        site = f"{op}|{frame and (frame.source.strip() or frame.line)}"
        inputs = [tensor for _, tensor in contents(given).tensors if values.is_usual(tensor)]
        makers = list(filter(None, map(listing.maker, inputs)))
        for _, tensor in contents(result).tensors:
            if not values.is_usual(tensor) or listing.counts.total() >= MAX_OPS:
                continue
            listing.counts[site] += 1
            name = f"{site}|{listing.counts[site]}"
            if not self._task.second:
                self._meeting.meet(spot, [(name, tensor)])
                continue
            made = Made(listing.counts.total(), op, stack, self._match(spot, name, tensor), makers, tensor)
            listing.by_view[_view(tensor)] = made
            # Autograd detaches too, on the line of whatever it saves. So the line itself must say `detach`.
            if (
                op == "aten.detach"
                and "detach" in name[len(op) :]
                and name not in (self._meeting.refs(spot.point) or ())
            ):
                listing.detaches.append(made)
            if any(tensor is each for each in inputs):
                listing.writers[internals.storage_id(tensor)] = made

    def _match(self, spot: Spot, name: str, tensor: Tensor) -> Match:
        refs, value = self._meeting.refs(spot.point, spot.again) or {}, dense(tensor)
        if name.startswith(("aten.empty", "aten.new_empty")):
            return Match.EQUAL
        if name in refs:
            equal = self._is_equal(refs[name], value, spot)
            if equal is not False:
                return Match.EQUAL if equal else Match.UNMATCHED
        # The same op may have another count on its line.
        site = name.rpartition("|")[0]
        others = (ref for other, ref in refs.items() if name not in refs or other.startswith(site))
        if any(self._is_equal(ref, value, spot) for ref in others):
            return Match.EQUAL
        return Match.DIFFERS if name in refs else Match.NEW

    def _is_equal(self, ref: StoredTensor, value: Tensor, spot: Spot) -> bool | None:
        """Return whether the values agree up to rounding, or None if their shapes cannot be matched."""
        if torch.Size(ref.shape).numel() == value.numel():
            value = value.view(ref.shape)
        match = self._meeting.matching.closest(ref, value, spot.part)
        return None if match is None else match[1] is None or match[1].is_near

    def _culprit(self, spot: Spot, tensor: Tensor) -> Culprit | None:
        """Return the first op that a difference leads back to, through values that the first side does not have."""
        if not self._is_wanted(spot, spot.call) or not values.is_usual(tensor):
            return None
        chain = list(filter(None, [self._listing(spot, spot.call).maker(tensor)]))
        # The list grows during the loop.
        for made in chain:
            if made.match is not Match.EQUAL:
                chain += [each for each in dict.fromkeys(made.inputs) if each not in chain]
        suspects = sorted((m for m in chain if m.match in (Match.DIFFERS, Match.NEW)), key=lambda made: made.number)
        # What is missing from a gradient leaves no op in the backward pass, so a `detach` in the forward pass is
        # suspected.
        if not suspects and spot.point.backward:
            suspects = self._listing(replace(spot, point=spot.point._replace(backward=0)), spot.call).detaches
        if not suspects:
            return None
        first = suspects[0]
        lines = (user_frame(made.stack) for made in suspects if made.match is Match.NEW)
        others = [line for line in dict.fromkeys(lines) if line and line != user_frame(first.stack)]
        sure = first.match is Match.DIFFERS
        return Culprit(op=first.op, stack=first.stack, sure=sure, others=() if sure else tuple(others))


def _view(tensor: Tensor) -> tuple[object, ...]:
    return internals.storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def _outside_function(frame: FrameType) -> FrameType | None:
    """Return the frame that applies the outermost `autograd.Function`, or `frame` if there is none.

    The backward ops of a Function get that line, since they have nothing to do with the ops of its forward.
    """
    frames = [each for each, _ in traceback.walk_stack(frame)]
    calls = (f for f in reversed(frames) if f.f_code is applying.apply.__code__ or f.f_code.co_filename == _FUNCTION)
    return next((each.f_back for each in calls), frame)
