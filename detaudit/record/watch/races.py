"""Finds missing waits: uses of memory that nothing has ordered after the queued work that they clash with.

Each launch on a stream is a `Work`, and `streams.uses()` remembers which bytes it reads and writes. Two uses of the
same bytes clash if one is a write. `streams.meant` knows what the program's own waits have put in order, and
`streams.actual` adds the recorder's waits. A clash that `meant` does not order is noted as a `MissingWait`. The
recorder then adds the wait, unless `Delays` is testing what happens without it.

A "user" here is the stream that uses the memory, or None for the host.
"""

import itertools
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from types import FrameType
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.device.backend import Stream
from detaudit.record.device.order import HOST, now
from detaudit.record.device.streams import Streams
from detaudit.record.device.uses import Span, Uses, Work, span_of
from detaudit.record.intervene.delays import Delays
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.values.fingerprints import Fingerprints
from detaudit.terms import Phase
from detaudit.trace.notes import MissingWait, NotCompared, Queuer, Trial
from detaudit.trace.plan import HoldKind, RecordRun
from detaudit.trace.sites import Kind, Place

Tensors = Sequence[torch.Tensor]
_device_of = attrgetter("device")


class Races:
    def __init__(self, log: EventLog, streams: Streams, delays: Delays, fingerprints: Fingerprints) -> None:
        self._log, self._streams, self.delays, self._fingerprints = log, streams, delays, fingerprints
        self._turns: Counter[tuple[Place, int]] = Counter()
        self._noted: set[tuple[Place, Place, Trial]] = set()
        # For each site that queues work during a backward pass, this says whose code it is.
        self._queuers: dict[LoggedSite, Queuer] = {}
        self._to_finish = {hold.place for hold in log.plan.holds if hold.kind is HoldKind.FINISH}
        # These are the streams on which those places have queued work, each with the thread that queued it.
        self._unfinished: set[tuple[Stream, int]] = set()
        streams.meant.before_host_waits = self._check_exposed

    def before(
        self, site: LoggedSite, read: Tensors, written: Tensors = (), device: object = None, copies: bool = False
    ) -> Work | None:
        """Check the memory that an op is about to use. Return its `Work`, or None if it runs on the host.

        `device` is the op's own argument of that name, if any. Only a copy makes the device use the host's memory.
        """
        streams = self._streams
        if streams.backend is None or (streams.captures and internals.capturing() and not streams.capture):
            return None
        if not (streams.several or copies) and (work := self._on_only_stream(site, read, written)):
            return work
        devices = [tensor.device for tensor in (*written, *read) if streams.is_on_device(tensor)]
        if isinstance(device, torch.device) and device.type == "cuda":
            devices.append(device)
        stream = streams.current(devices[0]) if devices else None
        if copies:
            self._join(devices)
        users = []
        for tensors, writes in ((read, False), (written, True)):
            for tensor in tensors:
                if streams.is_on_device(tensor):
                    user = stream if tensor.device == devices[0] else streams.current(tensor.device)
                else:
                    user = stream if copies and stream and internals.is_pinned(tensor) else None
                if (user or streams.several) and (span := span_of(tensor)):
                    users.append((tensor, span, writes, user))
        if streams.several:
            if copies or written:
                self._check_exposed([*written, *read] if copies and stream else written)
            reused = self._reused(stream, [span for _, span, writes, _ in users if writes]) if stream else []
            self._check(site, [use[1:] for use in users] + reused)
        if stream is None:
            return None
        work = self.queue(site, stream)
        for tensor, span, writes, user in users:
            if user:
                streams.uses().add(work if user is stream else Work(user, work.time, site), span, writes, tensor)
                if not streams.captures:
                    streams.loans.use(tensor, span, user)
        return work

    def _reused(self, stream: Stream, written: list[Span]) -> list[tuple[Span, bool, Stream | None]]:
        """Return the writes that an op makes if its new memory is that of freed tensors which other streams used."""
        streams = self._streams
        if not streams.loans.freed or streams.captures:
            return []
        uses = streams.uses()
        # An op that writes in place gets no memory, but may be the first to write what `empty` got.
        homes = {uses.home_of(span.storage) for span in written if uses.is_unused(span.storage)}
        if not written:
            homes = {stream}
        return [(span, True, stream) for home in homes if home for span in streams.loans.take_freed(home)]

    def allocated(self, stream: Stream, made: Tensors) -> None:
        """Note new tensors. Those of a backward pass are left out, since its engine calls `record_stream` in C++."""
        if internals.current_node() is None:
            self._streams.uses().add_made(stream, made)

    def _on_only_stream(self, site: LoggedSite, read: Tensors, written: Tensors) -> Work | None:
        """Do `before`'s job for most ops: all tensors are on one device with one stream, so nothing needs checking."""
        streams, tensors = self._streams, (*written, *read)
        if len(devices := set(map(_device_of, tensors))) != 1 or not streams.is_on_device(tensors[0]):
            return None
        stream = streams.current(devices.pop())
        # The current stream may have turned out to be a second one.
        if streams.several:
            return None
        work, uses = self.queue(site, stream), streams.uses()
        uses.add_all(work, read, writes=False)
        if written:
            uses.add_all(work, written, writes=True)
        return work

    def after(self, work: Work, made: Tensors, read: Tensors, copies: bool) -> None:
        """Note the tensors that the work writes, once the op has returned them."""
        streams, stream = self._streams, work.stream
        self.allocated(stream, made)
        if not copies and set(map(_device_of, made)) == {stream.device}:
            streams.uses().add_all(work, made, writes=True)
            return
        for tensor in made:
            if not (span := span_of(tensor)):
                continue
            if streams.is_on_device(tensor):
                here = tensor.device == stream.device
                streams.uses().add(work if here else Work(streams.current(tensor.device), now()), span, True, tensor)
            elif copies and internals.is_pinned(tensor):
                streams.uses().add(work, span, True, tensor)
        if copies:
            self._join([tensor.device for tensor in (*read, *made) if streams.is_on_device(tensor)])
        if copies and not streams.meant.is_done(stream.number, work.time, HOST, alone=True):
            if any(tensor.is_cpu and internals.is_pinned(tensor) for tensor in (*read, *made)):
                streams.several = True
            if not streams.captures:
                self._watch_exposed(work, read, made)

    def _join(self, devices: list[torch.device]) -> None:
        """Note the waits of a copy between two devices: torch has the current stream of each wait for the other's."""
        streams = self._streams
        for device, other in itertools.permutations({streams.current(device).device for device in devices}, 2):
            streams.follows(streams.current(device), streams.current(other))

    def printed(self, tensor: torch.Tensor) -> None:
        """Note the wait that printing a tensor makes. Torch prints with every mode off, so no op shows it."""
        streams = self._streams
        if streams.tracks and streams.is_on_device(tensor) and tensor.numel():
            streams.follows(streams.current(tensor.device), None)

    def hand_over(self, site: LoggedSite, tensor: torch.Tensor) -> None:
        """Note a tensor that outside code can write from now on. Pinning it need not have started the backend."""
        if span_of(tensor) and internals.is_pinned(tensor):
            self._streams.exposed.add(tensor, site)

    def viewed(self, tensor: torch.Tensor, array: object) -> None:
        """Note the NumPy array that shares this tensor's memory."""
        self._streams.exposed.add_array(tensor, array)

    def read(self, site: LoggedSite, tensors: Tensors, *, at_once: bool = True) -> None:
        """Check tensors that leave torch. Unless they are read `at_once`, the program may still wait before it does."""
        streams = self._streams
        if streams.several and streams.tracks and not internals.capturing():
            real = [(tensor, span) for tensor in map(internals.unwrap, tensors) if (span := span_of(tensor))]
            users = [streams.current(tensor.device) if streams.is_on_device(tensor) else None for tensor, _ in real]
            self._check(site, [(span, False, user) for (_, span), user in zip(real, users, strict=True)], at_once)

    def replay(self, site: LoggedSite, stream: Stream, captured: Uses) -> None:
        """Check a graph that is about to be replayed, as one piece of work with all the uses that were captured."""
        uses = list(captured.of_program())
        if self._streams.several:
            self._check(site, [(use.span, use.writes, stream) for use in uses])
        work = self.queue(site, stream)
        for use in uses:
            self._streams.uses().add(work, use.span, use.writes, captured)

    def _watch_exposed(self, work: Work, read: Tensors, made: Tensors) -> None:
        """Wait for a copy whose memory outside code may use, since no wait can be added before that unseen use."""
        streams, exposed = self._streams, self._streams.exposed
        assert streams.backend is not None and work.site is not None
        watched = [exposed.watch_target(work, tensor) for tensor in made if tensor.is_cpu]
        if any(watched or [exposed.watch_source(work, tensor) for tensor in read]):
            if held := self._log.plan.has_hold(HoldKind.FINISH, work.site.place):
                streams.meant.wait_for_stream(work.stream.number)
            if held or streams.may_wait():
                streams.backend.wait(work.stream, None)

    def _check_exposed(self, tensors: Tensors | None = None) -> None:
        for work, handover, writes in self._streams.exposed.clashes(tensors):
            trial = self.delays.meet(work, handover.place, HOST)
            # Nothing but a trial can show that an array was read, so the copy is noted only if one was begun.
            if work in self._streams.delayed or not writes:
                self._note(handover, work, writes, None, trial)

    def queue(self, site: LoggedSite, stream: Stream, behind: Stream | None = None) -> Work:
        """Note work that is about to be queued, and delay it if planned. It will first wait for the stream `behind`."""
        key = site.place, self._log.thread().replica if site.pooled else 0
        turn = self._turns[key] = self._turns[key] + 1
        work = Work(stream, now(), site, turn, time.monotonic(), key[1])
        self.delays.before(work, behind)
        if self._log.in_backward and site not in self._queuers:
            self._queuers[site] = self._queuer(site)
        if self._to_finish and site.place in self._to_finish and not self._streams.capturing():
            self._unfinished.add((stream, work.thread))
        return work

    def _finish_held_work(self) -> None:
        """Make the waits that the plan puts right after some work. The program has used no memory since."""
        streams = self._streams
        assert streams.backend is not None
        for stream, thread in list(self._unfinished):
            streams.backend.wait(stream, None)
            streams.meant.wait_for_stream(stream.number)
            # Another thread may have yet to launch its work.
            if thread == threading.get_ident():
                self._unfinished.discard((stream, thread))

    def _check(self, site: LoggedSite, uses: list[tuple[Span, bool, Stream | None]], at_once: bool = True) -> None:
        """Note the missing waits of one event, and add each wait unless a delay is testing its absence."""
        streams, backend = self._streams, self._streams.backend
        assert backend is not None
        if self._unfinished and not streams.capturing():
            self._finish_held_work()
        if at_once:
            # Only now has the last event's use been made.
            self.delays.tidy()
        held = self._log.plan.has_hold(HoldKind.WAIT, site.place)
        waits: dict[tuple[Stream, Stream | None], None] = {}
        trials: dict[Work, Trial] = {}
        racing: set[Stream] = set()
        for span, writes, user in uses:
            if user is None and streams.capturing():
                # The captured work has not been queued.
                continue
            waiter = user.number if user else HOST
            for use in streams.uses().clashing(span, writes):
                work = use.work
                if streams.meant.is_done(work.stream.number, work.time, waiter):
                    continue
                if work.site and waiter not in use.met and work not in trials:
                    trials[work] = self.delays.meet(work, site.place, waiter)
                    freed = streams.uses().is_freed(span.storage)
                    trial = Trial.HELD if held else trials[work]
                    unfilled = span.storage in work.unfilled
                    self._note(site, work, use.writes, user, trial, freed=freed, unfilled=unfilled)
                if work.site and not held and streams.is_delayed(work.stream):
                    racing.add(work.stream)
                elif waiter not in use.met and not streams.actual.is_done(work.stream.number, work.time, waiter):
                    waits[work.stream, user] = None
                if work.site and held:
                    waits[work.stream, user] = None
                elif work.site and (at_once or work.stream not in racing):
                    use.met.add(waiter)
        for stream, user in waits:
            if stream not in racing:
                backend.wait(stream, user)
                # A held wait covers later uses too, as the program's own would.
                if held:
                    streams.meant.wait_for_stream(stream.number, user.number if user else HOST)
        self._fingerprints.landings.settle({span.storage for span, writes, _ in uses if writes and not racing})

    def _note(
        self,
        site: LoggedSite,
        work: Work,
        writes: bool,
        user: Stream | None,
        trial: Trial,
        *,
        freed: bool = False,
        unfilled: bool = False,
    ) -> None:
        """Write a `MissingWait` note, once for each pair of places and outcome of the trial."""
        earlier, log = work.site, self._log
        assert earlier is not None
        if (site.place, earlier.place, trial) not in self._noted:
            self._noted.add((site.place, earlier.place, trial))
            frame = self._running(site)
            backward = log.thread().backward
            within_pass = backward is not None and work.time > backward.began and not self._runs_inside_pass(site)
            # Synchronizing is right whichever stream is current on the line after the work.
            if within_pass:
                wait = _call("synchronize", work.stream)
            else:
                wait = self._wait_code(work, user, frame, after_it=site.kind is Kind.HANDOVER)
            note = MissingWait(
                site=site,
                earlier=earlier,
                step=log.step,
                writes=writes,
                wait=wait,
                trial=trial,
                freed=freed,
                unfilled=unfilled,
                in_autograd=site.phase is Phase.BACKWARD and frame is None,
                within_pass=within_pass,
                queued_by=self._queuers.get(earlier, Queuer.USER) if within_pass else Queuer.USER,
            )
            log.note(note)
            if isinstance(log.plan.kind, RecordRun):
                log.note_once(NotCompared(text=f"what comes of it that {note.sentence}; only an audit tries that"))

    def _queuer(self, site: LoggedSite) -> Queuer:
        backward = self._log.thread().backward
        if backward is None or self._runs_inside_pass(site):
            return Queuer.USER
        start = backward.scope.context.stack
        is_called_by_pass = len(site.stack) > len(start) and site.stack[: len(start)] == start
        return Queuer.LIBRARY if is_called_by_pass else Queuer.AUTOGRAD

    def _runs_inside_pass(self, site: LoggedSite) -> bool:
        """Return whether the site's line is running in code that this thread's backward pass called, such as a hook."""
        backward = self._log.thread().backward
        return self._running(site, stop=backward.scope.frame if backward else None) is not None

    def _running(self, site: LoggedSite, stop: FrameType | None = None) -> FrameType | None:
        """Return the running frame of the site's line, inside `stop`. A backward op has none: its forward is over."""
        frame: FrameType | None = sys._getframe().f_back
        while frame is not None and frame is not stop and not self._log.frames.is_user(frame.f_code.co_filename):
            frame = frame.f_back
        line = frame and (frame.f_code.co_filename, frame.f_lineno)
        return frame if site.frame and line == (site.frame.file, site.frame.line) else None

    def wait_for_handle(self, site: LoggedSite, handle: object) -> str:
        """Return the code that waits for a collective, as it can be written at the site's line."""
        frame = self._running(site)
        name = _name_of(handle, frame) if frame else None
        return f"{name or 'handle'}.wait()"

    def _wait_code(self, work: Work, waiter: Stream | None, frame: FrameType | None, *, after_it: bool) -> str:
        """Return the code of the missing wait, as it can be written at `frame`, or right after the work."""
        stream = work.stream
        if after_it:
            return f"{_call('current_stream', stream)}.synchronize()"
        if frame and work.handle and (handle := work.handle()) and (name := _name_of(handle, frame)):
            return f"{name}.wait()"
        name = _name_of(stream.real, frame) if frame else None
        if name is None and stream.is_default and waiter:
            name = _call("default_stream", stream)
        if name is None:
            return _call("synchronize", stream)
        if waiter is None:
            return f"{name}.synchronize()"
        return f"{_call('current_stream', waiter)}.wait_stream({name})"


def _call(function: str, on: Stream) -> str:
    """Return the code for a call of a `torch.cuda` function. Without an argument, each takes the current device."""
    is_current = on.device.index == torch.cuda.current_device()
    return f"torch.cuda.{function}({'' if is_current else on.device.index})"


def _name_of(thing: object, frame: FrameType) -> str | None:
    """Return the name that the code at `frame` has for a stream or a handle: a variable, or an attribute of one."""
    names = frame.f_globals | frame.f_locals
    for name, owner in list(names.items()):
        # This runs no code of the program's, as `getattr` might.
        with suppress(AttributeError, TypeError):
            names |= {f"{name}.{key}": value for key, value in object.__getattribute__(owner, "__dict__").items()}
    return next((name for name, value in names.items() if _is_same(value, thing)), None)


def _is_same(value: Any, thing: Any) -> bool:
    """Return whether two objects are the same. One stream can have several, of `torch.Stream` and its subclasses."""
    if issubclass(type(value), torch.Stream) and isinstance(thing, torch.Stream):
        return (value.device, value.stream_id) == (thing.device, thing.stream_id)
    return value is thing
