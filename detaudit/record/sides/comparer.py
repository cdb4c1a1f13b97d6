"""Saves or compares the tensors at one point of a run, such as the inputs of a module call.

The first side writes the tensors to disk. The second side measures its own against those, and adds a `Delta` to its
record for each that differs.

The second side may also get replacements to go on with. Under `Pinning.ALL` it takes the first side's values, and
stores the differences that it removed as corrections. Under `Pinning.HELD`, a later run adds the corrections of the
held deltas to its own values, so that a difference from further up still passes through.
"""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

from detaudit.ops.rounding import EPSILON_32
from detaudit.record import internals
from detaudit.record.log.event_log import EventLog
from detaudit.record.pace.stops import LoopEnded
from detaudit.record.sides import parts
from detaudit.record.sides.matching import Matching
from detaudit.record.sides.parts import Part
from detaudit.record.sides.precision import coarsest_epsilon
from detaudit.record.store import Store
from detaudit.record.values.fingerprints import digest
from detaudit.record.values.host import dense, fingerprint
from detaudit.record.values.sizes import Distance, factor, measure, peak, unlike
from detaudit.record.values.stored import StoredTensor, Table, TableWriter, read_table
from detaudit.record.watch.results import Named
from detaudit.terms import Frame, Phase, Role, SizeKind
from detaudit.trace.sides import (
    Culprit,
    Delta,
    DeltaKey,
    LeftOut,
    ModuleKey,
    Pinning,
    Point,
    PointKind,
    ProcessRecord,
    ResultKey,
    SideRun,
)

# This matches the path of a tensor in a list of dicts, which is taken to have one dict for each sample.
_OF_A_SAMPLE = re.compile(r"\[\d+\]\['")
# In float64, no correction is stored for a smaller error than this.
_WORTH_CORRECTING = 1e-12
_CORRECTIONS = "-corrections"


@dataclass(frozen=True, kw_only=True)
class PointContext:
    """A point, with what this side knows as it comes there. The fields that `Delta` has too are explained there."""

    point: Point
    phase: Phase
    owner: ModuleKey | None = None
    call: str = ""
    at: ModuleKey | None = None
    role: Role | None = None
    trains: bool = True
    piece: int = 0
    # These are the rows of the first side's batch that this side has here, if it has only some.
    part: Part | None = None
    recomputed: bool = False
    grad_enabled: bool = False
    input_dtypes: frozenset[torch.dtype] = frozenset()
    stack: tuple[Frame, ...] = ()
    # If each tensor has its own owners, as parameters do, this has them by its name.
    holders: Mapping[str, tuple[ModuleKey, ...]] = field(default_factory=dict)

    def key_of(self, name: str) -> DeltaKey:
        return self.point, self.piece, self.recomputed, name


@dataclass
class Comparison:
    """How the values at a point compared."""

    # This is false if the first side has no such point, or if nothing is saved or compared at it.
    is_paired: bool = True
    # For each tensor that was compared, this is the first side's name for it.
    partners: dict[str, str] = field(default_factory=dict)
    replacements: dict[str, torch.Tensor] = field(default_factory=dict)
    deltas: list[Delta] = field(default_factory=list)
    # Both sides have a float tensor of some name, in shapes that cannot be matched.
    has_unmatched_shapes: bool = False


def fingerprint_of(named: Named) -> int:
    return digest([(name, fingerprint(dense(tensor))) for name, tensor in named])


