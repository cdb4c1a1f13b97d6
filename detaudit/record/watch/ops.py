"""Records every op that the dispatcher runs."""

import sys
from collections.abc import Callable
from dataclasses import asdict
from threading import get_ident
from types import FrameType
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.forecast.judge import forecast, may_race
from detaudit.record.internals import compiling, storage_id
from detaudit.record.intervene import provoke
from detaudit.record.intervene.pins import Pins
from detaudit.record.intervene.repro import write_repro
from detaudit.record.log.event_log import EventLog, Mark, ThreadState
from detaudit.record.random.torch_generators import TorchGenerators
from detaudit.record.signatures import Category, Signature, fingerprint, signature, sort, tensors_in
from detaudit.record.values.fingerprints import Fingerprints, digest
from detaudit.record.values.store import Store
from detaudit.record.watch.attribution import Attribution
from detaudit.record.watch.placement import Placement
from detaudit.record.watch.reads import TensorReads
from detaudit.tensors import label
from detaudit.trace.events import STORAGE, Kind
from detaudit.trace.plan import OUTPUTS, Depth

CALLS_TO_FORECAST = 32
_SIGNATURES: dict[int, Signature] = {}
_OP, _VIEW = Kind.OP, Category.VIEW  # looking a member up takes longer than much of the rest
_NO_KWARGS: dict[str, Any] = {}
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class OpMode(internals.Mode):
    """One for each lane. Autograd carries it over to its device threads."""

    def __init__(self, ops: "Ops", thread: ThreadState) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._ops, self._thread, self._ident = ops, thread, get_ident()
        self._view = ops.attribution.view
        self._recording = ops.log.plan.depth is Depth.OPS

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        op, thread = _SIGNATURES.get(id(func)) or _SIGNATURES.setdefault(id(func), signature(func)), self._thread
        kwargs = kwargs or _NO_KWARGS
        if thread.team and get_ident() != self._ident:
            thread = thread.of_this_thread()
        if types and internals.is_distributed(types):
            return NotImplemented  # so that its local ops and its collectives come here one by one
        if op.ignored or thread.paused or (op.simple and not op.watched and not self._recording) or compiling():
            return op.call(*args, **kwargs)
        frame = sys._getframe().f_back
        if not types and self._recording:
            if op.simple:
                return self._ops.record_simple(op, thread, frame, args, kwargs)
            if op.category is _VIEW and not op.split:
                self._view(op.name, thread, frame)
                return op.call(*args, **kwargs)
        if internals.faking():
            return op.call(*args, **kwargs)
        if op.simple and self._recording:
            return self._ops.record_simple(op, thread, frame, args, kwargs)
        if op.split and not types and not any(tensor.is_nested for tensor in tensors_in(args)):
            internals.push_mode(self)
            try:
                return op.split(*args, **kwargs)
            finally:
                internals.remove_mode(self)
        return (self._ops.record if self._recording else self._ops.only_provoke)(op, thread, frame, args, kwargs)


