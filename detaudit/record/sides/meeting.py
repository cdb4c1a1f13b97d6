"""Keeps or compares the tensors at one point of a run, such as the inputs of a module call.

To "meet" tensors is what both sides do at such a point. The first side writes them to disk. The second side measures
its own against those, and adds a `Delta` to its sheet for each that differs.

The second side may also get replacements to go on with. Under `Pinning.ALL` it takes the first side's values, and
stores the differences that it removed as "corrections". Under `Pinning.HELD`, a later run adds the corrections of the
held deltas to its own values, so that a difference from further up still passes through.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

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
from detaudit.rounding import EPSILON_32
from detaudit.terms import Frame, Phase, Role, SizeKind
from detaudit.trace.sides import (
    Culprit,
    Delta,
    LeftOut,
    ModuleKey,
    Pinning,
    Point,
    PointKind,
    ProcessRecord,
    ResultKey,
    SideRun,
)

Named = Sequence[tuple[str, torch.Tensor]]
# This matches the path of a tensor in a list of dicts, which is taken to have one dict for each sample.
_OF_A_SAMPLE = re.compile(r"\[\d+\]\['")
_OF_CALLS = (PointKind.INPUT, PointKind.OUTPUT)
# In float64, no correction is stored for a smaller error than this.
_WORTH_CORRECTING = 1e-12
_AGAIN = " again"


@dataclass(frozen=True, kw_only=True)
class Spot:
    """A point as this side comes to it, with all that a `Delta` there needs to know.

    The fields that `Delta` has too are explained there.
    """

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
    again: bool = False
    # Gradients are enabled during the call.
    differentiates: bool = False
    # These are the dtypes of the call's inputs.
    given: frozenset[torch.dtype] = frozenset()
    stack: tuple[Frame, ...] = ()
    # If each tensor has its own owners, as parameters do, this returns them for its name.
    holders: Callable[[str], tuple[ModuleKey, ...]] | None = None


@dataclass
class Met:
    """How the values at a point compared."""

    # For each tensor that was compared, this is the first side's name for it.
    partners: dict[str, str] = field(default_factory=dict)
    replacements: dict[str, torch.Tensor] = field(default_factory=dict)
    deltas: list[Delta] = field(default_factory=list)
    # Both sides have a float tensor of some name, in shapes that cannot be matched.
    misfit: bool = False


def fingerprint_of(named: Named) -> int:
    return digest([(name, fingerprint(dense(tensor))) for name, tensor in named])


class Meeting:
    def __init__(self, log: EventLog, task: SideRun) -> None:
        self._log, self.task, self.sheet = log, task, ProcessRecord()
        # `OwnOps` sets this to a function that finds the op at which a difference began.
        self.culprit: Callable[[Spot, torch.Tensor], Culprit | None] = lambda *_: None
        self._met: set[tuple[Point, str]] = set()
        self._last_step = -1
        # A model's run may end once it has met these. The first side has the whole batch, which is piece 0.
        self._to_come = {(point, piece * task.second) for point, piece in task.ends_after}

    @property
    def step(self) -> int:
        return self._log.step + self.task.offset

    @property
    def is_on(self) -> bool:
        """Whether the values of this step are kept or compared."""
        full = self.sheet.full_at is not None
        return self.task.values is not None and self.step in self.task.steps and not full

    @property
    def pins(self) -> bool:
        """Whether this run may replace values that differ."""
        return self.task.second and self.task.pinning is not Pinning.NONE

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Do detaudit's own work on tensors, which must not be recorded or cast to float64."""
        with self._log.thread().pause(), internals.plain_torch():
            yield

    def _path(self, suffix: str = "") -> Path:
        """Return where this process's values are kept. A lone process and the first of several ranks are paired."""
        process = re.sub(r"^(main\.)?rank0$", "main", self._log.identity.name()).replace(".", "_")
        return Path(self._log.run.store, f"{self.task.values}{suffix}-{process}")

    @cached_property
    def _keeper(self) -> TableWriter:
        return TableWriter(Store.create(self._path("-corrections" if self.task.second else "")))

    @cached_property
    def kept(self) -> Table:
        return read_table(Store(self._path()))

    @cached_property
    def matching(self) -> Matching:
        return Matching()

    @cached_property
    def _corrections(self) -> Table:
        return read_table(Store(self._path("-corrections")))

    def refs(self, point: Point, again: bool = False) -> dict[str, StoredTensor] | None:
        """Return what the first side kept at a point, by name.

        For a recomputation (`again`), that is the first side's own recomputation if it made one.
        """
        index = self.kept
        return (index.get(point._replace(call=point.call + _AGAIN)) if again else None) or index.get(point)

    def note(
        self, role: Role, call: str, named: Named, *, piece: int = 0, trains: bool = True, inputs: int | None = None
    ) -> None:
        """Note the fingerprint of a result, which tells whether a side repeats and where the sides part."""
        if not (self.task.in_float64 or self.pins):
            key = ResultKey(self._log.step, role, call, piece, trains)
            self.sheet.results[key] = fingerprint_of(named)
            if inputs is not None:
                self.sheet.inputs[key] = inputs
            self.sheet.sizes[key] = len(named)
            self.sheet.counts[role] += len(named)

    def meet(self, spot: Spot, named: Named) -> Met | None:
        """Keep these tensors, or compare them with the first side's.

        Return None if the first side has no such point, or if nothing is kept or compared here.
        """
        if self.task.ends_after and not (self._to_come or self._log.plan.is_script or self._log.thread().backward):
            raise LoopEnded
        self._to_come.discard((spot.point, spot.piece))
        if not spot.trains and self.step == self.task.resumed_at:
            return None
        if not self.task.in_float64:
            self.sheet.epsilon = max(self.sheet.epsilon, coarsest_epsilon([tensor for _, tensor in named]))
        if not self.task.second:
            return self._keep(spot, named)
        refs = self.refs(spot.point, spot.again)
        names, met = [name for name, _ in named], Met()
        by_order = spot.point.kind in _OF_CALLS and not spot.point.backward
        partners = parts.partners(names, list(refs or ()), spot.part, by_order=by_order)
        for name, tensor in named:
            if refs is None or name not in partners:
                self.leave_out(spot.role, LeftOut.ONE_SIDE, name)
                continue
            self._met.add((spot.point, partners[name]))
            listed = bool(spot.part and parts.is_listed(name, names, list(refs), spot.part))
            if reason := self._compare(spot, name, tensor, refs[partners[name]], met, listed):
                shapes = f" {list(refs[partners[name]].shape)} and {list(tensor.shape)}" if spot.role else ""
                self.leave_out(spot.role, reason, (name + shapes).strip() if reason is LeftOut.SHAPE else name)
                met.misfit |= reason is LeftOut.SHAPE and tensor.is_floating_point()
            else:
                met.partners[name] = partners[name]
        return None if refs is None else met

    def _keep(self, spot: Spot, named: Named) -> Met | None:
        if self.step > self._last_step >= 0 and self._keeper.size > self.task.limit:
            self.sheet.full_at = self.step
            return None
        self._last_step = self.step
        point = spot.point._replace(call=spot.point.call + _AGAIN) if spot.again else spot.point
        self._keeper.row(point)
        for name, tensor in named:
            self._keeper.add(point, name, tensor, wants_gradient=spot.differentiates and tensor.requires_grad)
        # This key marks the point as a result, so that `finish` can list what the second side never met.
        if spot.role:
            self._keeper.row((point, spot.role))
        return Met(partners={name: name for name, _ in named})

    def _compare(
        self, spot: Spot, name: str, tensor: torch.Tensor, ref: StoredTensor, met: Met, listed: bool
    ) -> LeftOut | None:
        """Compare one tensor, and add the outcome to `met`. If it cannot be compared, return why.

        `listed` says that the tensor is in a list with one entry for each sample.
        """
        part, value, key = spot.part, dense(tensor), (spot.point, spot.piece, spot.again, name)
        # `whole` says that the tensor has the shape of the whole batch's, though this side has only part of the batch.
        whole = part is not None and ref.shape == value.shape and not listed
        if part and part.is_trimmed and spot.role and name in self.task.caches:
            return LeftOut.CACHE
        if not spot.role and ref.dtype.is_floating_point != value.dtype.is_floating_point:
            # A mask, for example, may be boolean on one side and additive on the other.
            return LeftOut.ONE_SIDE
        if part and whole and part.summed and value.numel() == 1:
            return LeftOut.NO_BATCH_AXIS
        held = key in self.task.held
        correction = self._corrections.get(key) if held and not self.task.exact else None
        if correction and correction[""].shape == value.shape:
            value = value + correction[""].load()
            met.replacements[name], held = value.to(tensor.device), False
        if (match := self.matching.closest(ref, value, part)) is None:
            if not (spot.role and (listed or _OF_A_SAMPLE.match(name))):
                return LeftOut.SHAPE
            # The sample's own entry, such as its detections, has another length.
            met.deltas.append(self.add_delta(spot, name, ref.load(), value, unlike(ref.shape, value), tensor))
            return None
        block, found = match
        # A result with no batch axis is not counted. If it is equal for every sample, it is a constant and says
        # nothing.
        if whole and spot.role:
            return found and LeftOut.NO_BATCH_AXIS
        if found is None:
            if spot.role:
                self.sheet.equal[spot.role] += 1
            return None
        first = parts.cut(ref.load(), block)
        narrower = self.pins and not spot.role and value.dtype in spot.given and value.dtype != first.dtype
        if narrower and torch.equal(first.to(value.dtype), value):
            self.matching.take_as_equal(ref, value, part, block)
            # The value is just the first side's, cast to the dtype of the call's input. The call has added no error to
            # that.
            return None
        if not held:
            met.deltas.append(self.add_delta(spot, name, first, value, found, tensor))
        if held or self.task.pinning is Pinning.ALL or (self.pins and spot.role is Role.PARAMETER):
            taken = first.to(value.dtype).contiguous()
            self.matching.take_as_equal(ref, taken, part, block)
            met.replacements[name] = taken.to(tensor.device)
            worth_it = found.error > _WORTH_CORRECTING if self.task.in_float64 else not found.is_near
            if self.task.pinning is Pinning.ALL and worth_it and found.epsilon and not found.size.non_finite:
                self._keeper.add(key, "", (taken - value).nan_to_num_(0.0, 0.0, 0.0))
        return None

    def add_delta(
        self, spot: Spot, name: str, first: torch.Tensor, value: torch.Tensor, found: Distance, source: torch.Tensor
    ) -> Delta:
        """Add a difference to the sheet, and return it. `source` is the program's own tensor behind `value`."""
        holders = spot.holders(name) if spot.holders else ()
        owner = holders[0] if holders else spot.owner
        delta = Delta(
            point=spot.point,
            piece=spot.piece,
            recomputed=spot.again,
            trimmed=bool(spot.part and spot.part.is_trimmed),
            name=name,
            owner=owner,
            sharers=holders[1:],
            call=spot.call,
            at=spot.at,
            phase=spot.phase,
            role=spot.role,
            size=found.size,
            scale=found.scale,
            epsilon=max(found.epsilon, EPSILON_32)
            if found.epsilon and owner in self.sheet.float32_ops
            else found.epsilon,
            stack=spot.stack,
            culprit=self.culprit(spot, source),
        )
        if found.size.kind is SizeKind.SHAPE:
            self.sheet.deltas.append(delta)
            return delta
        if value.numel() == 1 and not value.is_complex():
            delta.values = float(first), float(value)
        elif self.pins and not found.is_near and value.is_floating_point():
            delta.factor = factor(first, value)
        if spot.role and self.task.tolerance:
            delta.within = measure(first.contiguous(), value.to(first.dtype), self.task.tolerance)[1]
        self.sheet.deltas.append(delta)
        return delta

    def meet_together(self, spot: Spot, named: Named) -> Met | None:
        """Do what `meet` does, but measure every difference against the largest value among all the tensors.

        This is for gradients and parameters. One that is almost zero would make its own noise look large.
        """
        met = self.meet(spot, named)
        if met and met.deltas:
            peaks = (peak(dense(tensor)) for _, tensor in named)
            scale = max((each for each in peaks if each < float("inf")), default=0.0)
            for delta in met.deltas:
                delta.scale = max(delta.scale, scale)
        return met

    def leave_out(self, role: Role | None, reason: LeftOut, name: str) -> None:
        """Note that a result was not compared. With no `role`, the tensor is no result and nothing is noted."""
        if role:
            self.sheet.unpaired.setdefault((role, reason), []).append(name)

    def finish(self) -> None:
        task = self.task
        if task.second and task.values is not None:
            for key in self.kept:
                if isinstance(key, tuple) and len(key) == 2 and key[0].step in task.steps:
                    for name in self.kept[key[0]]:
                        if (key[0], name) not in self._met:
                            self.leave_out(key[1], LeftOut.ONE_SIDE, name)
        if "_keeper" in vars(self):
            self._keeper.close()
        if self.sheet.results or self.sheet.calls or self.sheet.deltas or self.sheet.equal or self.sheet.writers:
            self.sheet.pid = os.getpid()
            self.sheet.process = self._path().name.rpartition(f"{task.values}-")[2]
            self.sheet.write(self._log.run.folder)
