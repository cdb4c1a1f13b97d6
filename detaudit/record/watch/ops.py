"""Records every op that the dispatcher runs: hashes its inputs, runs it, applies holds, and hashes its outputs."""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from types import FrameType
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.device.streams import Streams
from detaudit.record.device.uses import Work
from detaudit.record.forecast.judge import forecast, may_race
from detaudit.record.internals import storage_id
from detaudit.record.intervene import provoke
from detaudit.record.intervene.outcomes import Outcomes
from detaudit.record.intervene.pins import Pins
from detaudit.record.intervene.repro import write_repro
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.patching import pass_on
from detaudit.record.random.torch_generators import TorchGenerators, generator_of, given_generator
from detaudit.record.signatures import Category, Signature, tensors_in
from detaudit.record.values.adoptions import Adoptions
from detaudit.record.values.fingerprints import Fingerprints, are_plain, digest
from detaudit.record.values.opaque import OpaqueMemory
from detaudit.record.values.store import Store
from detaudit.record.watch.attribution import Attribution
from detaudit.record.watch.placement import Placement
from detaudit.record.watch.races import Races
from detaudit.record.watch.reads import TensorReads
from detaudit.tensors import label
from detaudit.trace.events import IS_PARTIAL, STORAGE, unread_value
from detaudit.trace.notes import Overwritten, Predicted, Provoked, Recognised, Repeated, ReproSaved
from detaudit.trace.plan import OUTPUTS, ForecastRun, RecordRun, SearchRun
from detaudit.trace.sites import Kind

