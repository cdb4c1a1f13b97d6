"""Records every op that the dispatcher runs: hashes its inputs, runs it, applies holds, and hashes its outputs."""

from collections.abc import Callable
from contextlib import nullcontext
from types import FrameType
from typing import Any

import torch

from detaudit.record import internals, tensor_parts
from detaudit.record.device.streams import Streams
from detaudit.record.device.uses import Work
from detaudit.record.internals import storage_id
from detaudit.record.intervene import provoke
from detaudit.record.intervene.kept_outputs import KeptOutputs
from detaudit.record.intervene.pins import Pins
from detaudit.record.intervene.shadows import Shadows
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.patching import pass_on
from detaudit.record.random.torch_generators import TorchGenerators, given_generator
from detaudit.record.signatures import Category, Signature, tensors_in
from detaudit.record.store import Store
from detaudit.record.values.adoptions import Adoptions
from detaudit.record.values.differing import DifferingResults
from detaudit.record.values.fingerprints import Fingerprints, are_plain, digest
from detaudit.record.values.opaque import OpaqueMemory
from detaudit.record.watch.attribution import Attribution
from detaudit.record.watch.known_ops import Args, KnownOps, Kwargs, labels
from detaudit.record.watch.placement import Placement
from detaudit.record.watch.races import Races
from detaudit.record.watch.reads import TensorReads
from detaudit.trace.events import IS_PARTIAL, STORAGE, unread_value
from detaudit.trace.notes import Overwritten
from detaudit.trace.plan import OUTPUTS, HoldKind, RecordRun
from detaudit.trace.sites import Kind

# Looking these up for each op would be slow.
_OP = Kind.OP
_TENSOR = torch.Tensor
_NO_LOCK = nullcontext()
_Handler = Callable[[Signature, ThreadState, FrameType | None, Args, Kwargs], Any]


