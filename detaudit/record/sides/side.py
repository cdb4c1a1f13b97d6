"""Puts together the parts that make a run one of two sides, and compares the results that no module call has."""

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
from detaudit.record.sides.lines import OwnOps
from detaudit.record.sides.meeting import Meeting, Named, Spot
from detaudit.record.sides.models import Models
from detaudit.record.sides.parts import Part
from detaudit.record.sides.scaling import LossScaling
from detaudit.record.sides.state import CarriedState
from detaudit.record.sides.trail import Trail
from detaudit.record.sides.writers import FileWriters
from detaudit.record.values.host import dense, is_strided
from detaudit.record.watch.names import Names
from detaudit.rounding import EPSILON_64
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.generator_states import TORCH_BYTES, is_generator_state
from detaudit.trace.sides import LeftOut, ModuleKey, Pinning, Point, PointKind, ReadNumber, SideRun
from detaudit.trace.sites import Site

# The program goes on using these results, so the first side's values are copied into them.
_KEPT_BY_THE_PROGRAM = (Role.GRADIENT, Role.PARAMETER, Role.BUFFER, Role.ADVERSARIAL)
_UNKNOWN = ModuleKey("?", "?")
# An error of this size in float64 is certainly not rounding.
_BEYOND_ANY_NOISE = 1e-3
_OF_STATES = (torch.uint8, torch.uint32, torch.int64, torch.uint64)
# `watch/plain.py` puts many single numbers into one array, under this name.
_SINGLE_NUMBERS = "(numbers)"


class Side:
    """What the recorder sees of `--vary`: it installs the hooks, and takes the results that the recorder finds."""

    def __init__(self, log: EventLog, names: Names, task: SideRun, has_optimizer: Callable[[], bool]) -> None:
        self._log, self._task, self._has_optimizer = log, task, has_optimizer
        self._names = names
        self._meeting = Meeting(log, task)
        self.record = self._meeting.sheet
        self._models = Models(log, names, self.record)
        self.scaling = LossScaling(log, self.record)
        self.state = CarriedState(log, self._meeting, self._models, self.scaling, self._widen)
        self._writers = FileWriters(log, self.record)
        self.calls = Visits(log, self._meeting, self._models, self.state, self._widen, self._writers.setup_ends)
        self._counts: Counter[tuple[int, str]] = Counter()
        self._undo = ExitStack()
        self._mode: wide.Float64 | None = None
        self._trail: Trail | None = None

    def install(self, undo: ExitStack) -> None:
        undo.enter_context(self._undo)
        self.scaling.install(undo)
        if self._log.plan.is_script:
            self._writers.install(undo)
        if self._task.ops_in:
            OwnOps(self._log, self._meeting, self.calls).install(undo)
        if self._task.in_float64 or self._task.torch_calls:
            internals.keep_fused_paths(undo)
        if self._task.in_float64:
            wrap(undo, *internals.ENGINE, self._backward)
            if self._task.float64_from_start and self._log.plan.is_script:
                self._widen()

    def begin(self) -> None:
        """Prepare for the loop of a model or a function, which is about to start."""
        if self._task.float64_from_start:
            self._widen()

    def wants_sample(self, part: Part) -> bool:
        """Note the sample that comes next, and return whether the model is to be run on it.

        The search leaves out the samples that could tell it nothing more.
        """
        self.calls.pairing.sample = part
        if self._task.ops_in:
            return any(piece == part.rows.start for _, _, piece in self._task.ops_in)
        errors = (delta.error for delta in self.record.deltas if delta.role and delta.epsilon == EPSILON_64)
        settled = self._task.in_float64 and max(errors, default=0) > _BEYOND_ANY_NOISE
        return not (settled and self._task.pinning is Pinning.HELD)

    def _widen(self) -> None:
        """Switch on float64 and the noting of calls, if the task asks for them, as the first compared step begins."""
        if self._task.in_float64 and self._mode is None:
            self._mode = wide.Float64(lambda: bool(self.calls.stack), self._stays_narrow)
            wide.switch_on(self._undo, self._mode)
        # This mode goes on top of `Float64`, so that it sees the program's calls as they are.
        if self._task.torch_calls and self._trail is None:
            self._trail = self._undo.enter_context(Trail(self._log, self.calls, self._task.torch_calls, self.record))

    def _stays_narrow(self, op: str) -> None:
        # Without `layers`, only the outermost model is followed.
        known = self.calls.stack and self._task.layers
        self.record.float32_ops[self.calls.stack[-1].blame["owner"] if known else _UNKNOWN] = op

    @transparent
    def _backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Torch takes the function mode off for the length of `backward`, so it is put back.
        with self._mode or nullcontext():
            return original(*args, **kwargs)

    def result(self, site: Site, named: Named, numbers: Named) -> None:
        """Keep or compare a result that the recorder has seen. `Visits` does that for the outputs of models."""
        role, meeting, plan = Role(site.op), self._meeting, self._log.plan
        if role is Role.OUTPUT or site.pooled or self._log.loads_data or self._log.thread().loading:
            return
        if plan.is_script and (role is Role.PARAMETER or (role is Role.GRADIENT and self._has_optimizer())):
            # `CarriedState` compares these at the update, where they are complete.
            return
        if role is Role.READ and plan.is_script and self._task.values is None:
            self._note_number(site, named)
        if role is Role.READ and site.incidental:
            # This is a library's own read, or one inside a module. It counts only by what is printed or written of it.
            return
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
            point = Point(meeting.step, PointKind.RESULT, call)
            spot = Spot(point=point, phase=site.phase, role=role, trains=trains, stack=site.stack)
            if role in _KEPT_BY_THE_PROGRAM:
                self.state.meet_in_place(spot, named, held_by=self._held_by(role, named))
            else:
                meeting.meet(spot, named)

    def _note_number(self, site: Site, named: Named) -> None:
        """Note a single float that a script reads, which helps the auditor to judge what the script prints."""
        line = " ".join([site.where, *(f"{frame.function}:{frame.line}" for frame in site.stack[-2:])])
        with self._meeting.aside():
            for _, tensor in named:
                if values.is_usual(tensor) and tensor.numel() == 1 and tensor.is_floating_point():
                    self.record.numbers.append(ReadNumber(self._log.step, line, float(dense(tensor))))

    def _saved(self, tensors: Named, numbers: Named) -> Named:
        """Return the saved tensors and arrays that are to be compared, which leaves out the states of generators.

        Single numbers are left out too. They may be the varied setting, so those of a script are judged in its files.
        """
        arrays = [(name, each) for name, each in numbers if each.dim()]
        if self._log.plan.is_script:
            arrays = [(name, each) for name, each in arrays if name != _SINGLE_NUMBERS]
        if torch.cuda.is_initialized():
            self.record.gpu_generators |= {bytes(each.get_state().tolist()) for each in torch.cuda.default_generators}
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
        # The tensor is copied, since `numpy()` forbids resizing the program's tensor ever after.
        return is_generator_state(dense(tensor).clone().numpy(), self.record.gpu_generators)

    def _held_by(self, role: Role, named: Named) -> Named:
        if role is Role.GRADIENT:
            return self._models.leaves(named)
        return named if role is Role.BUFFER else ()

    def finish(self) -> None:
        self._meeting.finish()
