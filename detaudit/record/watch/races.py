"""Finds missing waits: uses of memory that nothing has ordered after the queued work that they clash with.

Each launch on a stream is a `Work`, and `streams.uses()` remembers which bytes it reads and writes. Two uses of the
same bytes clash if one is a write. `streams.program_order` knows what the program's own waits have put in order, and
`streams.actual_order` adds the recorder's waits. A clash that the program has not put in order is noted as a
`MissingWait`. The recorder then adds the wait, unless `Delays` is testing what happens without it.
"""

import itertools
import threading
from collections.abc import Iterator, Sequence

import torch

from detaudit.record import internals, tensor_parts
from detaudit.record.device.backend import Stream
from detaudit.record.device.missing_waits import MissingWaitNotes
from detaudit.record.device.order import HOST, now
from detaudit.record.device.streams import Streams
from detaudit.record.device.uses import Span, SpanFields, Use, Uses, Work, span_of
from detaudit.record.internals import device_index
from detaudit.record.intervene.delays import Delays
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.values.fingerprints import Fingerprints
from detaudit.trace.notes import Trial
from detaudit.trace.plan import HoldKind
from detaudit.trace.sites import Place
from detaudit.trace.writer import real_clock

Tensors = Sequence[torch.Tensor]
# An access is a use of memory that is about to be made. It has the span, whether that is written, and the stream that
# makes the access, or None for the host. It is a plain tuple, since each op makes several.
Access = tuple[Span, bool, Stream | None]


class _Check:
    """What has been found so far among the accesses of one event."""

    __slots__ = ("at_once", "delayed_streams", "is_held", "noted_work", "site", "waits")

    def __init__(self, site: LoggedSite, at_once: bool, is_held: bool) -> None:
        self.site = site
        # If this is false, the program may still wait before it makes the accesses.
        self.at_once = at_once
        # This is true if the plan adds the waits that are missing at this place.
        self.is_held = is_held
        self.noted_work: set[Work] = set()
        # These are the waits to add, as an ordered set of the awaited stream and its waiter.
        self.waits: dict[tuple[Stream, Stream | None], None] = {}
        # The event races with a delay on each of these streams, so no wait is added for them.
        self.delayed_streams: set[Stream] = set()