CALLS_TO_FORECAST = 32
# Looking up a member takes longer than much of the rest.
_OP, _TENSOR = Kind.OP, torch.Tensor
_FREE = nullcontext()
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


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
        streams: Streams,
        races: Races,
        collective: Callable[[Signature, LoggedSite, FrameType | None, Args, Kwargs], Any],
    ) -> None:
        self.log, self._plan = log, log.plan
        self._fingerprints, self._store, self._pins = fingerprints, store, pins
        self.attribution, self._reads, self._generators = attribution, reads, generators
        self._record_collective = collective
        self._placement, self.streams, self.races = placement, streams, races
        self._predicted: set[tuple[LoggedSite, bool]] = set()
        self._examined: set[LoggedSite] = set()
        # This counts the calls that were looked up in the table of known ops.
        self._judged: Counter[LoggedSite] = Counter()
        self._forecasts = isinstance(self._plan.kind, ForecastRun)
        # Ops are not repeated in the first run, since the others are compared with it.
        self.provokes = self._plan.provoke and log.run.number > 0
        self._calls_to_provoke = provoke.CALLS_TO_PROVOKE if self.provokes else 0
        self._calls_to_judge = CALLS_TO_FORECAST if self._forecasts else self._calls_to_provoke
        self.repeater = provoke.Repeater()
        self.outcomes = Outcomes(log, fingerprints, store, self.repeater)
        self.opaque = OpaqueMemory()
        self._adoptions = Adoptions()
        self._handlers: dict[Category, Callable[[Signature, ThreadState, FrameType | None, Args, Kwargs], Any]] = {
            Category.COMPUTE: self.compute,
            Category.EMPTY: self._empty,
            Category.ENTRY: self._entry,
            Category.ADOPT: self._adopt,
            Category.READ: self._read,
            Category.COLLECTIVE: self._collective,
        }

    def record(self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        if op.category is Category.VIEW:
            self.attribution.view(op.name, thread, frame)
            return pass_on(op.call, args, kwargs)
        if op.category is Category.COMPUTE and op.builtin and not op.random:
            return self.compute(op, thread, frame, args, kwargs)
        thread.paused += 1
        try:
            with self._generators.turn if op.random and op.builtin else _FREE:
                return self._handlers[op.category](op, thread, frame, args, kwargs)
        finally:
            thread.paused -= 1

    def only_provoke(
        self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs
    ) -> Any:
        """Run an op without recording it. A fault that provoking brings out will show in the results."""
        if op.category is Category.EMPTY:
            return self._allocate(op, args, kwargs, held=False)[0]
        if self.streams.backend and (
            op.category is Category.COLLECTIVE or (op.copies and op.argument("non_blocking", args, kwargs))
        ):
            self.streams.several = True
        if not op.watched:
            return pass_on(op.call, args, kwargs)
        node = internals.current_node()
        site = self.log.site(Kind.OP, op.name, thread.phase, thread, frame)
        # Backward ops all have the same Python stack; their shapes tell them apart.
        site = self.log.vary(site, names=_labels(tensors_in(args))) if node else site
        call = self._judge(op, site, thread, args, kwargs, on_cpu=False)
        result = pass_on(op.call, args, kwargs)
        if call:
            self._provoke(site, call, op.outputs(result, op.written_by(args, kwargs)))
        return result

    def compute(self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        """Record an op that computes values. This is the hot path, so each rare case costs other ops only one test."""
        site = self.attribution.op(_OP, op.name, thread, frame)
        tensors, constants = op.read(args, kwargs)
        written = op.written_by(args, kwargs) if op.written else []
        fingerprints, work = self._fingerprints, None
        if self.streams.backend:
            work = self.races.before(site, tensors, written, kwargs.get("device"), op.copies)
        if awaited := fingerprints.awaited:
            awaited.before_op(site, tensors, written)
        if site.slots:
            self._paused(thread, self._pins.in_place, site, thread.scope, tensors)
        if firsts := self._reads.unwritten.firsts:
            for tensor in tensors:
                if _is_strided(tensor) and storage_id(tensor) in firsts:
                    self._paused(thread, self._note_if_overwritten, tensor)
        later = work and self._inputs_will_stay(op, site, tensors)
        inputs = [] if later else fingerprints.of_all(tensors)
        if op.opaque:
            inputs += self.opaque.read(op, args, kwargs)
        on_cpu = self._placement.active and self._placement.runs_on_cpu(op, site, thread, tensors, kwargs)
        judged = op.watched and self._judged.get(site, 0) < self._calls_to_judge
        # This comes before the call is judged, since a hold may seed the generator.
        draw = self._generators.before(site, args, kwargs) if op.random else None
        call = racy = self._judge(op, site, thread, args, kwargs, on_cpu) if judged else None
        if site.pin and not racy and op.parameters and not internals.capturing():
            call = provoke.RepeatableCall(op, args, kwargs)

        result = pass_on(op.call, args, kwargs)

        if draw and frame:
            self._generators.force(draw, op, frame, args, kwargs, result)
        made = [result] if type(result) is _TENSOR and not (written or op.scratch) else op.outputs(result, written)
        if work:
            if work in self.streams.delayed and not written:
                result, made = self._paused(thread, self._without_old_values, op, work, tensors, result, made)
            self.races.after(work, made, tensors, op.copies)
            if op.random and (capture := self.streams.capturing()) and op.may_draw(args, kwargs):
                capture.draws.append((site, given_generator(args, kwargs)))
        states = self._generators.after(draw, thread) if draw else None
        if states:
            site = states.site
            inputs.append(states.before)
        # What a custom op has drawn cannot be drawn again.
        if racy and (op.builtin or not states):
            self._provoke(site, racy, made)
        if on_cpu:
            self._placement.keep(thread, made)
        if site.pin or site.slots:
            result, made = self._paused(thread, self.hold, site, thread, constants, inputs, result, made, call)
        # Inputs and outputs share one launch of the hash kernel.
        if later:
            values = fingerprints.of_all(tensors + made)
            inputs, outputs = values[: len(tensors)], values[len(tensors) :]
        else:
            outputs = fingerprints.of_all(made)
        if written:
            self._note_writes(written, outputs)
        elif op.clones and _is_strided(source := tensors[0]) and not source.is_nested and source.numel():
            self._reads.unwritten.copied(source, result)
        if op.scratch:
            self.opaque.returned(op, result)
        if op.opaque:
            outputs[:0] = self.opaque.written(op, args, kwargs, result, constants)
        if states:
            outputs.append(states.after)
        self.log.emit(site, constants, inputs, outputs)
        return result

    def _inputs_will_stay(self, op: Signature, site: LoggedSite, tensors: list[torch.Tensor]) -> bool:
        """Return whether a device op leaves its inputs as they are, so that they can be hashed with its outputs.

        The op is ATen's and writes no argument, by its schema and by `UNDECLARED_WRITES`. No subclass or other mode
        runs code inside it, and no hold needs the inputs first. Nothing runs beside it either: there is no other thread
        of the program's, no second stream, no copy under way and no collective. Any code that could write unseen
        therefore runs before the op or after the hash. No fingerprint is ever carried from one op to the next.
        """
        return (
            op.simple
            and not (op.written or op.copies or site.pin or site.slots)
            and not (self.streams.several or self._fingerprints.awaited or internals.modes_on_stack())
            and len(self.log.threads) == 1
            and are_plain(tensors)
        )

    def _without_old_values(
        self, op: Signature, work: Work, read: list[torch.Tensor], result: Any, made: list[torch.Tensor]
    ) -> tuple[Any, list[torch.Tensor]]:
        """Give a delayed op outputs in which a read that comes too soon cannot find the right values by chance."""
        swaps = {}
        for tensor in made:
            # A copy from one place on the host to another would not be queued.
            source = read[0] if tensor.is_cpu and op.copies else tensor
            if (late := self.races.delays.late_copy(work, source, like=tensor)) is not None:
                swaps[id(tensor)] = late
            elif _is_strided(tensor) and storage_id(tensor) not in map(storage_id, filter(_is_strided, read)):
                work.unfilled = {*work.unfilled, storage_id(tensor)}
        return _swapped(result, swaps), [swaps.get(id(tensor), tensor) for tensor in made]

    def _note_if_overwritten(self, tensor: torch.Tensor) -> None:
        if self.streams.may_wait():
            with internals.plain_torch(), self.streams.looking([tensor]):
                site = self._reads.unwritten.overwritten_site(tensor)
            if site:
                self.log.note(Overwritten(site=site))

    def _note_writes(self, written: list[torch.Tensor], outputs: list[Any]) -> None:
        for index, tensor in enumerate(written):
            if _is_strided(tensor) and internals.is_part(tensor):
                self._reads.unwritten.firsts.pop(outputs[index][STORAGE], None)
                outputs[index] += IS_PARTIAL
            else:
                self._reads.unwritten.written(outputs[index][STORAGE])

    def hold(
        self,
        site: LoggedSite,
        thread: ThreadState,
        constants: int,
        inputs: list[Any],
        result: Any,
        made: list[torch.Tensor],
        call: provoke.RepeatableCall | None = None,
    ) -> tuple[Any, list[torch.Tensor]]:
        """Pin what an op made, if the plan says so. Return the result and the output tensors as they now are."""
        if OUTPUTS in site.slots:
            key = self._pins.key_for_turn(site, OUTPUTS, thread.scope, inputs)
        elif site.pin:
            key = self._pins.key_for_inputs(site, constants, inputs)
        else:
            return result, made
        # Writing over a tensor made from an array would change the user's array.
        swaps = self._pins.pin(site, key, made, replace=site.kind is Kind.ENTRY)
        if swaps is None:
            return result, made
        if call and site not in self._examined:
            self._examine(site, call)
        return _swapped(result, swaps), [swaps.get(id(tensor), tensor) for tensor in made]

    def _provoke(self, site: LoggedSite, call: provoke.RepeatableCall, outputs: list[torch.Tensor]) -> None:
        self.log.note(Provoked(site=site, varied=self.outcomes.provoke(site, *call.given(), call.again, outputs)))

    def _examine(self, site: LoggedSite, call: provoke.RepeatableCall) -> None:
        """Look closer at a pinned op that has just differed: repeat it here, look it up, and save it."""
        self._examined.add(site)
        if call.signature.builtin and not site.random:
            steady = self.repeater.other_outcome(call.again, call.again()) is None
            self.log.note(Repeated(site=site, steady=steady))
        if row := may_race(call.signature.name, call.signature.func, call.args, call.kwargs):
            self.log.note(Recognised(site=site, row=row.id))
        key = digest(site.place)
        if self._plan.kind == SearchRun(repro=True) and not self._store.path(key).exists():
            write_repro(self._store, key, call)
            self.log.note(ReproSaved(site=site, path=str(self._store.path(key))))

    def _judge(
        self, op: Signature, site: LoggedSite, thread: ThreadState, args: Args, kwargs: Kwargs, on_cpu: bool
    ) -> provoke.RepeatableCall | None:
        """Look the call up in the table of known ops. Note a forecast, and return the call if it is worth repeating."""
        if not self.streams.may_wait():
            return None
        calls = self._judged[site] = self._judged[site] + 1
        if self._forecasts and calls <= CALLS_TO_FORECAST and (site, True) not in self._predicted:
            # Where the program uses a real GPU, its ops are already where they belong.
            stays = on_cpu or thread.loading or self._fingerprints.devices()
            skip = stays and all(tensor.is_cpu for tensor in tensors_in(args))
            on = self._plan.setup.forecast or "cuda"
            prediction = None if skip else self._paused(thread, forecast, op.name, op.func, args, kwargs, on)
            if prediction and (site, prediction.certain) not in self._predicted:
                self._predicted.add((site, prediction.certain))
                labels = _labels(tensors_in(args))
                self.log.note(Predicted(site=site, step=self.log.step, arguments=labels, **asdict(prediction)))
        if calls > self._calls_to_provoke or not self._paused(thread, may_race, op.name, op.func, args, kwargs):
            return None
        if not op.draws(args, kwargs):
            return provoke.RepeatableCall(op, args, kwargs)
        # Another thread may draw between the copy of the generator and the op, which would then seem to vary.
        if "generator" in op.parameters and len(self.log.threads) == 1:
            return provoke.RepeatableCall(op, args, kwargs, generator_of(args, kwargs))
        return None

    def _allocate(self, op: Signature, args: Args, kwargs: Kwargs, held: bool) -> tuple[Any, provoke.Fill | None]:
        """Run an op such as `empty`, and fill the memory if the plan asks. Return the tensor and the filler, if any."""
        had_memory = op.written and args[0].untyped_storage().nbytes() > 0
        tensor = pass_on(op.call, args, kwargs)
        if self.streams.tracks and self.streams.is_on_device(tensor) and not op.written:
            self.races.allocated(self.streams.current(tensor.device), [tensor])
        salt = self._plan.kind.salt if isinstance(self._plan.kind, RecordRun) else 0
        value = 0 if held else provoke.filler(tensor, self.log.run.number, salt)
        # A captured fill would write over what the program puts there between replays.
        wanted = held or (self._plan.provoke and not internals.capturing())
        if filled := wanted and not had_memory and self.streams.clear_for_fill(tensor) and provoke.fill(tensor, value):
            self.streams.add_fill(tensor)
        return tensor, value if filled else None

    def _empty(self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        site = self.attribution.op(Kind.EMPTY, op.name, thread, frame)
        tensor, value = self._allocate(op, args, kwargs, held=site.fill)
        if value is not None:
            self._reads.unwritten.add(tensor, value, site)
            self.streams.claim(tensor)
            self.log.emit(site, 0, [], [(digest(value), storage_id(tensor), self._fingerprints.form(tensor), 0)])
        elif not op.written:
            self.log.emit(site, 0, [], [self._fingerprints.of(tensor)])
        return tensor

    def _entry(self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        site = self.attribution.op(Kind.ENTRY, op.name, thread, frame)
        tensor = pass_on(op.call, args, kwargs)
        tensor, _ = self.hold(site, thread, 0, [], tensor, [tensor])
        self.log.emit(site, 0, [], [self._fingerprints.of(tensor)])
        return tensor

    def _adopt(self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        is_known = self._adoptions.is_known(args[1] if len(args) > 1 else None)
        tensor = pass_on(op.call, args, kwargs)
        site = self.attribution.op(Kind.ADOPT, op.name, thread, frame)
        self.log.emit(site, 0, [], [] if is_known else _unread([tensor]))
        return tensor

    def _read(self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        # A derivative such as that of `prod` reads a value only to choose a branch, which is no result.
        by_autograd = thread.backward and (frame is None or frame.f_back is thread.backward.scope.frame)
        if not by_autograd:
            self._reads.read(args[0], "item", thread, frame)
        return pass_on(op.call, args, kwargs)

    def _collective(
        self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs
    ) -> Any:
        site = self.attribution.op(Kind.COLLECTIVE, op.name, thread, frame)
        return self._record_collective(op, site, frame, args, kwargs)

    @staticmethod
    def _paused(thread: ThreadState, function: Callable[..., Any], *args: Any) -> Any:
        thread.paused += 1
        try:
            with internals.syncs_allowed():
                return function(*args)
        finally:
            thread.paused -= 1


def _labels(tensors: list[torch.Tensor]) -> tuple[str, ...]:
    return tuple("nested" if tensor.is_nested else label(tensor.dtype, tensor.shape) for tensor in tensors[:8])


def _unread(tensors: list[torch.Tensor]) -> list[tuple[int, ...]]:
    return [unread_value(storage_id(tensor)) for tensor in tensors if tensor.layout is torch.strided]


def _is_strided(tensor: torch.Tensor) -> bool:
    return type(tensor) in internals.PLAIN and tensor.layout is torch.strided


def _swapped(result: Any, swaps: dict[int, torch.Tensor]) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(_swapped(item, swaps) for item in result)
    return swaps.get(id(result), result)
