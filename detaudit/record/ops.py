"""Records every op that the dispatcher runs."""

import sys
from collections.abc import Callable
from dataclasses import asdict
from threading import get_ident
from types import FrameType
from typing import Any

import torch

from detaudit.record import internals, provoke
from detaudit.record.attribution import Attribution
from detaudit.record.escapes import Escapes
from detaudit.record.fingerprints import Fingerprints, digest
from detaudit.record.internals import compiling, storage_id
from detaudit.record.journal import Journal, Lane, Mark
from detaudit.record.judge import forecast, may_race
from detaudit.record.pins import Pins
from detaudit.record.placement import Placement
from detaudit.record.plan import OUTPUTS, Depth
from detaudit.record.repro import write_repro
from detaudit.record.signatures import Category, Signature, fingerprint, signature, sort, tensors_in
from detaudit.record.store import Store
from detaudit.record.torch_generators import TorchGenerators
from detaudit.tensors import label
from detaudit.trace.events import STORAGE, Kind

CALLS_TO_FORECAST = 32
_SIGNATURES: dict[int, Signature] = {}
_OP, _VIEW = Kind.OP, Category.VIEW  # looking a member up takes longer than much of the rest
_NO_KWARGS: dict[str, Any] = {}
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class OpMode(internals.Mode):
    """One for each lane. Autograd carries it over to its device threads."""

    def __init__(self, ops: "Ops", lane: Lane) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._ops, self._lane, self._thread = ops, lane, get_ident()
        self._view = ops.attribution.view
        self._recording = ops.journal.plan.depth is Depth.OPS

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        op, lane = _SIGNATURES.get(id(func)) or _SIGNATURES.setdefault(id(func), signature(func)), self._lane
        kwargs = kwargs or _NO_KWARGS
        if lane.team and get_ident() != self._thread:
            lane = lane.of_this_thread()
        if types and internals.is_distributed(types):
            return NotImplemented  # so that its local ops and its collectives come here one by one
        if op.ignored or lane.quiet or (op.simple and not op.watched and not self._recording) or compiling():
            return op.call(*args, **kwargs)
        frame = sys._getframe().f_back
        if not types and self._recording:
            if op.simple:
                return self._ops.record_simple(op, lane, frame, args, kwargs)
            if op.category is _VIEW and not op.split:
                self._view(op.name, lane, frame)
                return op.call(*args, **kwargs)
        if internals.faking():
            return op.call(*args, **kwargs)
        if op.simple and self._recording:
            return self._ops.record_simple(op, lane, frame, args, kwargs)
        if op.split and not types and not any(tensor.is_nested for tensor in tensors_in(args)):
            internals.push_mode(self)
            try:
                return op.split(*args, **kwargs)
            finally:
                internals.remove_mode(self)
        return (self._ops.record if self._recording else self._ops.only_provoke)(op, lane, frame, args, kwargs)