class Ops:
    """Runs the ops that the dispatch mode hands over, and writes an event for each one that has values."""

    # The plugin for collectives sets this.
    record_collective: Callable[[Signature, LoggedSite, FrameType | None, Args, Kwargs], Any]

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
        differing: DifferingResults,
    ) -> None:
        self._log = log
        self._fingerprints = fingerprints
        self._pins = pins
        self._differing = differing
        self._reads = reads
        self._unwritten = reads.unwritten
        self._generators = generators
        self._placement = placement
        self._adoptions = Adoptions()
        self._known_ops = KnownOps(log, fingerprints, store, streams)
        self._kept_outputs = KeptOutputs(log, pins, streams) if log.kept.is_on else None
        self.shadows = Shadows(log, streams) if log.plan.followed else None
        # The dispatch mode and the recording of compiled graphs and Functions share the following.
        self.attribution = attribution
        self.streams = streams
        self.races = races
        self.opaque = OpaqueMemory()
        self.provokes = self._known_ops.provokes
        self.repeater = self._known_ops.repeater
        self.outcomes = self._known_ops.outcomes
        self._handlers: dict[Category, _Handler] = {
            Category.COMPUTE: self.compute,
            Category.EMPTY: self._empty,
            Category.ENTRY: self._entry,
            Category.ADOPT: self._adopt,
            Category.READ: self._read,
            Category.COLLECTIVE: self._collective,
        }

    def record(self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        """Run and record an op of any category. `frame` is the program's frame that called it."""
        if op.category is Category.VIEW:
            self.attribution.view(op.name, thread, frame)
            return pass_on(op.call, args, kwargs)
        if op.category is Category.COMPUTE and op.builtin and not op.random:
            return self.compute(op, thread, frame, args, kwargs)
        lock = self._generators.turn if op.random and op.builtin else _NO_LOCK
        thread.paused += 1
        try:
            with lock:
                return self._handlers[op.category](op, thread, frame, args, kwargs)
        finally:
            thread.paused -= 1

    def only_provoke(
        self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs
    ) -> Any:
        """Run an op without recording it. A fault that provoking brings out will show in the results."""
        if op.category is Category.EMPTY:
            tensor, _ = self._allocate(op, args, kwargs, None)
            return tensor
        if self.streams.backend:
            is_non_blocking_copy = op.copies and op.argument("non_blocking", args, kwargs)
            if is_non_blocking_copy or op.category is Category.COLLECTIVE:
                self.streams.may_race = True
        if not op.watched:
            return pass_on(op.call, args, kwargs)
        site = self._log.site(_OP, op.name, thread.phase, thread, frame)
        if internals.current_node():
            # Backward ops all have the same Python stack, so their shapes must tell them apart.
            site = self._log.vary(site, names=labels(tensors_in(args)))
        racy_call = self._known_ops.judge(op, site, thread, args, kwargs, on_cpu=False)
        result = pass_on(op.call, args, kwargs)
        if racy_call:
            self._known_ops.provoke(site, racy_call, op.outputs(result, op.written_by(args, kwargs)))
        return result

    def compute(self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        """Run and record an op that computes values.

        This is the hot path. It is one function so that each rare case costs the other ops only one test.
        """
        fingerprints = self._fingerprints
        known_ops = self._known_ops
        site = self.attribution.op(_OP, op.name, thread, frame)
        read, constants = op.read(args, kwargs)
        written = op.written_by(args, kwargs) if op.written else []

        # First, the inputs are checked for missing waits, pinned and hashed.
        lone = None
        work = None
        if self.streams.backend:
            device = kwargs.get("device")
            if op.builtin and not fingerprints.pending_collectives:
                lone = self.races.before_lone(site, written + read, device)
            work = lone or self.races.before(site, read, written, device, op.copies)
        if collectives := fingerprints.pending_collectives:
            collectives.before_op(site, read, written)
        if site.slots:
            _while_paused(thread, self._pins.in_place, site, thread.scope, read)
        if first_allocations := self._unwritten.firsts:
            for tensor in read:
                if _is_strided(tensor) and storage_id(tensor) in first_allocations:
                    _while_paused(thread, self._note_if_overwritten, tensor)
        kept_outputs = self._kept_outputs
        is_kept = kept_outputs is not None and kept_outputs.wants(op, site, args, kwargs)
        hash_inputs_later = (
            work is not None and not is_kept and self._inputs_will_stay(op, site, read, lone is not None)
        )
        inputs = [] if hash_inputs_later else fingerprints.of_all(read, lone)
        if op.opaque:
            inputs += self.opaque.read(op, args, kwargs)

        # Next, the call is copied if it may have to be repeated.
        on_cpu = self._placement.active and self._placement.runs_on_cpu(op, site, thread, read, kwargs)
        draw = None
        if op.random:
            # This comes before the call is judged, since a hold may seed the generator.
            draw = self._generators.before(site, args, kwargs)
        racy_call = None
        if op.watched and known_ops.judged_calls.get(site, 0) < known_ops.calls_to_judge:
            racy_call = known_ops.judge(op, site, thread, args, kwargs, on_cpu)
        call = racy_call
        needs_copy_for_pin = site.pin and call is None and op.parameters
        if needs_copy_for_pin and not internals.capturing():
            call = provoke.RepeatableCall(op, args, kwargs)
        shadows = self.shadows
        in_shadows = shadows.before_op(op, site, args, kwargs) if shadows else None

        result = pass_on(op.call, args, kwargs)

        # The plan may now change what the op has made: by an extreme draw, a delay, a repeat or a pin.
        if draw and frame:
            self._generators.force(draw, op, frame, args, kwargs, result)
        is_one_new_tensor = type(result) is _TENSOR and not written and not op.scratch
        made = [result] if is_one_new_tensor else op.outputs(result, written)
        if work:
            if work in self.streams.delayed and not written:
                result, made = _while_paused(thread, self._without_old_values, op, work, read, result, made)
            if not lone:
                self.races.after(work, made, read, op.copies)
            capture = self.streams.capturing() if op.random else None
            if capture and op.may_draw(args, kwargs):
                capture.draws.append((site, given_generator(args, kwargs)))
        generator_states = self._generators.after(draw, thread) if draw else None
        if generator_states:
            site = generator_states.site
            inputs.append(generator_states.before)
        # What a custom op has drawn cannot be drawn again.
        if racy_call and (op.builtin or not generator_states):
            known_ops.provoke(site, racy_call, made)
        if on_cpu:
            self._placement.keep(thread, made)
        if site.pin or site.slots:
            if shadows and in_shadows:
                shadows.before_pin(in_shadows, made)
            result, made = _while_paused(thread, self.hold, site, thread, constants, inputs, result, made, call)
        if shadows and in_shadows:
            shadows.after_op(in_shadows, made)
        if kept_outputs and is_kept:
            _while_paused(thread, kept_outputs.keep, site, constants, inputs, made)

        # Last, the outputs are hashed and the event is written.
        if hash_inputs_later:
            # Inputs and outputs share one launch of the hash kernel.
            values = fingerprints.of_all(read + made, lone)
            inputs = values[: len(read)]
            outputs = values[len(read) :]
        else:
            outputs = fingerprints.of_all(made, lone)
        if lone:
            self.races.after_lone(lone, read, written, made)
        if written:
            self._note_writes(written, outputs)
        elif op.clones:
            source = read[0]
            if _is_strided(source) and not source.is_nested and source.numel():
                self._unwritten.copied(source, result)
        if op.scratch:
            self.opaque.returned(op, result)
        if op.opaque:
            outputs[:0] = self.opaque.written(op, args, kwargs, result, constants)
        if generator_states:
            outputs.append(generator_states.after)
        self._log.emit(site, constants, inputs, outputs)
        return result

    def _inputs_will_stay(self, op: Signature, site: LoggedSite, read: list[torch.Tensor], is_lone: bool) -> bool:
        """Return whether a device op leaves its inputs as they are, so that they can be hashed with its outputs.

        If so, any code that could write unseen runs before the op or after the hash. No fingerprint is ever carried
        from one op to the next.
        """
        # The op must be ATen's and write no argument, by its schema and by `UNDECLARED_WRITES`.
        if not op.simple or op.written:
            return False
        # A copy from or to the host may go on beside the program.
        if op.copies and not is_lone:
            return False
        # A hold needs the hashes of the inputs first.
        if site.pin or site.slots:
            return False
        # A second stream, a copy under way, a collective or another thread may write beside the op.
        if self.streams.may_race or self._fingerprints.pending_collectives or len(self._log.threads) != 1:
            return False
        # Another mode or a subclass may run code inside the op.
        return not internals.modes_on_stack() and are_plain(read)

    def _without_old_values(
        self, op: Signature, work: Work, read: list[torch.Tensor], result: Any, made: list[torch.Tensor]
    ) -> tuple[Any, list[torch.Tensor]]:
        """Give a delayed op outputs in which a read that comes too soon cannot find the right values by chance."""
        swaps = {}
        for tensor in made:
            # A copy from one place on the host to another would not be queued.
            source = read[0] if tensor.is_cpu and op.copies else tensor
            late_copy = self.races.delays.late_copy(work, source, like=tensor)
            if late_copy is not None:
                swaps[id(tensor)] = late_copy
            elif _is_strided(tensor) and not _shares_storage(tensor, read):
                work.unfilled = {*work.unfilled, storage_id(tensor)}
        return _swapped(result, swaps), _swapped(made, swaps)

    def _note_if_overwritten(self, tensor: torch.Tensor) -> None:
        """Tell the auditor if code outside torch has written over the filler of this new allocation."""
        if not self.streams.may_wait():
            return
        with internals.plain_torch(), self.streams.looking([tensor]):
            site = self._unwritten.overwritten_site(tensor)
        if site:
            self._log.note(Overwritten(site=site))

    def _note_writes(self, written: list[torch.Tensor], outputs: list[Any]) -> None:
        """Note which storages are wholly written, and flag in `outputs` the writes that cover only a part of one."""
        for index, tensor in enumerate(written):
            storage = outputs[index][STORAGE]
            if _is_strided(tensor) and tensor_parts.is_part(tensor):
                self._unwritten.firsts.pop(storage, None)
                outputs[index] += IS_PARTIAL
            else:
                self._unwritten.written(storage)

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
        """Pin what an op made, if the plan says so. Return the result and the output tensors to go on with."""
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
        if call:
            self._known_ops.examine(site, call)
        return _swapped(result, swaps), _swapped(made, swaps)

    def _allocate(
        self, op: Signature, args: Args, kwargs: Kwargs, site: LoggedSite | None
    ) -> tuple[Any, provoke.Fill | None]:
        """Run an op such as `empty`, and fill the memory if the plan asks. Return the tensor and the filler, if any."""
        plan = self._log.plan
        held = site is not None and site.fill
        # `resize_`, or an op with `out=`, is given a tensor that may already have values.
        had_memory = op.written and args[0].untyped_storage().nbytes() > 0
        tensor = pass_on(op.call, args, kwargs)
        if self.streams.tracks and self.streams.is_on_device(tensor) and not op.written:
            self.races.allocated(self.streams.current(tensor.device), [tensor])
        # A captured fill would write over what the program puts there between replays.
        wants_fill = held or (plan.provoke and not internals.capturing())
        if not wants_fill or had_memory or not self.streams.clear_for_fill(tensor):
            return tensor, None
        filler: provoke.Fill = 0
        if site and held and self._log.kept.repeats(HoldKind.FILL, site.place):
            filler = provoke.filler(tensor, run=0, salt=0)
        elif not held:
            salt = plan.kind.salt if isinstance(plan.kind, RecordRun) else 0
            filler = provoke.filler(tensor, self._log.run.number, salt)
        if not provoke.fill(tensor, filler):
            return tensor, None
        self.streams.add_fill(tensor)
        return tensor, filler

    def _empty(self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        """Record an op that allocates without writing."""
        site = self.attribution.op(Kind.EMPTY, op.name, thread, frame)
        tensor, filler = self._allocate(op, args, kwargs, site)
        if filler is not None:
            self._unwritten.add(tensor, filler, site)
            self.streams.claim(tensor)
            # The filler stands for the contents, which saves hashing them.
            value = (digest(filler), storage_id(tensor), self._fingerprints.form(tensor), 0)
            self._log.emit(site, 0, [], [value])
        elif not op.written:
            self._log.emit(site, 0, [], [self._fingerprints.of(tensor)])
        return tensor

    def _entry(self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        """Record an op that makes a tensor from Python data."""
        site = self.attribution.op(Kind.ENTRY, op.name, thread, frame)
        tensor = pass_on(op.call, args, kwargs)
        tensor, _ = self.hold(site, thread, 0, [], tensor, [tensor])
        value = self._fingerprints.of(tensor)
        other = self._differing.entry(site, tensor, value)
        if self.shadows and other:
            self.shadows.entry(site, tensor, other)
        self._log.emit(site, 0, [], [value])
        return tensor

    def _adopt(self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        """Record an op that lays a tensor over existing memory."""
        memory = args[1] if len(args) > 1 else None
        is_known = self._adoptions.is_known(memory)
        tensor = pass_on(op.call, args, kwargs)
        site = self.attribution.op(Kind.ADOPT, op.name, thread, frame)
        outputs = []
        if not is_known and tensor.layout is torch.strided:
            outputs.append(unread_value(storage_id(tensor)))
        self._log.emit(site, 0, [], outputs)
        return tensor

    def _read(self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs) -> Any:
        """Record an op that hands a value to Python."""
        # A derivative such as that of `prod` reads a value only to choose a branch, which is no result.
        by_autograd = thread.backward and (frame is None or frame.f_back is thread.backward.scope.frame)
        if not by_autograd:
            self._reads.read(args[0], "item", thread, frame)
        return pass_on(op.call, args, kwargs)

    def _collective(
        self, op: Signature, thread: ThreadState, frame: FrameType | None, args: Args, kwargs: Kwargs
    ) -> Any:
        site = self.attribution.op(Kind.COLLECTIVE, op.name, thread, frame)
        return self.record_collective(op, site, frame, args, kwargs)


def _while_paused(thread: ThreadState, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function of the recorder's whose ops are not to be recorded, and which may wait for the device."""
    thread.paused += 1
    try:
        with internals.syncs_allowed():
            return function(*args)
    finally:
        thread.paused -= 1


def _is_strided(tensor: torch.Tensor) -> bool:
    return type(tensor) in internals.PLAIN and tensor.layout is torch.strided


def _shares_storage(tensor: torch.Tensor, others: list[torch.Tensor]) -> bool:
    return any(_is_strided(other) and storage_id(other) == storage_id(tensor) for other in others)


def _swapped(result: Any, swaps: dict[int, torch.Tensor]) -> Any:
    """Return `result` with each tensor whose id is in `swaps` replaced."""
    if isinstance(result, list | tuple):
        return type(result)(_swapped(item, swaps) for item in result)
    return swaps.get(id(result), result)