class Ops:
    def __init__(
        self,
        log: EventLog,
        fingerprints: Fingerprints,
        store: Store,
        pins: Pins,
        attribution: Attribution,
        reads: TensorReads,
        generators: TorchGenerators,
        placement: Placement,
    ) -> None:
        self.log, self._plan = log, log.plan
        self._fingerprints, self._store, self._pins = fingerprints, store, pins
        self.attribution, self._reads, self._generators = attribution, reads, generators
        self._placement = placement
        self._predicted: set[tuple[Mark, bool]] = set()
        self._examined: set[Mark] = set()
        provokes = self._plan.provoke and self._plan.run > 0
        self._calls_to_provoke = provoke.CALLS_TO_PROVOKE if provokes else 0
        self._calls_to_judge = CALLS_TO_FORECAST if self._plan.forecast else self._calls_to_provoke
        self.repeater = provoke.Repeater()
        self._handlers: dict[Category, Callable[[Signature, ThreadState, FrameType | None, Args, Kwargs], Any]] = {
            Category.COMPUTE: self._compute,
            Category.EMPTY: self._empty,
            Category.ENTRY: self._entry,
            Category.ADOPT: self._adopt,
            Category.READ: self._read,
            Category.COLLECTIVE: self._collective,
        }

    def record_simple(
        self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs
    ) -> Any:
        """As `_compute`, with nothing that most ops do not need."""
        mark = self.attribution.op(_OP, op.name, thread, frame)
        if mark.pin or mark.slots or (op.watched and mark.seen < self._calls_to_judge) or self._placement.active:
            return self._compute(op, thread, frame, args, kwargs)
        tensors: list[torch.Tensor] = []
        constants: list[object] = []
        sort((*args, *kwargs.values()) if kwargs else args, tensors, constants)
        of_all = self._fingerprints.of_all
        inputs = of_all(tensors)
        result = op.call(*args, **kwargs)
        outputs = of_all((result,) if type(result) is torch.Tensor else tensors_in((result,)))
        self.log.emit(mark, fingerprint(constants), inputs, outputs)
        return result

    def record(self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        if op.category is Category.VIEW:
            self.attribution.view(op.name, thread, frame)
            return op.call(*args, **kwargs)
        if op.category is Category.COMPUTE and op.builtin and not op.random:
            return self._compute(op, thread, frame, args, kwargs)
        thread.paused += 1
        try:
            return self._handlers[op.category](op, thread, frame, args, kwargs)
        finally:
            thread.paused -= 1

    def only_provoke(
        self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs
    ) -> Any:
        """At the depth of layers nothing is recorded here; a fault that is brought out shows in the results."""
        if op.category is Category.EMPTY:
            return self._allocate(op, args, kwargs, held=False)[0]
        if not op.watched:
            return op.call(*args, **kwargs)
        node = internals.current_node()
        mark = self.log.mark(Kind.OP, op.name, thread.phase, thread, frame)
        # Backward ops all have the same Python stack; their shapes tell them apart.
        mark = self.log.vary(mark, names=_labels(tensors_in(args))) if node else mark
        call = self._judge(op, mark, thread, args, kwargs, on_cpu=False)
        result = op.call(*args, **kwargs)
        if call:
            self._provoke(mark, call, op.outputs(result, op.written_by(args, kwargs)))
        return result

    def _compute(self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        mark = self.attribution.op(Kind.OP, op.name, thread, frame)
        tensors, constants = op.read(args, kwargs)
        if mark.slots:
            self._paused(thread, self._pins.in_place, mark, thread.scope, tensors)
        inputs = self._fingerprints.of_all(tensors)
        on_cpu = self._placement.active and self._placement.runs_on_cpu(op, mark, thread, tensors, kwargs)
        racy = self._judge(op, mark, thread, args, kwargs, on_cpu) if op.watched else None
        call = racy or (provoke.RepeatableCall(op, args, kwargs) if mark.pin and op.parameters else None)
        draw = self._generators.before(mark, args, kwargs) if op.random else None

        result = op.call(*args, **kwargs)

        written = op.written_by(args, kwargs) if op.written else []
        made = op.outputs(result, written)
        states = self._generators.after(draw, thread) if draw else None
        if states:
            mark = states.mark
            inputs.append(states.before)
        elif racy:
            self._provoke(mark, racy, made)
        if on_cpu:
            self._placement.keep(thread, made)
        if mark.pin or mark.slots:
            result, made = self._paused(thread, self.hold, mark, thread, constants, inputs, result, made, call)
        outputs = self._fingerprints.of_all(made)
        for index, tensor in enumerate(written):
            if _is_part(tensor):
                outputs[index] += (1,)
            else:
                self._reads.unwritten.written(outputs[index][STORAGE])
        if states:
            outputs.append(states.after)
        self.log.emit(mark, constants, inputs, outputs)
        return result

    def hold(
        self,
        mark: Mark,
        thread: ThreadState,
        constants: int,
        inputs: list[Any],
        result: Any,
        made: list[torch.Tensor],
        call: provoke.RepeatableCall | None = None,
    ) -> tuple[Any, list[torch.Tensor]]:
        """Pin what an op made, if the plan says so. Returns the result and the tensors as they now are."""
        if OUTPUTS in mark.slots:
            key = self._pins.key_for_turn(mark, OUTPUTS, thread.scope, inputs)
        elif mark.pin:
            key = self._pins.key_for_inputs(mark, constants, inputs)
        else:
            return result, made
        # Writing over a tensor made from an array would change the user's array.
        swaps = self._pins.pin(mark, key, made, replace=mark.site.kind is Kind.ENTRY)
        if swaps is None:
            return result, made
        if call and mark not in self._examined:
            self._examine(mark, call)
        return _swapped(result, swaps), [swaps.get(id(tensor), tensor) for tensor in made]

    def _provoke(self, mark: Mark, call: provoke.RepeatableCall, outputs: list[torch.Tensor]) -> None:
        self.log.writer.note("provoked", site=mark.number, varied=self.repeater.prefer_other(call.again, outputs))

    def _examine(self, mark: Mark, call: provoke.RepeatableCall) -> None:
        """A pinned op has just differed: does it also differ within this process?"""
        self._examined.add(mark)
        if call.signature.builtin and not mark.site.random:
            steady = self.repeater.other_outcome(call.again, call.again()) is None
            self.log.writer.note("repeated", site=mark.number, steady=steady)
        if row := may_race(call.signature.name, call.signature.func, call.args, call.kwargs):
            self.log.writer.note("known", site=mark.number, row=row.id)
        key = digest(mark.site.place)
        if self._plan.repro and not self._store.path(key).exists():
            write_repro(self._store, key, call)
            self.log.writer.note("repro", site=mark.number, path=str(self._store.path(key)))

    def _judge(
        self, op: Signature, mark: Mark, thread: ThreadState, args: Args, kwargs: Kwargs, on_cpu: bool
    ) -> provoke.RepeatableCall | None:
        """Look the call up in the table of known ops. Returns it if it is worth repeating."""
        mark.seen += 1
        if internals.capturing():
            return None
        if self._plan.forecast and mark.seen <= CALLS_TO_FORECAST and (mark, True) not in self._predicted:
            # Where the program uses a real GPU, its ops are already where they belong.
            stays = on_cpu or thread.loading or self._fingerprints.devices()
            skip = stays and all(tensor.is_cpu for tensor in tensors_in(args))
            prediction = None if skip else self._paused(thread, forecast, op.name, op.func, args, kwargs)
            if prediction and (mark, prediction.certain) not in self._predicted:
                self._predicted.add((mark, prediction.certain))
                details = {"step": self.log.step, "arguments": _labels(tensors_in(args))}
                self.log.writer.note("prediction", site=mark.number, **details, **asdict(prediction))
        wanted = mark.seen <= self._calls_to_provoke
        if wanted and not (op.random and op.builtin) and self._paused(thread, may_race, op.name, op.func, args, kwargs):
            return provoke.RepeatableCall(op, args, kwargs)
        return None

    def _allocate(self, op: Signature, args: Args, kwargs: Kwargs, held: bool) -> tuple[Any, provoke.Fill | None]:
        had_memory = op.written and args[0].untyped_storage().nbytes() > 0
        tensor = op.call(*args, **kwargs)
        value = 0 if held else provoke.filler(tensor, self._plan.run, self._plan.filler)
        filled = (held or self._plan.provoke) and not had_memory and provoke.fill(tensor, value)
        return tensor, value if filled else None

    def _empty(self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        mark = self.attribution.op(Kind.EMPTY, op.name, thread, frame)
        tensor, value = self._allocate(op, args, kwargs, held=mark.fill)
        if value is not None:
            self._reads.unwritten.add(tensor, value)
            self.log.emit(mark, 0, [], [(digest(value), storage_id(tensor), self._fingerprints.form(tensor), 0)])
        elif not op.written:
            self.log.emit(mark, 0, [], [self._fingerprints.of(tensor)])
        return tensor

    def _entry(self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        mark = self.attribution.op(Kind.ENTRY, op.name, thread, frame)
        tensor = op.call(*args, **kwargs)
        tensor, _ = self.hold(mark, thread, 0, [], tensor, [tensor])
        self.log.emit(mark, 0, [], [self._fingerprints.of(tensor)])
        return tensor

    def _adopt(self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        tensor = op.call(*args, **kwargs)
        self.log.emit(self.attribution.op(Kind.ADOPT, op.name, thread, frame), 0, [], _unread([tensor]))
        return tensor

    def _read(self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        self._reads.read(args[0], "item", thread, frame)
        return op.call(*args, **kwargs)

    def _collective(
        self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs
    ) -> Any:
        """It returns before it has finished, so what it writes is fingerprinted only when that is used."""
        mark = self.attribution.op(Kind.COLLECTIVE, op.name, thread, frame)
        tensors = tensors_in(args)
        sent = (
            []
            if op.name.endswith(internals.ON_UNFINISHED)
            else tensors_in(v for n, v in op.named(args, kwargs) if "out" not in n)
        )
        inputs = [self._fingerprints.of(tensor) for tensor in sent]
        result = op.call(*args, **kwargs)
        self.log.emit(mark, 0, inputs, _unread(tensors + tensors_in([result])))
        return result

    @staticmethod
    def _paused(thread: ThreadState, function: Callable[..., Any], *args: Any) -> Any:
        thread.paused += 1
        try:
            return function(*args)
        finally:
            thread.paused -= 1


def _labels(tensors: list[torch.Tensor]) -> tuple[str, ...]:
    return tuple("nested" if tensor.is_nested else label(tensor.dtype, tensor.shape) for tensor in tensors[:8])


def _unread(tensors: list[torch.Tensor]) -> list[tuple[int, ...]]:
    return [(0, storage_id(tensor), 0, 0) for tensor in tensors if tensor.layout is torch.strided]


def _is_part(tensor: torch.Tensor) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    return bool(tensor.nbytes < tensor.untyped_storage().nbytes())


def _swapped(result: Any, swaps: dict[int, torch.Tensor]) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(_swapped(item, swaps) for item in result)
    return swaps.get(id(result), result)
