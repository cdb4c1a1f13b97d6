"""Records a collective in two parts: the call with its inputs, and later the delivery of its outputs.

The recorder does not wait for a call, which could stop a rank that has yet to make the call that another is waiting
for. Outputs are fingerprinted when the program has waited. Where it does so in C++, as DDP does, they are
fingerprinted just before their first use.
"""

import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from detaudit.features import COLLECTIVES
from detaudit.record import internals, tensor_parts
from detaudit.record.collectives.calls import CollectiveCall, Completion, describe, handle_of
from detaudit.record.collectives.holding import Holding
from detaudit.record.collectives.pending import Caller, PendingCall, PendingCalls
from detaudit.record.collectives.queueing import Queueing
from detaudit.record.collectives.waits import Waits
from detaudit.record.device.capture import Capture
from detaudit.record.device.streams import Streams
from detaudit.record.frames import true_caller
from detaudit.record.intervene.pins import Pins
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.identity import current_rank
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.patching import pass_on
from detaudit.record.signatures import Signature
from detaudit.record.store import Store
from detaudit.record.values.fingerprints import Fingerprints, digest
from detaudit.record.watch.races import Races
from detaudit.trace.collective_calls import NO_SENDER, CallIdentity
from detaudit.trace.events import FINGERPRINT, IS_PARTIAL, unread_value
from detaudit.trace.notes import MissingWait, Trial
from detaudit.trace.sites import Kind

MAX_PENDING = 1024
_PYTHON_API = "distributed_c10d.py"
_BARRIERS = (".barrier", ".monitored_barrier_")
_TORCH = os.path.dirname(torch.__file__) + os.sep
# The fields are the constants, the inputs and the outputs.
_Event = tuple[int, list[Any], list[Any]]


