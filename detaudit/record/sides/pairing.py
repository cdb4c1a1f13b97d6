"""Tells which of the first side's calls a module call stands for."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from detaudit.record.log.event_log import EventLog
from detaudit.record.sides.comparer import Comparer, PointContext
from detaudit.record.sides.parts import Part
from detaudit.record.values.host import dense, fingerprint
from detaudit.record.watch.results import Named
from detaudit.terms import Phase
from detaudit.trace.sides import ModuleKey, Point, PointKind

# About this many elements of each input are hashed to recognise a call.
_HASHED_ELEMENTS = 64


class Pairing:
    """Pairs the outermost calls of a step in order. Several calls on pieces of a batch can stand for one call."""

    def __init__(self, log: EventLog, comparer: Comparer) -> None:
        self._log = log
        self._comparer = comparer
        # This is the sample that the model is being given alone, under `--vary batch`.
        self.sample: Part | None = None
        self._own_calls: Counter[Hashable] = Counter()
        # These count the first side's calls that have been paired, and the rows of its next call that pieces have used.
        self._paired_calls: Counter[Hashable] = Counter()
        self._paired_rows: Counter[Hashable] = Counter()

    def next(self, module: ModuleKey, trains: bool, inputs: Named) -> tuple[str, PointContext]:
        """Count an outermost call. Return its name on this side, and the context in which its inputs are compared."""
        comparer = self._comparer
        step = comparer.step
        part = self.sample
        own_series = _series(module, trains)
        self._own_calls[step, own_series, part] += 1
        name = f"{own_series}#{self._own_calls[step, own_series, part]}"

        if comparer.task.evaluates and comparer.is_on:
            # One side may evaluate under `no_grad`, and the other without.
            trains = False
        series = _series(module, trains)
        key = step, series, part
        point = Point(step, PointKind.INPUT, f"{series}#{self._paired_calls[key] + 1}")
        if comparer.task.second and comparer.is_on:
            comparer.matching.forget()
            if self._log.plan.infers_steps:
                part = self._piece(point, self._paired_rows[key], inputs)
        if part and part.summed and part.rows.stop < part.batch:
            self._paired_rows[key] = part.rows.stop
        elif not self.is_extra(name):
            self._paired_calls[key] += 1
            self._paired_rows[key] = 0
        piece = part.rows.start if part else 0
        return name, PointContext(point=point, phase=Phase.FORWARD, at=module, trains=trains, piece=piece, part=part)

    def is_extra(self, name: str) -> bool:
        """Return whether this is a call of the first side's that a variant which only evaluates does not make."""
        task = self._comparer.task
        return not task.second and self._comparer.is_on and name in task.extra_calls

    def _piece(self, point: Point, start: int, inputs: Named) -> Part | None:
        """Return the rows of the first side's batch, from `start` on, that these inputs are, if they are fewer."""
        refs = self._comparer.refs(point)
        shared = [(refs[name], tensor) for name, tensor in inputs if name in refs and tensor.dim()]
        if not shared:
            return None
        ref, tensor = shared[0]
        if len(ref.shape) != tensor.dim():
            return None
        # The batch axis is taken to be the first whose length differs.
        unequal_lengths = [(total, size) for total, size in zip(ref.shape, tensor.shape, strict=True) if total != size]
        if not unequal_lengths:
            return None
        batch, rows = unequal_lengths[0]
        if not 0 < rows <= batch - start:
            return None
        part = Part(rows=range(start, start + rows), batch=batch, summed=True)
        match = self._comparer.matching.closest(ref, dense(tensor), part)
        if match and match.is_near:
            return part
        return None


def _series(module: ModuleKey, trains: bool) -> str:
    """Return the name of the calls that are counted together."""
    return f"{module.model}{module.module}|{trains}"


@dataclass(eq=False)
class CallTree:
    """An outermost call and those inside it. The sides pair inner calls by their module and count."""

    # This is the first side's name for the outermost call.
    root: str
    counts: Counter[str] = field(default_factory=Counter)

    def name_next_call(self, key: ModuleKey) -> str:
        self.counts[key.module] += 1
        return f"{self.root}>{key.model}{key.module}#{self.counts[key.module]}"


class ForwardCall(NamedTuple):
    context: PointContext
    tree: CallTree
    inputs_hash: int


class Recomputations:
    """Keeps the calls of the current step, to find the one that a call during backward repeats."""

    def __init__(self) -> None:
        self._step = -1
        self._calls: dict[ModuleKey | None, list[ForwardCall]] = {}

    def add(self, context: PointContext, tree: CallTree, inputs: Named) -> None:
        if context.point.step != self._step:
            self._step = context.point.step
            self._calls = {}
        self._calls.setdefault(context.at, []).append(ForwardCall(context, tree, _rough_hash(inputs)))

    def find(self, module: ModuleKey, inputs: Named) -> ForwardCall | None:
        """Return the latest call of this module that had the same inputs.

        Failing that, return its only call within the latest outermost call that used it, or else None.
        """
        calls = self._calls.get(module, [])
        inputs_hash = _rough_hash(inputs)
        for call in reversed(calls):
            if call.inputs_hash == inputs_hash:
                return call
        in_latest_tree = [call for call in calls if call.tree is calls[-1].tree]
        if len(in_latest_tree) == 1:
            return in_latest_tree[0]
        return None


def _rough_hash(inputs: Named) -> int:
    fingerprints = []
    for _, tensor in inputs:
        flat = tensor.reshape(-1)
        stride = max(1, len(flat) // _HASHED_ELEMENTS)
        fingerprints.append(fingerprint(dense(flat[::stride])))
    return hash(tuple(fingerprints))