class Ops:
    def __init__(
        self,
        journal: Journal,
        fingerprints: Fingerprints,
        store: Store,
        pins: Pins,
        attribution: Attribution,
        escapes: Escapes,
        generators: TorchGenerators,
        placement: Placement,
    ) -> None:
        self.journal, self._plan = journal, journal.plan
        self._fingerprints, self._store, self._pins = fingerprints, store, pins
        self.attribution, self._escapes, self._generators = attribution, escapes, generators
        self._placement = placement
        self._predicted: set[tuple[Mark, bool]] = set()
        self._examined: set[Mark] = set()
        provokes = self._plan.provoke and self._plan.run > 0
        self._calls_to_provoke = provoke.CALLS_TO_PROVOKE if provokes else 0
        self._calls_to_judge = CALLS_TO_FORECAST if self._plan.forecast else self._calls_to_provoke
        self.repeater = provoke.Repeater()
        self._handlers: dict[Category, Callable[[Signature, Lane, FrameType | None, Args, Kwargs], Any]] = {
            Category.COMPUTE: self._compute,
            Category.EMPTY: self._empty,
            Category.ENTRY: self._entry,
            Category.ADOPT: self._adopt,
            Category.READ: self._read,
            Category.COLLECTIVE: self._collective,
        }

    def record_simple(self, op: Signature, lane: Lane, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        """As `_compute`, with nothing that most ops do not need."""
        mark = self.attribution.op(_OP, op.name, lane, frame)
        if mark.pin or mark.slots or (op.watched and mark.seen < self._calls_to_judge) or self._placement.active:
            return self._compute(op, lane, frame, args, kwargs)
        tensors: list[torch.Tensor] = []
        constants: list[object] = []
        sort((*args, *kwargs.values()) if kwargs else args, tensors, constants)
        of_all = self._fingerprints.of_all
        inputs = of_all(tensors)
        result = op.call(*args, **kwargs)
        outputs = of_all((result,) if type(result) is torch.Tensor else tensors_in((result,)))
        self.journal.emit(mark, fingerprint(constants), inputs, outputs)
        return result

    def record(self, op: Signature, lane: Lane, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        if op.category is Category.VIEW:
            self.attribution.view(op.name, lane, frame)
            return op.call(*args, **kwargs)
        if op.category is Category.COMPUTE and op.builtin and not op.random:
            return self._compute(op, lane, frame, args, kwargs)
        lane.quiet += 1
        try:
            return self._handlers[op.category](op, lane, frame, args, kwargs)
        finally:
            lane.quiet -= 1

    def only_provoke(self, op: Signature, lane: Lane, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        """At the depth of layers nothing is recorded here; a fault that is brought out shows in the results."""
        if op.category is Category.EMPTY:
            return self._allocate(op, args, kwargs, held=False)[0]
        if not op.watched:
            return op.call(*args, **kwargs)
        node = internals.current_node()
        mark = self.journal.mark(Kind.OP, op.name, lane.phase, lane, frame)
        # Backward ops all have the same Python stack; their shapes tell them apart.
        mark = self.journal.vary(mark, names=_labels(tensors_in(args))) if node else mark
        call = self._judge(op, mark, lane, args, kwargs, on_cpu=False)
        result = op.call(*args, **kwargs)
        if call:
            self._provoke(mark, call, op.outputs(result, op.written_by(args, kwargs)))
        return result

    def _compute(self, op: Signature, lane: Lane, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        mark = self.attribution.op(Kind.OP, op.name, lane, frame)
        tensors, constants = op.read(args, kwargs)
        if mark.slots:
            self._quietly(lane, self._pins.in_place, mark, lane.scope, tensors)
        inputs = self._fingerprints.of_all(tensors)
        on_cpu = self._placement.active and self._placement.runs_on_cpu(op, mark, lane, tensors, kwargs)
        racy = self._judge(op, mark, lane, args, kwargs, on_cpu) if op.watched else None
        call = racy or (provoke.Call(op, args, kwargs) if mark.pin and op.parameters else None)
        draw = self._generators.before(mark, args, kwargs) if op.random else None

        result = op.call(*args, **kwargs)

        written = op.written_by(args, kwargs) if op.written else []
        made = op.outputs(result, written)
        states = self._generators.after(draw, lane) if draw else None
        if states:
            mark = states.mark
            inputs.append(states.before)
        elif racy:
            self._provoke(mark, racy, made)
        if on_cpu:
            self._placement.keep(lane, made)
        if mark.pin or mark.slots:
            result, made = self._quietly(lane, self.hold, mark, lane, constants, inputs, result, made, call)
        outputs = self._fingerprints.of_all(made)
        for index, tensor in enumerate(written):
            if _is_part(tensor):
                outputs[index] += (1,)
            else:
                self._escapes.unwritten.written(outputs[index][STORAGE])
        if states:
            outputs.append(states.after)
        self.journal.emit(mark, constants, inputs, outputs)
        return result

    def hold(
        self,
        mark: Mark,
        lane: Lane,
        constants: int,
        inputs: list[Any],
        result: Any,
        made: list[torch.Tensor],
        call: provoke.Call | None = None,
    ) -> tuple[Any, list[torch.Tensor]]:
        """Pin what an op made, if the plan says so. Returns the result and the tensors as they now are."""
        if OUTPUTS in mark.slots:
            key = self._pins.key_for_turn(mark, OUTPUTS, lane.scope, inputs)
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

    def _provoke(self, mark: Mark, call: provoke.Call, outputs: list[torch.Tensor]) -> None:
        self.journal.writer.note("provoked", site=mark.number, varied=self.repeater.prefer_other(call.again, outputs))

    def _examine(self, mark: Mark, call: provoke.Call) -> None:
        """A pinned op has just differed: does it also differ within this process?"""
        self._examined.add(mark)
        if call.signature.builtin and not mark.site.random:
            steady = self.repeater.other_outcome(call.again, call.again()) is None
            self.journal.writer.note("repeated", site=mark.number, steady=steady)
        if row := may_race(call.signature.name, call.signature.func, call.args, call.kwargs):
            self.journal.writer.note("known", site=mark.number, row=row.id)
        key = digest(mark.site.place)
        if self._plan.repro and not self._store.path(key).exists():
            write_repro(self._store, key, call)
            self.journal.writer.note("repro", site=mark.number, path=str(self._store.path(key)))

    def _judge(
        self, op: Signature, mark: Mark, lane: Lane, args: Args, kwargs: Kwargs, on_cpu: bool
    ) -> provoke.Call | None:
        """Look the call up in the table of known ops. Returns it if it is worth repeating."""
        mark.seen += 1
        if internals.capturing():
            return None
        if self._plan.forecast and mark.seen <= CALLS_TO_FORECAST and (mark, True) not in self._predicted:
            # Where the program uses a real GPU, its ops are already where they belong.
            stays = on_cpu or lane.loading or self._fingerprints.devices()
            skip = stays and all(tensor.is_cpu for tensor in tensors_in(args))
            prediction = None if skip else self._quietly(lane, forecast, op.name, op.func, args, kwargs)
            if prediction and (mark, prediction.certain) not in self._predicted:
                self._predicted.add((mark, prediction.certain))
                details = {"step": self.journal.step, "arguments": _labels(tensors_in(args))}
                self.journal.writer.note("prediction", site=mark.number, **details, **asdict(prediction))
        wanted = mark.seen <= self._calls_to_provoke
        if wanted and not (op.random and op.builtin) and self._quietly(lane, may_race, op.name, op.func, args, kwargs):
            return provoke.Call(op, args, kwargs)
        return None

    def _allocate(self, op: Signature, args: Args, kwargs: Kwargs, held: bool) -> tuple[Any, provoke.Fill | None]:
        had_memory = op.written and args[0].untyped_storage().nbytes() > 0
        tensor = op.call(*args, **kwargs)
        value = 0 if held else provoke.filler(tensor, self._plan.run, self._plan.filler)
        filled = (held or self._plan.provoke) and not had_memory and provoke.fill(tensor, value)
        return tensor, value if filled else None

    def _empty(self, op: Signature, lane: Lane, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        mark = self.attribution.op(Kind.EMPTY, op.name, lane, frame)
        tensor, value = self._allocate(op, args, kwargs, held=mark.fill)
        if value is not None:
            self._escapes.unwritten.add(tensor, value)
            self.journal.emit(mark, 0, [], [(digest(value), storage_id(tensor), self._fingerprints.form(tensor), 0)])
        elif not op.written:
            self.journal.emit(mark, 0, [], [self._fingerprints.of(tensor)])
        return tensor

    def _entry(self, op: Signature, lane: Lane, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        mark = self.attribution.op(Kind.ENTRY, op.name, lane, frame)
        tensor = op.call(*args, **kwargs)
        tensor, _ = self.hold(mark, lane, 0, [], tensor, [tensor])
        self.journal.emit(mark, 0, [], [self._fingerprints.of(tensor)])
        return tensor

    def _adopt(self, op: Signature, lane: Lane, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        tensor = op.call(*args, **kwargs)
        self.journal.emit(self.attribution.op(Kind.ADOPT, op.name, lane, frame), 0, [], _unread([tensor]))
        return tensor

    def _read(self, op: Signature, lane: Lane, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        self._escapes.read(args[0], "item", lane, frame)
        return op.call(*args, **kwargs)

    def _collective(self, op: Signature, lane: Lane, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        """It returns before it has finished, so what it writes is fingerprinted only when that is used."""
        mark = self.attribution.op(Kind.COLLECTIVE, op.name, lane, frame)
        tensors = tensors_in(args)
        sent = (
            []
            if op.name.endswith(internals.ON_UNFINISHED)
            else tensors_in(v for n, v in op.named(args, kwargs) if "out" not in n)
        )
        inputs = [self._fingerprints.of(tensor) for tensor in sent]
        result = op.call(*args, **kwargs)
        self.journal.emit(mark, 0, inputs, _unread(tensors + tensors_in([result])))
        return result

    @staticmethod
    def _quietly(lane: Lane, function: Callable[..., Any], *args: Any) -> Any:
        lane.quiet += 1
        try:
            return function(*args)
        finally:
            lane.quiet -= 1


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