class Comparer:
    """Holds the task of one process, the first side's values, and the `record` that goes to the auditor."""

    def __init__(self, log: EventLog, task: SideRun) -> None:
        self._log = log
        self.task = task
        self.record = ProcessRecord()
        self.matching = Matching()
        # `OwnOps` sets this to a function that finds the op at which a difference began.
        self.find_culprit: Callable[[PointContext, torch.Tensor], Culprit | None] = lambda *_: None
        self._compared: set[tuple[Point, str]] = set()
        self._last_saved_step = -1
        # The first side has the whole batch, which is piece 0.
        self._points_to_come = {(point, piece if task.second else 0) for point, piece in task.ends_after}

    @property
    def step(self) -> int:
        """The current step, as the first side numbers it."""
        return self._log.step + self.task.offset

    @property
    def is_on(self) -> bool:
        """Whether the values of this step are saved or compared."""
        has_room = self.record.full_at is None
        return self.task.values is not None and self.step in self.task.steps and has_room

    @property
    def pins(self) -> bool:
        """Whether this run may replace values that differ."""
        return self.task.second and self.task.pinning is not Pinning.NONE

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """Do detaudit's own work on tensors, which must not be recorded or cast to float64."""
        with self._log.thread().pause(), internals.plain_torch():
            yield

    def _process_name(self) -> str:
        """Return the name by which processes are paired. A lone process is paired with the first of several ranks."""
        return re.sub(r"^(main\.)?rank0$", "main", self._log.identity.name()).replace(".", "_")

    def _path(self, suffix: str = "") -> Path:
        return Path(self._log.run.store, f"{self.task.values}{suffix}-{self._process_name()}")

    @cached_property
    def _writer(self) -> TableWriter:
        """The first side writes its values, and the second side its corrections."""
        suffix = _CORRECTIONS if self.task.second else ""
        return TableWriter(Store.create(self._path(suffix)))

    @cached_property
    def _saved(self) -> Table:
        return read_table(Store(self._path()))

    @cached_property
    def _corrections(self) -> Table:
        return read_table(Store(self._path(_CORRECTIONS)))

    def first_has(self, point: Point) -> bool:
        return point in self._saved

    def refs(self, point: Point, recomputed: bool = False) -> dict[str, StoredTensor]:
        """Return what the first side saved at a point, by name. For a recomputation, its own is preferred."""
        if recomputed and (refs := self._saved.get(_in_recomputation(point))):
            return refs
        return self._saved.get(point, {})

    def note_result(
        self, role: Role, call: str, named: Named, *, piece: int = 0, trains: bool = True, inputs: int | None = None
    ) -> None:
        """Note the fingerprint of a result, which tells whether a side repeats and where the sides first differ."""
        if self.task.in_float64 or self.pins:
            return
        key = ResultKey(self._log.step, role, call, piece, trains)
        self.record.results[key] = fingerprint_of(named)
        if inputs is not None:
            self.record.inputs[key] = inputs
        self.record.sizes[key] = len(named)
        self.record.counts[role] += len(named)

    def save_or_compare(self, context: PointContext, named: Named) -> Comparison:
        """On the first side, save these tensors. On the second, compare them with the first side's."""
        has_all_it_needs = self.task.ends_after and not self._points_to_come
        if has_all_it_needs and not self._log.plan.infers_steps and not self._log.thread().backward:
            raise LoopEnded
        self._points_to_come.discard((context.point, context.piece))
        precedes_checkpoint = not context.trains and self.step == self.task.resumed_at
        if precedes_checkpoint:
            return Comparison(is_paired=False)
        if not self.task.in_float64:
            epsilon = coarsest_epsilon([tensor for _, tensor in named])
            self.record.epsilon = max(self.record.epsilon, epsilon)
        if self.task.second:
            return self._compare(context, named)
        return self._save(context, named)

    def _save(self, context: PointContext, named: Named) -> Comparison:
        begins_later_step = self.step > self._last_saved_step >= 0
        if begins_later_step and self._writer.size > self.task.limit:
            self.record.full_at = self.step
            return Comparison(is_paired=False)
        self._last_saved_step = self.step
        point = _in_recomputation(context.point) if context.recomputed else context.point
        self._writer.row(point)
        for name, tensor in named:
            self._writer.add(point, name, tensor, wants_gradient=context.grad_enabled and tensor.requires_grad)
        # This key marks the point as a result, so that `finish` can list those that the second side never came to.
        if context.role:
            self._writer.row((point, context.role))
        return Comparison(partners={name: name for name, _ in named})

    def _compare(self, context: PointContext, named: Named) -> Comparison:
        point = context.point
        refs = self.refs(point, context.recomputed)
        comparison = Comparison(is_paired=bool(refs) or self.first_has(point))
        names = [name for name, _ in named]
        first_names = list(refs)
        is_of_a_call = point.kind in (PointKind.INPUT, PointKind.OUTPUT) and not point.backward
        partners = parts.partners(names, first_names, context.part, by_order=is_of_a_call)
        for name, tensor in named:
            if name not in partners:
                self.leave_out(context.role, LeftOut.ONE_SIDE, name)
                continue
            self._compared.add((point, partners[name]))
            ref = refs[partners[name]]
            is_listed = parts.is_listed(name, names, first_names, context.part)
            reason = self._compare_tensor(context, name, tensor, ref, comparison, is_listed)
            if reason is None:
                comparison.partners[name] = partners[name]
            elif reason is LeftOut.SHAPE:
                self.leave_out(context.role, reason, f"{name} {list(ref.shape)} and {list(tensor.shape)}".strip())
                comparison.has_unmatched_shapes |= tensor.is_floating_point()
            else:
                self.leave_out(context.role, reason, name)
        return comparison

    def _compare_tensor(
        self,
        context: PointContext,
        name: str,
        tensor: torch.Tensor,
        ref: StoredTensor,
        comparison: Comparison,
        is_listed: bool,
    ) -> LeftOut | None:
        """Compare one tensor, and add the outcome to `comparison`. If it cannot be compared, return why.

        `is_listed` says that the tensor is in a list with one entry for each sample.
        """
        part = context.part
        role = context.role
        value = dense(tensor)
        lacks_batch_axis = part is not None and ref.shape == value.shape and not is_listed
        if part and part.is_trimmed and role and name in self.task.caches:
            return LeftOut.CACHE
        if not role and ref.dtype.is_floating_point != value.dtype.is_floating_point:
            # A mask, for example, may be boolean on one side and additive on the other.
            return LeftOut.ONE_SIDE
        if part and part.summed and lacks_batch_axis and value.numel() == 1:
            return LeftOut.NO_BATCH_AXIS

        key = context.key_of(name)
        is_held = key in self.task.held
        if is_held and (corrected := self._corrected(key, value)) is not None:
            value = corrected
            comparison.replacements[name] = value.to(tensor.device)
            # What still differs after the correction is a new difference.
            is_held = False

        match = self.matching.closest(ref, value, part)
        if match is None:
            is_of_a_sample = is_listed or _OF_A_SAMPLE.match(name)
            if not (role and is_of_a_sample):
                return LeftOut.SHAPE
            # The sample's own entry, such as its detections, has another length.
            delta = self.add_delta(context, name, ref.load(), value, unlike(ref.shape, value), tensor)
            comparison.deltas.append(delta)
            return None
        if lacks_batch_axis and role:
            # If such a result is equal for every sample, it is a constant, which says nothing and is not counted.
            return LeftOut.NO_BATCH_AXIS if match.distance else None
        if match.distance is None:
            if role:
                self.record.equal[role] += 1
            return None

        first = parts.cut(ref.load(), match.block)
        if self._is_only_cast(context, first, value):
            self.matching.take_as_equal(ref, value, part, match.block)
            return None
        if not is_held:
            comparison.deltas.append(self.add_delta(context, name, first, value, match.distance, tensor))
        if is_held or self.task.pinning is Pinning.ALL or (self.pins and role is Role.PARAMETER):
            replacement = first.to(value.dtype).contiguous()
            self.matching.take_as_equal(ref, replacement, part, match.block)
            comparison.replacements[name] = replacement.to(tensor.device)
            if self._needs_correction(match.distance):
                self._writer.add(key, "", (replacement - value).nan_to_num_(0.0, 0.0, 0.0))
        return None

    def _corrected(self, key: DeltaKey, value: torch.Tensor) -> torch.Tensor | None:
        """Return the value plus the correction that an earlier run has stored for it, if one is to be used."""
        if self.task.exact:
            return None
        correction = self._corrections.get(key, {}).get("")
        if correction is None or correction.shape != value.shape:
            return None
        return value + correction.load()

    def _needs_correction(self, distance: Distance) -> bool:
        can_be_added = distance.epsilon and not distance.size.non_finite
        if self.task.pinning is not Pinning.ALL or not can_be_added:
            return False
        if self.task.in_float64:
            return distance.error > _WORTH_CORRECTING
        return not distance.is_near

    def _is_only_cast(self, context: PointContext, first: torch.Tensor, value: torch.Tensor) -> bool:
        """Return whether the value is the first side's, cast to the dtype of an input. The call then added no error."""
        if not self.pins or context.role:
            return False
        is_cast = value.dtype in context.input_dtypes and value.dtype != first.dtype
        return is_cast and torch.equal(first.to(value.dtype), value)

    def add_delta(
        self,
        context: PointContext,
        name: str,
        first: torch.Tensor,
        value: torch.Tensor,
        distance: Distance,
        source: torch.Tensor,
    ) -> Delta:
        """Add a difference to the record, and return it. `source` is the program's own tensor behind `value`."""
        owner, *sharers = context.holders.get(name) or [context.owner]
        epsilon = distance.epsilon
        if epsilon and owner in self.record.float32_ops:
            epsilon = max(epsilon, EPSILON_32)
        delta = Delta(
            point=context.point,
            piece=context.piece,
            recomputed=context.recomputed,
            trimmed=bool(context.part and context.part.is_trimmed),
            name=name,
            owner=owner,
            sharers=tuple(filter(None, sharers)),
            call=context.call,
            at=context.at,
            phase=context.phase,
            role=context.role,
            size=distance.size,
            scale=distance.scale,
            epsilon=epsilon,
            stack=context.stack,
            culprit=self.find_culprit(context, source),
        )
        if distance.size.kind is not SizeKind.SHAPE:
            if value.numel() == 1 and not value.is_complex():
                delta.values = float(first), float(value)
            elif self.pins and not distance.is_near and value.is_floating_point():
                delta.factor = factor(first, value)
            if context.role and self.task.tolerance:
                _, delta.within = measure(first.contiguous(), value.to(first.dtype), self.task.tolerance)
        self.record.deltas.append(delta)
        return delta

    def leave_out(self, role: Role | None, reason: LeftOut, name: str) -> None:
        """Note that a result was not compared. With no `role`, the tensor is no result and nothing is noted."""
        if role:
            self.record.unpaired.setdefault((role, reason), []).append(name)

    def finish(self) -> None:
        if self.task.second and self.task.values is not None:
            self._leave_out_unreached_results()
        if "_writer" in vars(self):
            self._writer.close()
        record = self.record
        if record.results or record.calls or record.deltas or record.equal or record.writers:
            record.pid = os.getpid()
            record.process = self._process_name()
            record.write(self._log.run.folder)

    def _leave_out_unreached_results(self) -> None:
        for key in self._saved:
            match key:
                case (Point() as point, Role() as role) if point.step in self.task.steps:
                    for name in self.refs(point):
                        if (point, name) not in self._compared:
                            self.leave_out(role, LeftOut.ONE_SIDE, name)


def share_scale(deltas: Sequence[Delta], named: Named) -> None:
    """Measure each of the deltas against the largest value among all of these tensors.

    This is for gradients and parameters. One that is almost zero would make its own noise look large.
    """
    if not deltas:
        return
    peaks = (peak(dense(tensor)) for _, tensor in named)
    scale = max(filter(math.isfinite, peaks), default=0.0)
    for delta in deltas:
        delta.scale = max(delta.scale, scale)


def _in_recomputation(point: Point) -> Point:
    return point._replace(call=f"{point.call} again")
