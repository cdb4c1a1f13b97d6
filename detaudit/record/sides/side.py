"""Puts together the parts that make a run one of two sides, and meets the results that no module call has."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import transparent, wrap
from detaudit.record.sides import wide
from detaudit.record.sides.calls import Visits
from detaudit.record.sides.lines import OwnOps
from detaudit.record.sides.meeting import Meeting, Named, Spot
from detaudit.record.sides.models import Models
from detaudit.record.sides.parts import Part
from detaudit.record.sides.scaling import LossScaling
from detaudit.record.sides.state import CarriedState
from detaudit.record.sides.trail import Trail
from detaudit.record.watch.names import Names
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.sides import EPSILON_64, Edge, LeftOut, ModuleKey, Pinning, Point, SideRun
from detaudit.trace.sites import Site

_KEPT_BY_THE_PROGRAM = (Role.GRADIENT, Role.PARAMETER, Role.BUFFER, Role.ADVERSARIAL)
_UNKNOWN = ModuleKey("?", "?")
_BEYOND_ANY_NOISE = 1e-3


class Side:
    def __init__(self, log: EventLog, names: Names, task: SideRun, has_optimizer: Callable[[], bool]) -> None:
        self._log, self._task, self._has_optimizer = log, task, has_optimizer
        self._names = names
        self._meeting = Meeting(log, task)
        self.sheet = self._meeting.sheet
        self._models = Models(log, names, self.sheet)
        self.scaling = LossScaling(log, self.sheet)
        self._state = CarriedState(log, self._meeting, self._models, self.scaling, self._widen)
        self.visits = Visits(log, self._meeting, self._models, self._state, self._widen)
        self._counts: Counter[tuple[int, str]] = Counter()
        self._undo = ExitStack()
        self._mode: wide.Float64 | None = None
        self._trail: Trail | None = None

    def install(self, undo: ExitStack) -> None:
        """Before the recorder's other parts, so that those have named a module, and have not yet ended a step."""
        undo.enter_context(self._undo)
        self.scaling.install(undo)
        self._state.install(undo)
        self.visits.install(undo)
        if self._task.inside:
            OwnOps(self._log, self._meeting, self.visits).install(undo)
        if self._task.wide or self._task.trails:
            internals.keep_fused_paths(undo)
        if self._task.wide:
            wrap(undo, *internals.ENGINE, self._backward)
            if self._task.wide_at_once and self._log.plan.is_script:
                self._widen()

    def begin(self) -> None:
        """A model's or a function's loop is about to start."""
        if self._task.wide_at_once:
            self._widen()

    def wants_sample(self, part: Part) -> bool:
        """A search leaves out the samples that could tell it nothing more."""
        self.visits.pairing.sample = part
        if self._task.inside:
            return any(piece == part.rows.start for _, _, piece in self._task.inside)
        errors = (delta.error for delta in self.sheet.deltas if delta.role and delta.epsilon == EPSILON_64)
        settled = self._task.wide and max(errors, default=0) > _BEYOND_ANY_NOISE
        return not (settled and self._task.pinning is Pinning.HELD)

    def _widen(self) -> None:
        """The first step that is compared begins."""
        if self._task.wide and self._mode is None:
            self._mode = wide.Float64(lambda: bool(self.visits.stack), self._stays_narrow)
            wide.switch_on(self._undo, self._mode)
        if self._task.trails and self._trail is None:  # on top, so that it sees the program's calls as they are
            self._trail = self._undo.enter_context(Trail(self._log, self.visits, self._task.trails, self.sheet))

    def _stays_narrow(self, op: str) -> None:
        known = self.visits.stack and self._task.layers  # or else only the outermost model is followed
        self.sheet.narrow[self.visits.stack[-1].blame["owner"] if known else _UNKNOWN] = op

    @transparent
    def _backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._mode or nullcontext():  # torch takes it off for the length of `backward`
            return original(*args, **kwargs)

    def result(self, site: Site, named: Named, numbers: Named) -> None:
        """Meet a result that the recorder has seen."""
        role, meeting, plan = Role(site.op), self._meeting, self._log.plan
        if role is Role.OUTPUT or site.pooled or self._log.loads_data or self._log.thread().loading:
            return
        if plan.is_script and (role is Role.PARAMETER or (role is Role.GRADIENT and self._has_optimizer())):
            return  # they are met at the update, where they are complete
        if role is Role.READ and site.revision > 1:
            return  # a library's own, or one inside a module
        line = site.frame.source.strip() if site.frame and role in READ_OR_SAVED and self._task.same_program else ""
        kind = f"{role} {line}"
        with meeting.aside():
            if role is Role.SAVED:  # a checkpoint also holds its arguments, and generators that nothing may use
                named = [pair for pair in (*named, *(p for p in numbers if p[1].dim())) if not _is_generator(*pair)]
            else:
                named = [*named, *numbers]
            if not named:
                return
            self._counts[self._log.step, kind] += 1
            call, trains = f"{kind}#{self._counts[self._log.step, kind]}", role not in READ_OR_SAVED
            if role is Role.GRADIENT and self.scaling.discards(named, self._names.inputs.values()):
                return
            meeting.note(role, call, named, trains=trains)
            if not meeting.is_on:
                return
            if (meeting.step, kind) in self._task.skipped:
                meeting.leave_out(role, LeftOut.SPLIT, site.where)
                return
            point = Point(meeting.step, Edge.RESULT, call)
            spot = Spot(point=point, phase=site.phase, role=role, trains=trains, stack=site.stack)
            if role in _KEPT_BY_THE_PROGRAM:
                self._state.meet_in_place(spot, named, held_by=self._held_by(role, named))
            else:
                meeting.meet(spot, named)

    def _held_by(self, role: Role, named: Named) -> Named:
        if role is Role.GRADIENT:
            return self._models.leaves(named)
        return named if role is Role.BUFFER else ()

    def finish(self) -> None:
        self._meeting.finish()


def _is_generator(name: str, tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() and any(word in name.lower() for word in ("rng", "random", "generator"))
