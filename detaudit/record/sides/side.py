"""Puts together the parts that make a run one of two sides, and meets the results that no module call has."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import transparent, wrap
from detaudit.record.sides import values, wide
from detaudit.record.sides.calls import Visits
from detaudit.record.sides.kept import dense, is_strided
from detaudit.record.sides.lines import OwnOps
from detaudit.record.sides.meeting import Meeting, Named, Spot
from detaudit.record.sides.models import Models
from detaudit.record.sides.parts import Part
from detaudit.record.sides.scaling import LossScaling
from detaudit.record.sides.state import CarriedState
from detaudit.record.sides.trail import Trail
from detaudit.record.sides.writers import FileWriters
from detaudit.record.watch.names import Names
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.generator_states import TORCH_BYTES, is_generator_state
from detaudit.trace.sides import EPSILON_64, Edge, LeftOut, ModuleKey, Pinning, Point, ReadNumber, SideRun
from detaudit.trace.sites import Site

_KEPT_BY_THE_PROGRAM = (Role.GRADIENT, Role.PARAMETER, Role.BUFFER, Role.ADVERSARIAL)
_UNKNOWN = ModuleKey("?", "?")
_BEYOND_ANY_NOISE = 1e-3
_OF_STATES = (torch.uint8, torch.uint32, torch.int64, torch.uint64)
_SINGLE_NUMBERS = "(numbers)"  # the recorder puts many into one array, under this name


class Side:
    def __init__(self, log: EventLog, names: Names, task: SideRun, has_optimizer: Callable[[], bool]) -> None:
        self._log, self._task, self._has_optimizer = log, task, has_optimizer
        self._names = names
        self._meeting = Meeting(log, task)
        self.sheet = self._meeting.sheet
        self._models = Models(log, names, self.sheet)
        self.scaling = LossScaling(log, self.sheet)
        self._state = CarriedState(log, self._meeting, self._models, self.scaling, self._widen)
        self._writers = FileWriters(log, self.sheet)
        self.visits = Visits(log, self._meeting, self._models, self._state, self._widen, self._writers.setup_ends)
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
        if self._log.plan.is_script:
            self._writers.install(undo)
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
        if role is Role.READ and plan.is_script and self._task.values is None:
            self._note_number(site, named)
        if role is Role.READ and site.revision > 1:
            return  # a library's own, or one inside a module, which counts by what is printed or written of it
        line = site.frame.source.strip() if site.frame and role in READ_OR_SAVED and self._task.same_program else ""
        kind = f"{role} {line}"
        with meeting.aside():
            named = self._saved(named, numbers) if role is Role.SAVED else [*named, *numbers]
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

    def _note_number(self, site: Site, named: Named) -> None:
        line = " ".join([site.where, *(f"{frame.function}:{frame.line}" for frame in site.stack[-2:])])
        with self._meeting.aside():
            for _, tensor in named:
                if values.is_usual(tensor) and tensor.numel() == 1 and tensor.is_floating_point():
                    self.sheet.numbers.append(ReadNumber(self._log.step, line, float(dense(tensor))))

    def _saved(self, tensors: Named, numbers: Named) -> Named:
        """The tensors and arrays. Single numbers may be the varied setting, so a script's are judged in its files."""
        arrays = [(name, each) for name, each in numbers if each.dim()]
        if self._log.plan.is_script:
            arrays = [(name, each) for name, each in arrays if name != _SINGLE_NUMBERS]
        if torch.cuda.is_initialized():
            self.sheet.gpu_generators |= {bytes(each.get_state().tolist()) for each in torch.cuda.default_generators}
        kept = []
        for name, tensor in (*tensors, *arrays):
            if not self._is_generator_state(tensor):
                kept.append((name, tensor))
            elif self._task.second and self._meeting.is_on:
                self._meeting.leave_out(Role.SAVED, LeftOut.GENERATOR, name)
        return kept

    def _is_generator_state(self, tensor: torch.Tensor) -> bool:
        if tensor.dtype not in _OF_STATES or not is_strided(tensor) or tensor.numel() > TORCH_BYTES:
            return False
        # A copy, since `numpy()` forbids resizing the program's tensor ever after.
        return is_generator_state(dense(tensor).clone().numpy(), self.sheet.gpu_generators)

    def _held_by(self, role: Role, named: Named) -> Named:
        if role is Role.GRADIENT:
            return self._models.leaves(named)
        return named if role is Role.BUFFER else ()

    def finish(self) -> None:
        self._meeting.finish()
