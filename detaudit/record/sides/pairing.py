"""Tells which of the first side's calls an outermost call, or a recomputation, stands for."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch

from detaudit.record.log.event_log import EventLog
from detaudit.record.sides.meeting import Meeting, Named, Spot
from detaudit.record.sides.parts import Part
from detaudit.record.values.host import dense, fingerprint
from detaudit.terms import Phase
from detaudit.trace.sides import ModuleKey, Point, PointKind

# About this many elements of each input are hashed to recognise a call.
_SAMPLE = 64


class Pairing:
    """Pairs the outermost calls of a step in order. Several calls on pieces of a batch can stand for one call."""

    def __init__(self, log: EventLog, meeting: Meeting) -> None:
        self._log, self._meeting = log, meeting
        # This is the sample that the model is being given alone, under `--vary batch`.
        self.sample: Part | None = None
        self._calls: Counter[Hashable] = Counter()
        # This counts the first side's calls that have been used up.
        self._turns: Counter[Hashable] = Counter()
        # This counts the rows of its next call that pieces have used up.
        self._rows: Counter[Hashable] = Counter()

    def next(self, at: ModuleKey, trains: bool, inputs: Named) -> tuple[str, Spot]:
        """Count an outermost call. Return its name on this side, and the spot at which its inputs are compared."""
        meeting, part = self._meeting, self.sample
        own_kind = f"{at.model}{at.module}|{trains}"
        self._calls[meeting.step, own_kind, part] += 1
        name = f"{own_kind}#{self._calls[meeting.step, own_kind, part]}"
        # One side may evaluate under `no_grad`, and the other without.
        trains = trains and not (meeting.task.evaluates and meeting.is_on)
        kind = f"{at.model}{at.module}|{trains}"
        key = meeting.step, kind, part
        if meeting.task.second and meeting.is_on:
            meeting.matching.forget()
        point = Point(meeting.step, PointKind.INPUT, f"{kind}#{self._turns[key] + 1}")
        if meeting.task.second and meeting.is_on and self._log.plan.is_script:
            part = self._piece(point, self._rows[key], inputs)
        if part and part.summed and part.rows.stop < part.batch:
            self._rows[key] = part.rows.stop
        elif not self.is_passed_over(name):
            self._turns[key], self._rows[key] = self._turns[key] + 1, 0
        piece = part.rows.start if part else 0
        spot = Spot(point=point, phase=Phase.FORWARD, at=at, trains=trains, piece=piece, part=part)
        return name, spot

    def is_passed_over(self, name: str) -> bool:
        """Return whether this is a call of the first side's that a variant which only evaluates does not make."""
        task = self._meeting.task
        return not task.second and self._meeting.is_on and name in task.extra_calls

    def _piece(self, point: Point, start: int, inputs: Named) -> Part | None:
        """Return the rows of the first side's batch, from `start` on, that these inputs are, if they are fewer."""
        refs = self._meeting.refs(point) or {}
        name, tensor = next(((name, t) for name, t in inputs if name in refs and t.dim()), ("", None))
        if tensor is None or len(whole := refs[name].shape) != tensor.dim():
            return None
        total, size = next(((a, b) for a, b in zip(whole, tensor.shape, strict=True) if a != b), (0, 0))
        if not 0 < size <= total - start:
            return None
        part = Part(rows=range(start, start + size), batch=total, summed=True)
        match = self._meeting.matching.closest(refs[name], dense(tensor), part)
        return part if match and (match[1] is None or match[1].is_near) else None


class Recomputations:
    """Keeps the calls of the current step, to find the one that a call during backward repeats."""

    def __init__(self) -> None:
        self._step = -1
        self._calls: dict[ModuleKey | None, list[tuple[int, Any]]] = {}

    def add(self, visit: Any, at: ModuleKey | None, step: int, inputs: Named) -> None:
        if step != self._step:
            self._step, self._calls = step, {}
        self._calls.setdefault(at, []).append((_sampled(inputs), visit))

    def find(self, at: ModuleKey, inputs: Named) -> Any:
        """Return the latest call of this module that had the same inputs.

        Failing that, return its only call within the latest outermost call that used it, or else None.
        """
        calls, sample = self._calls.get(at, []), _sampled(inputs)
        alike = [visit for other, visit in calls if other == sample]
        latest = [visit for _, visit in calls if visit.counts is calls[-1][1].counts]
        return alike[-1] if alike else latest[0] if len(latest) == 1 else None


def _sampled(inputs: Named) -> int:
    flat: list[torch.Tensor] = [tensor.reshape(-1) for _, tensor in inputs]
    return hash(tuple(fingerprint(dense(each[:: max(1, len(each) // _SAMPLE)])) for each in flat))