class Races:
    """Is told of each use of memory, checks it against the work that is still queued, and adds it to the table."""

    def __init__(self, log: EventLog, streams: Streams, delays: Delays, fingerprints: Fingerprints) -> None:
        self._log = log
        self._streams = streams
        self.delays = delays
        self._fingerprints = fingerprints
        self._notes = MissingWaitNotes(log)
        # This counts how often each place has queued work, for each `DataParallel` replica.
        self._turns: dict[tuple[Place, int], Iterator[int]] = {}
        # This has the same counters, since a site is much faster to hash than a place.
        self._turns_by_site: dict[tuple[LoggedSite, int], Iterator[int]] = {}
        # The plan makes the host wait right after the work of these places.
        self._places_to_finish = {hold.place for hold in log.plan.holds_of(HoldKind.FINISH)}
        # These are the streams on which those places have queued work, each with the thread that queued it.
        self._streams_to_finish: set[tuple[Stream, int]] = set()
        streams.program_order.before_host_waits = self._check_shared_memory

    def before(
        self, site: LoggedSite, read: Tensors, written: Tensors = (), device: object = None, copies: bool = False
    ) -> Work | None:
        """Check the memory that an op is about to use. Return its `Work`, or None if it runs on the host.

        `device` is the op's own argument of that name, if any. Only a copy makes the device use the host's memory.
        """
        streams = self._streams
        if streams.backend is None:
            return None
        is_in_unrecorded_capture = streams.captures > 0 and internals.capturing() and not streams.capture
        if is_in_unrecorded_capture:
            return None
        work = self.before_lone(site, [*written, *read], device)
        if work:
            self.after_lone(work, read, written, written)
            return work
        devices = [tensor.device for tensor in (*written, *read) if streams.is_on_device(tensor)]
        if isinstance(device, torch.device) and device.type == "cuda":
            devices.append(device)
        stream = streams.current(devices[0]) if devices else None
        if copies:
            self._add_waits_between(devices)
        tensors, accesses = self._accesses(stream, read, written, copies)
        if streams.may_race:
            if copies and stream:
                self._check_shared_memory([*written, *read])
            elif copies or written:
                self._check_shared_memory(written)
            self._check(site, accesses + self._writes_to_freed_memory(stream, accesses))
        if stream is None:
            return None
        work = self.queue(site, stream)
        self._add_uses(work, tensors, accesses)
        return work

    def before_lone(self, site: LoggedSite, tensors: Tensors, device: object) -> Work | None:
        """Do `before`'s job for a lone op, or return None if this is none. Its uses are left to `after_lone`.

        Most ops are lone: all their tensors are on one device with one stream, so nothing needs checking.
        """
        streams = self._streams
        if streams.may_race or streams.captures or not tensors:
            return None
        first = tensors[0]
        if not first.is_cuda or len(set(map(device_index, tensors))) > 1:
            return None
        own_device = first.device
        if device is not None and device != own_device:
            return None
        stream = streams.current(own_device)
        # The current stream may have turned out to be a second one.
        if streams.may_race:
            return None
        work = self.queue(site, stream)
        work.spans = []
        return work

    def after_lone(self, work: Work, read: Tensors, written: Tensors, made: Tensors) -> None:
        """Add the uses of a lone op. `made` begins with `written`."""
        tensors = [*read, *made]
        spans: Sequence[SpanFields | None] = work.spans
        del work.spans
        if len(spans) != len(tensors):
            spans = [span_of(tensor) if tensor.is_cuda else None for tensor in tensors]
        # As in `allocated`, the outputs of a backward pass do not count as new.
        given = len(tensors) if internals.current_node() else len(read) + len(written)
        self._streams.uses().add_op(work, spans, tensors, len(read), given)

    def _accesses(
        self, stream: Stream | None, read: Tensors, written: Tensors, copies: bool
    ) -> tuple[list[torch.Tensor], list[Access]]:
        """Return the tensors of an op on `stream` that may be part of a race, and the access to each."""
        streams = self._streams
        tensors = []
        accesses: list[Access] = []
        for group, writes in ((read, False), (written, True)):
            for tensor in group:
                if stream is None:
                    used_on = None
                elif streams.is_on_device(tensor):
                    used_on = stream if tensor.device == stream.device else streams.current(tensor.device)
                elif copies and internals.is_pinned(tensor):
                    used_on = stream
                else:
                    used_on = None
                if used_on is None and not streams.may_race:
                    continue
                if span := span_of(tensor):
                    tensors.append(tensor)
                    accesses.append((span, writes, used_on))
        return tensors, accesses

    def _writes_to_freed_memory(self, stream: Stream | None, accesses: list[Access]) -> list[Access]:
        """Return the writes that an op makes if its new memory is that of freed tensors which other streams used."""
        streams = self._streams
        if stream is None or not streams.cross_stream.freed or streams.captures:
            return []
        written = [span.storage for span, writes, _ in accesses if writes]
        if written:
            # An op that writes in place gets no memory, but may be the first to write what `empty` got.
            uses = streams.uses()
            allocating_streams = {uses.allocating_stream(storage) for storage in written if uses.is_unused(storage)}
        else:
            allocating_streams = {stream}
        found: list[Access] = []
        for allocated_on in allocating_streams:
            if allocated_on:
                found += [(span, True, stream) for span in streams.cross_stream.take_freed(allocated_on)]
        return found

    def _add_uses(self, work: Work, tensors: Tensors, accesses: list[Access]) -> None:
        """Add the accesses of queued work to the table. Those of the host are over when the op returns."""
        streams = self._streams
        uses = streams.uses()
        for tensor, (span, writes, used_on) in zip(tensors, accesses, strict=True):
            if used_on is None:
                continue
            if used_on is work.stream:
                uses.add(work, span, writes, tensor)
            else:
                uses.add(Work(used_on, work.time, work.site), span, writes, tensor)
            if not streams.captures:
                streams.cross_stream.add_use(tensor, span, used_on)

    def queue(self, site: LoggedSite, stream: Stream, behind: Stream | None = None) -> Work:
        """Note work that is about to be queued, and delay it if planned. It will first wait for the stream `behind`."""
        replica = self._log.thread().replica if site.pooled else 0
        turns = self._turns_by_site.get((site, replica))
        if turns is None:
            turns = self._turns.setdefault((site.place, replica), itertools.count(1))
            self._turns_by_site[site, replica] = turns
        work = Work(stream, now(), site, next(turns), real_clock(), replica)
        self.delays.before(work, behind)
        if self._log.in_backward and site not in self._notes.queuers:
            self._notes.add_queuer(site)
        # The set is nearly always empty, and testing that first saves hashing the place.
        if self._places_to_finish and site.place in self._places_to_finish and not self._streams.capturing():
            self._streams_to_finish.add((stream, work.thread))
        return work

    def after(self, work: Work, made: Tensors, read: Tensors, copies: bool) -> None:
        """Note the tensors that the work writes, once the op has returned them."""
        streams = self._streams
        stream = work.stream
        self.allocated(stream, made)
        if not copies and all(tensor.device == stream.device for tensor in made):
            streams.uses().add_op(work, list(map(span_of, made)), made, reads=0, given=len(made))
            return
        for tensor in made:
            span = span_of(tensor)
            if span is None:
                continue
            if not streams.is_on_device(tensor):
                if copies and internals.is_pinned(tensor):
                    streams.uses().add(work, span, True, tensor)
            elif tensor.device == stream.device:
                streams.uses().add(work, span, True, tensor)
            else:
                streams.uses().add(Work(streams.current(tensor.device), now()), span, True, tensor)
        if copies:
            self._after_copy(work, made, read)

    def _after_copy(self, work: Work, made: Tensors, read: Tensors) -> None:
        streams = self._streams
        tensors = (*read, *made)
        self._add_waits_between([tensor.device for tensor in tensors if streams.is_on_device(tensor)])
        has_blocked = streams.program_order.is_done(work.stream.number, work.time, HOST, this_thread_only=True)
        if has_blocked:
            return
        if any(tensor.is_cpu and internals.is_pinned(tensor) for tensor in tensors):
            streams.may_race = True
        if not streams.captures:
            self._watch_shared_memory(work, made, read)

    def allocated(self, stream: Stream, made: Tensors) -> None:
        """Note new tensors. Those of a backward pass are left out, since its engine calls `record_stream` in C++."""
        if internals.current_node() is None:
            self._streams.uses().add_outputs(stream, made)

    def _add_waits_between(self, devices: list[torch.device]) -> None:
        """Note the waits of a copy between two devices: torch has the current stream of each wait for the other's."""
        streams = self._streams
        # A stream's device always has an index, which a device that was given as an argument may lack.
        distinct = {streams.current(device).device for device in devices}
        for device, other in itertools.permutations(distinct, 2):
            streams.follows(streams.current(device), streams.current(other))

    def printed(self, tensor: torch.Tensor) -> None:
        """Note the wait that printing a tensor makes. Torch prints with every mode off, so no op shows it."""
        streams = self._streams
        if streams.tracks and streams.is_on_device(tensor) and tensor.numel():
            streams.follows(streams.current(tensor.device), None)

    def read(self, site: LoggedSite, tensors: Tensors, *, at_once: bool = True) -> None:
        """Check tensors that leave torch. Unless they are read `at_once`, the program may still wait before it does."""
        streams = self._streams
        if not (streams.may_race and streams.tracks) or internals.capturing():
            return
        accesses: list[Access] = []
        for tensor in map(tensor_parts.unwrap, tensors):
            if span := span_of(tensor):
                read_on = streams.current(tensor.device) if streams.is_on_device(tensor) else None
                accesses.append((span, False, read_on))
        self._check(site, accesses, at_once)

    def replay(self, site: LoggedSite, stream: Stream, captured: Uses) -> None:
        """Check a graph that is about to be replayed, as one piece of work with all the uses that were captured."""
        uses = captured.of_program()
        if self._streams.may_race:
            self._check(site, [(use.span, use.writes, stream) for use in uses])
        work = self.queue(site, stream)
        for use in uses:
            self._streams.uses().add(work, use.span, use.writes, captured)

    def wait_for_handle(self, site: LoggedSite, handle: object) -> str:
        """Return the code that waits for a collective, as it can be written at the site's line."""
        return self._notes.handle_wait_code(site, handle)

    def hand_over(self, site: LoggedSite, tensor: torch.Tensor) -> None:
        """Note a tensor that outside code can write from now on. Pinning it need not have started the backend."""
        if span_of(tensor) and internals.is_pinned(tensor):
            self._streams.shared_memory.add(tensor, site)

    def viewed(self, tensor: torch.Tensor, array: object) -> None:
        """Note the NumPy array that shares this tensor's memory."""
        self._streams.shared_memory.add_array(tensor, array)

    def _watch_shared_memory(self, work: Work, made: Tensors, read: Tensors) -> None:
        """Wait for a copy whose memory outside code may use, since no wait can be added before that unseen use."""
        streams = self._streams
        assert streams.backend is not None and work.site is not None
        host_targets = [tensor for tensor in made if tensor.is_cpu]
        if host_targets:
            watched = [streams.shared_memory.watch_target(work, tensor) for tensor in host_targets]
        else:
            watched = [streams.shared_memory.watch_source(work, tensor) for tensor in read]
        if not any(watched):
            return
        is_held = self._log.plan.has_hold(HoldKind.FINISH, work.site.place)
        if is_held:
            streams.program_order.wait_for_stream(work.stream.number)
        if is_held or streams.may_wait():
            streams.backend.wait(work.stream, None)

    def _check_shared_memory(self, tensors: Tensors | None = None) -> None:
        """Note the missing waits between copies and outside code: for the copies of `tensors`, or else for all."""
        for work, shared_at, writes in self._streams.shared_memory.take_unawaited(tensors):
            trial = self.delays.on_racing_use(work, shared_at.place, HOST)
            # Nothing but a trial can show that an array was read, so the copy is noted only if one was begun.
            if work in self._streams.delayed or not writes:
                self._notes.write(shared_at, work, None, trial, writes=writes)

    def _check(self, site: LoggedSite, accesses: list[Access], at_once: bool = True) -> None:
        """Note the missing waits of one event, and add each wait unless a delay is testing its absence."""
        streams = self._streams
        if self._streams_to_finish and not streams.capturing():
            self._finish_held_work()
        if at_once:
            # Only now has the last event's use been made.
            self.delays.end_completed()
        check = _Check(site, at_once, self._log.plan.has_hold(HoldKind.WAIT, site.place))
        uses = streams.uses()
        for span, writes, used_on in accesses:
            if used_on is None and streams.capturing():
                # The captured work has not been queued, so the host cannot race with it.
                continue
            waiter = used_on.number if used_on else HOST
            for use in uses.clashing(span, writes):
                if not streams.program_order.is_done(use.work.stream.number, use.work.time, waiter):
                    self._on_unordered_use(check, use, used_on, waiter)
        if check.waits:
            self._add_missing_waits(check)
        postponed_fingerprints = self._fingerprints.postponed
        if check.delayed_streams:
            # Taking a fingerprint before its copy has finished would end the delay.
            postponed_fingerprints.take_due(written=())
        else:
            postponed_fingerprints.take_due(written={span.storage for span, writes, _ in accesses if writes})

    def _on_unordered_use(self, check: _Check, use: Use, used_on: Stream | None, waiter: int) -> None:
        """Decide what to do about an earlier use that the program has not waited for. `waiter` is `used_on`'s number.

        The earlier use may be the recorder's own. That needs a wait too, but is no fault of the program's.
        """
        streams = self._streams
        work = use.work
        is_programs = work.site is not None
        if is_programs and waiter not in use.raced_by and work not in check.noted_work:
            check.noted_work.add(work)
            self._note_missing_wait(check, use, used_on, waiter)
        if is_programs and check.is_held:
            check.waits[work.stream, used_on] = None
            return
        if is_programs and streams.is_delayed(work.stream):
            check.delayed_streams.add(work.stream)
        elif waiter not in use.raced_by and not streams.actual_order.is_done(work.stream.number, work.time, waiter):
            check.waits[work.stream, used_on] = None
        may_still_wait = not check.at_once and work.stream in check.delayed_streams
        if is_programs and not may_still_wait:
            use.raced_by.add(waiter)

    def _note_missing_wait(self, check: _Check, use: Use, used_on: Stream | None, waiter: int) -> None:
        work = use.work
        storage = use.span.storage
        trial = self.delays.on_racing_use(work, check.site.place, waiter)
        if check.is_held:
            trial = Trial.HELD
        freed = self._streams.uses().is_freed(storage)
        unfilled = storage in work.unfilled
        self._notes.write(check.site, work, used_on, trial, writes=use.writes, freed=freed, unfilled=unfilled)

    def _add_missing_waits(self, check: _Check) -> None:
        streams = self._streams
        assert streams.backend is not None
        for awaited, used_on in check.waits:
            if awaited in check.delayed_streams:
                continue
            streams.backend.wait(awaited, used_on)
            # A held wait covers later uses too, as the program's own would.
            if check.is_held:
                waiter = used_on.number if used_on else HOST
                streams.program_order.wait_for_stream(awaited.number, waiter)

    def _finish_held_work(self) -> None:
        """Make the waits that the plan puts right after some work. The program has used no memory since."""
        streams = self._streams
        assert streams.backend is not None
        for stream, thread in list(self._streams_to_finish):
            streams.backend.wait(stream, None)
            streams.program_order.wait_for_stream(stream.number)
            # Another thread may have yet to launch its work.
            if thread == threading.get_ident():
                self._streams_to_finish.discard((stream, thread))
