"""Puts together the parts that make a run one of two sides, and compares the results that no module call has."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch

from detaudit.ops.rounding import EPSILON_64
from detaudit.record import internals
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import transparent, wrap
from detaudit.record.sides import float64, values
from detaudit.record.sides.calls import ModuleCalls
from detaudit.record.sides.comparer import Comparer, PointContext
from detaudit.record.sides.convolution import Convolutions
from detaudit.record.sides.lines import OwnOps
from detaudit.record.sides.models import Models
from detaudit.record.sides.parts import Part
from detaudit.record.sides.scaling import LossScaling
from detaudit.record.sides.state import CarriedState
from detaudit.record.sides.torch_calls import TorchCalls
from detaudit.record.sides.updates import Updates
from detaudit.record.sides.writers import FileWriters
from detaudit.record.values.host import dense, is_strided
from detaudit.record.watch.names import Names
from detaudit.record.watch.results import Named
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.generator_states import TORCH_BYTES, is_generator_state
from detaudit.trace.sides import LeftOut, ModuleKey, Pinning, Point, PointKind, ReadNumber, SideRun
from detaudit.trace.sites import Site

_UNKNOWN_MODULE = ModuleKey("?", "?")
# An error of this size in float64 is certainly not rounding.
_BEYOND_ANY_NOISE = 1e-3
_GENERATOR_DTYPES = (torch.uint8, torch.uint32, torch.int64, torch.uint64)
# `watch/plain.py` puts many single numbers into one array, under this name.
_SINGLE_NUMBERS = "(numbers)"


class Side:
    """What the recorder sees of `--vary`.

    `calls` listens to the recorder's module calls, `updates` to its optimizers, and `result` to its results.
    """

    def __init__(self, log: EventLog, names: Names, task: SideRun, has_optimizer: Callable[[], bool]) -> None:
        self._log = log
        self._names = names
        self._task = task
        self._has_optimizer = has_optimizer
        self._comparer = Comparer(log, task)
        self.record = self._comparer.record
        self._models = Models(log, names, self.record)
        self._scaling = LossScaling(log, self.record)
        self._state = CarriedState(log, self._comparer, self._models)
        self._writers = FileWriters(log, self.record)
        self.updates = Updates(log, self._comparer, self._models, self._state, self._scaling, self._start_modes)
        self.calls = ModuleCalls(
            log, self._comparer, self._models, self._state, self._start_modes, self._writers.note_sizes
        )
        self._result_counts: Counter[tuple[int, str]] = Counter()
        self._modes = ExitStack()
        self._float64: float64.Float64 | None = None
        self._torch_calls: TorchCalls | None = None

    def install(self, undo: ExitStack) -> None:
        task = self._task
        undo.enter_context(self._modes)
        self._scaling.install(undo)
        if self._log.plan.follows_io:
            self._writers.install(undo)
        if task.ops_in:
            OwnOps(self._log, self._comparer, self.calls).install(undo)
        if task.in_float64 or task.torch_calls:
            internals.keep_fused_paths(undo)
        if task.in_float64:
            wrap(undo, *internals.ENGINE, self._backward)
            # No loop will announce its start, so it is taken to be now.
            if self._log.plan.infers_steps:
                self.begin()

    def begin(self) -> None:
        """Prepare for the program's loop, which is about to start."""
        if self._task.float64_from_start:
            self._start_modes()

    def wants_sample(self, part: Part) -> bool:
        """Note the sample that comes next, and return whether the model is to be run on it.

        The search leaves out the samples that could tell it nothing more.
        """
        task = self._task
        self.calls.pairing.sample = part
        if task.ops_in:
            return any(piece == part.rows.start for _, _, piece in task.ops_in)
        if task.in_float64 and task.pinning is Pinning.HELD:
            errors = (delta.error for delta in self.record.deltas if delta.role and delta.epsilon == EPSILON_64)
            is_settled = max(errors, default=0) > _BEYOND_ANY_NOISE
            return not is_settled
        return True

    def _start_modes(self) -> None:
        """Switch on the function modes that the task asks for, as the first compared step begins."""
        if self._task.in_float64 and self._float64 is None:
            convolutions = Convolutions(self._task, self.record)
            self._float64 = float64.Float64(lambda: bool(self.calls.stack), self._note_float32_op, convolutions)
            float64.switch_on(self._modes, self._float64)
        # This mode goes on top of `Float64`, so that it sees the program's calls as they are.
        if self._task.torch_calls and self._torch_calls is None:
            self._torch_calls = TorchCalls(self._log, self.calls, self._task.torch_calls, self.record)
            self._modes.enter_context(self._torch_calls)

    def _note_float32_op(self, op: str) -> None:
        call = self.calls.innermost
        # Without `layers`, only the outermost model is followed, and the op may be in any module.
        owner = call.owner if call and self._task.layers else _UNKNOWN_MODULE
        self.record.float32_ops[owner] = op

    @transparent
    def _backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Torch takes the function mode off for the length of `backward`, so it is put back.
        with self._float64 or nullcontext():
            return original(*args, **kwargs)

    def result(self, site: Site, tensors: Named, numbers: Named) -> None:
        """Save or compare a result that the recorder has seen."""
        role = Role(site.op)
        is_of_loading = self._log.loads_data or self._log.thread().loading
        if site.pooled or is_of_loading or self._is_compared_elsewhere(role):
            return
        if role is Role.READ and self._log.plan.follows_io and self._task.values is None:
            self._note_number(site, tensors)
        if role is Role.READ and site.incidental:
            # This is a library's own read, or one inside a module. It counts only by what is printed or written of it.
            return
        with self._comparer.own_work():
            named: Named = [*tensors, *numbers]
            if role is Role.SAVED:
                named = self._comparable_in_save(tensors, numbers)
            if named:
                self._compare_result(site, role, named)

    def _is_compared_elsewhere(self, role: Role) -> bool:
        """Return whether `ModuleCalls` compares such results, or `Updates` does, once they are complete."""
        if role is Role.OUTPUT:
            return True
        is_of_an_update = role is Role.PARAMETER or (role is Role.GRADIENT and self._has_optimizer())
        return is_of_an_update and self._log.plan.infers_steps

    def _compare_result(self, site: Site, role: Role, named: Named) -> None:
        comparer = self._comparer
        trains = role not in READ_OR_SAVED
        # Results are paired by their role and count. Reads and saves of one program also go by their line.
        line = ""
        if site.frame and not trains and self._task.same_program:
            line = site.frame.source.strip()
        series = f"{role} {line}"
        self._result_counts[self._log.step, series] += 1
        call = f"{series}#{self._result_counts[self._log.step, series]}"
        if role is Role.GRADIENT and self._scaling.gradients_overflowed(named, self._names.inputs.values()):
            return
        comparer.note_result(role, call, named, trains=trains)
        if not comparer.is_on:
            return
        if (comparer.step, series) in self._task.skipped:
            comparer.leave_out(role, LeftOut.SPLIT, site.where)
            return
        point = Point(comparer.step, PointKind.RESULT, call)
        context = PointContext(point=point, phase=site.phase, role=role, trains=trains, stack=site.stack)
        # The program goes on using some results, so the first side's values are copied into those.
        if role is Role.GRADIENT:
            self._state.compare_in_place(context, named, belong_to=self._models.parameters_with(named))
        elif role is Role.BUFFER:
            self._state.compare_in_place(context, named, belong_to=named)
        elif role in (Role.PARAMETER, Role.ADVERSARIAL):
            self._state.compare_in_place(context, named)
        else:
            comparer.save_or_compare(context, named)

    def _note_number(self, site: Site, named: Named) -> None:
        """Note a single float that a script reads, which helps the auditor to judge what the script prints."""
        callers = [f"{frame.function}:{frame.line}" for frame in site.stack[-2:]]
        line = " ".join([site.where, *callers])
        with self._comparer.own_work():
            for _, tensor in named:
                if values.is_usual(tensor) and tensor.numel() == 1 and tensor.is_floating_point():
                    self.record.numbers.append(ReadNumber(self._log.step, line, float(dense(tensor))))

    def _comparable_in_save(self, tensors: Named, numbers: Named) -> Named:
        """Return the saved tensors and arrays that are to be compared, which leaves out the states of generators.

        Single numbers are left out too. They may be the varied setting, so those of a script are judged in its files.
        """
        arrays = [(name, array) for name, array in numbers if array.dim()]
        if self._log.plan.follows_io:
            arrays = [(name, array) for name, array in arrays if name != _SINGLE_NUMBERS]
        if torch.cuda.is_initialized():
            for generator in torch.cuda.default_generators:
                self.record.gpu_generators.add(bytes(generator.get_state().tolist()))
        comparable = []
        for name, tensor in (*tensors, *arrays):
            if not self._is_generator_state(tensor):
                comparable.append((name, tensor))
            elif self._task.second and self._comparer.is_on:
                self._comparer.leave_out(Role.SAVED, LeftOut.GENERATOR, name)
        return comparable

    def _is_generator_state(self, tensor: torch.Tensor) -> bool:
        if tensor.dtype not in _GENERATOR_DTYPES or not is_strided(tensor) or tensor.numel() > TORCH_BYTES:
            return False
        # The tensor is copied, since `numpy()` forbids resizing the program's tensor ever after.
        return is_generator_state(dense(tensor).clone().numpy(), self.record.gpu_generators)

    def finish(self) -> None:
        self._comparer.finish()