class Collectives:
    """Records each collective's call, keeps it as a `PendingCall`, and later records its delivery."""

    def __init__(
        self, log: EventLog, fingerprints: Fingerprints, store: Store, pins: Pins, streams: Streams, races: Races
    ) -> None:
        self._log = log
        self._fingerprints = fingerprints
        self._streams = streams
        self._races = races
        self._holding = Holding(log, store, pins, streams)
        self._pending_calls = PendingCalls()
        self.queueing = Queueing(streams, races)
        self.unawaited = fingerprints.unawaited
        self.waits = Waits(log, self._pending_calls, self.queueing, self.unawaited, self._finish)
        # Each pair has the site of a use, and that of the call which was not waited for.
        self._noted_missing_waits: set[tuple[LoggedSite, LoggedSite]] = set()
        # These count the calls of each op in each group.
        self._counters: dict[object, Iterator[int]] = defaultdict(itertools.count)
        # The callbacks of futures run on the backend's threads.
        self._lock = threading.RLock()
        self.is_on = not COLLECTIVES.missing()

    def install(self, undo: ExitStack) -> None:
        if self.is_on and dist.is_available():
            self.waits.install(undo)
            undo.callback(self._forget_all)

    @property
    def any_called(self) -> bool:
        return bool(self._counters)

    def forked(self) -> None:
        self._lock = threading.RLock()
        internals.keep_for_good([*self._pending_calls, dict(vars(self.unawaited))])
        self._forget_all()

    # These methods record a call.

    def record(
        self, op: Signature, site: LoggedSite, frame: FrameType | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run one op of `torch.distributed`, record its call, and return its result."""
        if not self.is_on:
            self._log.need(COLLECTIVES)
        if not op.name.endswith(internals.ON_UNFINISHED):
            return self._record_call(op, site, frame, args, kwargs)
        # The op starts no collective, and only handles the output of one that may be pending.
        result = pass_on(op.call, args, kwargs)
        if op.name.endswith(".wait_tensor"):
            self._waited_for_tensors([args[0]])
        return result

    def _record_call(
        self, op: Signature, site: LoggedSite, frame: FrameType | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        call = describe(op, args, kwargs)
        self._log.identity.rank = current_rank()
        call_id = self._next_id(op, call)
        self._forget_stale()
        if op.name.endswith(_BARRIERS):
            for earlier in self._pending_calls:
                earlier.is_behind_barrier = True
        caller = _caller_of(call, frame)
        batched = self.waits.is_batched(call)
        # Only in a backward pass does torch's C++ go on with other work while a call is under way.
        awaited = caller is Caller.CPP and internals.current_node() is None
        device_call = self.queueing.before(site, call, batched=batched, awaited=awaited)
        inputs, sender = self._hash_and_announce(call, call_id)

        result = self.queueing.run(device_call, op, args, kwargs)

        received = call.received(result)
        ends_by_handle = call.completion is Completion.BY_HANDLE
        handle = handle_of(result) if ends_by_handle else None
        wait_target = None
        capture = None
        if device_call:
            # A call that returns no handle is complete as far as the current stream goes.
            on_current_stream = ends_by_handle and handle is None and not batched
            wait_target = self.queueing.after(device_call, received, on_current_stream=on_current_stream)
            if on_current_stream and op.name.endswith(".barrier"):
                self._streams.follows(device_call.current_stream, None)
            capture = self._streams.capturing()
        self._emit(capture, site, call_id, _call_event(call, inputs, received, sender))
        # A call without outputs is kept too, if a wait for it frees its inputs or orders a stream.
        wait_matters = ends_by_handle and (call.read_late or wait_target)
        if received or wait_matters:
            pending = PendingCall(
                site=site,
                step=self._log.step,
                call=replace(call, sent=_aliases(call.read_late), filled=[]),
                call_id=call_id,
                received=_aliases(received),
                caller=caller,
                capture=capture,
                wait_target=wait_target,
            )
            self._add(pending, handle)
        return result

    def _next_id(self, op: Signature, call: CollectiveCall) -> int:
        """Return the id of a new call. The nth call of an op in a group is the same call on every rank."""
        # Each group is counted by itself, since ranks may take turns at several groups in any order.
        group = None
        if call.group:
            group = (call.group.name, call.group.members)
        series = (group, op.name)
        return digest(series, next(self._counters[series]))

    def _hash_and_announce(self, call: CollectiveCall, call_id: int) -> tuple[list[Any], int]:
        """Hash the inputs, and tell the other ranks if need be. Return them, and this rank as a sender or NO_SENDER."""
        are_complete = self._finish_before_use(self._pending_calls.touching(call.sent))
        self._before_write(call.filled)
        inputs = self._fingerprints.of_all(call.sent)
        if not are_complete or not all(map(_was_read, inputs, call.sent)):
            self._holding.announce(call, call_id, None)
            return inputs, NO_SENDER
        self._holding.announce(call, call_id, inputs)
        if call.sender is None:
            return inputs, NO_SENDER
        return inputs, call.sender

    def _add(self, pending: PendingCall, handle: Any) -> None:
        """Keep the call until it is waited for, in the way that its op has for that."""
        with self._lock:
            self._pending_calls.add(pending)
            self._fingerprints.pending_collectives = self
        if pending.call.completion is Completion.BY_HANDLE:
            self.waits.expect(pending, handle)
        elif pending.call.completion is Completion.ON_RETURN:
            self._finish([pending])
        elif pending.nccl_work:
            self.queueing.ends_with(pending.nccl_work, partial(tensor_parts.wait_tensor, pending.received[0]))

    # While any call is pending, these methods are told of each use of a tensor. See `PendingCollectives`.

    def before_read(self, tensors: Sequence[Any]) -> None:
        """Finish the calls that fill these tensors. The program is about to read them, so those should be done."""
        for tensor in tensors:
            if type(tensor) in internals.PLAIN or not tensor_parts.is_awaitable(tensor):
                continue
            for pending in self._waited_for_tensors(tensor_parts.parts(tensor) or ()):
                if pending.nccl_work:
                    # The work counts as the recorder's from here on, since the program cannot wait for it again on
                    # another stream.
                    pending.nccl_work.site = None
        self._finish_before_use(self._pending_calls.touching(tensors))

    def before_op(self, site: LoggedSite, read: Sequence[torch.Tensor], written: Sequence[torch.Tensor]) -> None:
        if self.unawaited.fillings:
            for tensor in (*read, *written):
                if self.unawaited.is_filling(tensor):
                    self._note_missing_waits(site, tensor)
        if written:
            self._before_write(written)

    def _note_missing_waits(self, site: LoggedSite, tensor: torch.Tensor) -> None:
        """Report a missing wait if an op uses an output that the host is still to deliver, as with gloo.

        Unlike a missing wait between streams, this cannot be tried with a delay.
        """
        for pending in self._pending_calls.touching([tensor]):
            may_have_been_awaited = pending.may_end_unseen or pending.is_behind_barrier
            if not pending.on_host or may_have_been_awaited or (site, pending.site) in self._noted_missing_waits:
                continue
            self._noted_missing_waits.add((site, pending.site))
            wait = self._races.wait_for_handle(site, pending.handle)
            step = self._log.step
            self._log.note(
                MissingWait(site=site, earlier=pending.site, step=step, writes=True, wait=wait, trial=Trial.UNTRIED)
            )

    def _before_write(self, tensors: Sequence[torch.Tensor]) -> None:
        """Finish the calls that read or write these tensors, which are about to be written."""
        self._finish_before_use(self._pending_calls.touching(tensors, or_reading=True))

    def is_filling(self, tensor: torch.Tensor, result: bool) -> bool:
        """Return whether a collective may be writing this tensor.

        A `result` that is being written is left out of the comparison, so for one this is true only if no wait can have
        been made.
        """
        if result:
            return any(not pending.may_end_unseen for pending in self._pending_calls.touching([tensor]))
        return bool(self._pending_calls.touching(tensor_parts.innermost(tensor)))

    # These methods finish pending calls.

    def _waited_for_tensors(self, tensors: Iterable[torch.Tensor]) -> list[PendingCall]:
        """Finish and return the calls that `wait_tensor` waits for: the functional ones that write these storages."""
        awaited = []
        for tensor in tensors:
            for pending in self._pending_calls.writing_storage_of(tensor):
                if pending.call.completion is Completion.BY_WAIT_TENSOR:
                    awaited.append(pending)
        self.queueing.waited_for([pending.wait_target for pending in awaited if pending.wait_target])
        self._finish(awaited)
        return awaited

    def _finish_before_use(self, calls: list[PendingCall]) -> bool:
        """Finish calls whose memory is about to be used, though no wait was seen. Return whether all were done."""
        still_running = [pending for pending in calls if not pending.is_finished and not self._is_done(pending)]
        self._finish(still_running, is_done=False)
        self._finish(calls)
        return not still_running

    def _is_done(self, pending: PendingCall) -> bool:
        """Return whether the call's work comes before whatever this thread does next."""
        if pending.nccl_work:
            return self.queueing.is_waited_for(pending.nccl_work)
        if pending.handle is not None and not pending.on_host and self._streams.captures:
            # Asking the device would spoil the capture.
            return True
        return pending.is_completed()

    def _finish(self, calls: list[PendingCall], is_done: bool = True) -> None:
        """Record the delivery of each call that is not finished yet, and drop the call."""
        for pending in calls:
            # A call stays listed until its outputs are final, so that another thread which wants them waits here.
            with self._lock, self._log.thread().pause():
                if pending.is_finished:
                    continue
                pending.is_finished = True
                try:
                    self._record_delivery(pending, is_done)
                finally:
                    self._remove(pending)

    def _record_delivery(self, pending: PendingCall, is_done: bool) -> None:
        """Record a delivery. If the work is not done, the event has no outputs, which withdraws the call."""
        if not pending.on_host and pending.capture is not self._streams.capturing():
            # The call and its delivery must be in the same capture, or a graph would have one without the other.
            return
        pooled = pending.site.pooled or self._log.thread().pooled
        site = self._log.vary(pending.site, kind=Kind.DELIVERY, pooled=pooled)
        if not is_done:
            self._holding.announce(pending.call, pending.call_id, None)
            outputs = []
        elif pending.received:
            outputs = self._hash_and_pin(site, pending)
        else:
            return
        self._emit(pending.capture, site, pending.call_id, lambda call_id: (call_id, [], outputs))

    def _hash_and_pin(self, site: LoggedSite, pending: PendingCall) -> list[Any]:
        """Return the values of the call's outputs, after any pin."""
        values = self._fingerprints.of_all(pending.received)
        if site.pin and self._holding.pin(site, pending, values):
            values = self._fingerprints.of_all(pending.received)
        return list(map(_flag_if_partial, values, pending.received))

    def _emit(self, capture: Capture | None, site: LoggedSite, call_id: int, event: Callable[[int], _Event]) -> None:
        """Record the event that `event` builds from the call's id, at once or after each replay of the capture.

        Each replay counts as a new call, with an id of its own.
        """
        if capture is None:
            self._log.emit(site, *event(call_id))
            return
        replayed_site = self._log.replayed(site)
        replays = itertools.count()

        def replay(values_of_replay: Callable[[list[Any]], list[Any]]) -> None:
            constants, inputs, outputs = event(digest(call_id, next(replays)))
            self._log.emit(replayed_site, constants, values_of_replay(inputs), values_of_replay(outputs))

        capture.script.append(replay)

    def _forget_stale(self) -> None:
        """Drop the calls that nothing is going to ask for, since a pending call keeps its memory alive."""
        for pending in self._pending_calls:
            is_old = pending.step < self._log.step - 1 or len(self._pending_calls) >= MAX_PENDING
            if is_old or (not pending.received and self._is_done(pending)):
                self._remove(pending)

    def _forget_all(self) -> None:
        """Drop all pending calls, without recording their deliveries."""
        self.unawaited.forget()
        for pending in self._pending_calls:
            self._remove(pending)

    def _remove(self, pending: PendingCall) -> None:
        with self._lock:
            self._pending_calls.remove(pending)
            if not self._pending_calls:
                self._fingerprints.pending_collectives = None


def _caller_of(call: CollectiveCall, frame: FrameType | None) -> Caller:
    """Tell from the innermost Python frame who made the call. C++ has no frame of its own."""
    frame = true_caller(frame)
    if frame and frame.f_code.co_filename.endswith(_PYTHON_API):
        return Caller.PYTHON_API
    is_inside_torch = frame is None or frame.f_code.co_filename.startswith(_TORCH)
    if is_inside_torch and call.completion is Completion.BY_HANDLE:
        return Caller.CPP
    return Caller.OTHER


def _call_event(
    call: CollectiveCall, inputs: list[Any], received: list[torch.Tensor], sender: int
) -> Callable[[int], _Event]:
    """Return a function that builds the call's event from an id. It keeps no tensor alive."""
    constants = call.constants
    senders = len(call.senders)
    # The outputs have no values yet, so the event only says where they will be.
    memory = [_flag_if_partial(unread_value(internals.storage_id(tensor)), tensor) for tensor in received]

    def event(call_id: int) -> _Event:
        return constants, inputs, [*memory, CallIdentity(call_id, senders, sender).value()]

    return event


def _aliases(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return tensors that stay on the same memory. FSDP points its own tensors at other memory after a call."""
    return [tensor.detach() for tensor in tensors]


def _was_read(value: Any, tensor: torch.Tensor) -> bool:
    """Return whether `value` has the tensor's hash. An empty tensor has nothing to hash."""
    return bool(value[FINGERPRINT]) or tensor.numel() == 0


def _flag_if_partial(value: Any, tensor: torch.Tensor) -> Any:
    """Flag the value as partial if the tensor covers only part of its storage."""
    if tensor_parts.is_part(tensor):
        return value + IS_PARTIAL
    return value
