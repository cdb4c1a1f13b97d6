"""Turns the running code into sites, and writes events and notes to the trace."""

import threading
from collections.abc import Callable
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from types import FrameType
from typing import Any

from detaudit.features import Feature
from detaudit.record.frames import Frames
from detaudit.record.log.identity import Identity
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.thread_state import Scope, ThreadState
from detaudit.terms import Frame, Phase, Role
from detaudit.trace.events import FINGERPRINT, FORM, packed
from detaudit.trace.notes import End, Note, Writing
from detaudit.trace.plan import RecordRun, Run
from detaudit.trace.sites import Depth, Kind, Site, in_process_pool
from detaudit.trace.writer import TraceWriter, encode_event

_FINGERPRINT, _FORM = itemgetter(FINGERPRINT), itemgetter(FORM)
_RESULT = Kind.RESULT  # looking a member up is slow


class _Packed:
    """Fingerprints that are packed when they are written, since some may still be on their device."""

    def __init__(self, fingerprints: list[Any]) -> None:
        self._fingerprints = fingerprints

    def value(self) -> str:
        return packed([each if type(each) is int else each.value() for each in self._fingerprints])


class EventLog:
    def __init__(self, run: Run) -> None:
        self.run, self.plan = run, run.plan
        self.identity = Identity(run.plan.is_script)
        self.frames = Frames(run.plan.setup.user_paths)
        self.writer = TraceWriter(Path(run.folder), self.identity.header)
        self.note = self.writer.note
        self.sites: list[LoggedSite] = []  # by number
        self.step = 0
        self.open = True
        self.postponed: Callable[[Any], Any] = tuple  # what waits in place of an event, once a device is in use
        self.loads_data = False  # a DataLoader's worker
        self.put_off: Callable[[Any], bool] | None = None  # takes the events that a graph's replays will have
        zoom = run.plan.zoom
        # That of the thread which ends steps. A new thread starts with it.
        self.depth = run.plan.depth if zoom is None or zoom.first or zoom.has(0) else Depth.STEPS
        self.depth = Depth.PROVOKED if zoom and self.depth is Depth.STEPS and 0 in zoom.provoked else self.depth
        self.new_steps: set[int] = set()  # shallow ones that called a model, or made a result, at a new place
        self.threads = {threading.get_ident(): ThreadState(pooled=False, depth=self.depth)}
        self.needed: list[Feature] = []
        self.in_backward: list[ThreadState] = []
        self.leader: Callable[[], ThreadState | None] = lambda: None  # the thread whose backward pass this one works on
        self._known: dict[tuple[object, ...], Any] = {}  # sites and contexts, by the path that leads to them
        self._alive: list[object] = []
        self._noted: set[Note] = set()
        self._places: set[str] = set()
        self._writes_at_once: bool | None = None  # as the trace has last said
        self._forms: dict[LoggedSite, list[int]] = {}  # those of the values that each site packed last

    def thread(self) -> ThreadState:
        """The state of the calling thread. Threads that Python did not start are autograd's."""
        thread = self.threads.get(threading.get_ident())
        if thread is not None:
            return thread
        if self.in_backward and type(threading.current_thread()).__name__ == "_DummyThread":
            return (self.leader() or self.in_backward[-1].root).of_this_thread()
        return self.threads.setdefault(threading.get_ident(), ThreadState(pooled=True, depth=self.depth))

    def lookup(self, key: list[object], scope: Scope, frame: FrameType | None) -> Any:
        """Extend `key` with the path from `scope` to `frame`, and return what is remembered under it."""
        key.append(scope.context)
        stop = scope.frame
        while frame is not stop and frame is not None:
            # Bytecode lies inside its code object, so this sum is the address of the instruction.
            key.append(id(frame.f_code) + frame.f_lasti)
            frame = frame.f_back
        return self._known.get(tuple(key))

    def remember(self, key: list[object], value: object, scope: Scope, frame: FrameType | None) -> None:
        """Keep `value` under a key that `lookup` has extended."""
        self._known[tuple(key)] = value
        while frame is not scope.frame and frame is not None:
            self._alive.append(frame.f_code)  # its address must not be reused
            frame = frame.f_back

    def stack(self, scope: Scope, frame: FrameType | None) -> tuple[Frame, ...]:
        return scope.context.stack + self.frames.stack(frame, scope.frame)

    def site(
        self, kind: Kind, op: str, phase: Phase, thread: ThreadState, frame: FrameType | None, **fields: Any
    ) -> LoggedSite:
        """The site of the code that is now running at `frame`."""
        scope = thread.scope
        key: list[object] = [op, kind, phase, thread.pooled, thread.depth]
        if fields:  # ops have none, and are the hot path
            key += fields.values()
        site: LoggedSite | None = self.lookup(key, scope, frame)
        if site is None:
            context, stack = scope.context, self.stack(scope, frame)
            pooled = thread.pooled or in_process_pool(stack)
            around = {name: getattr(context, name) for name in ("module", "module_type", "model", "calls", "boundary")}
            around["shallow"] = thread.depth if thread.depth.is_shallow else None
            site = self._add(Site(kind=kind, op=op, phase=phase, stack=stack, pooled=pooled, **around | fields))
            self.remember(key, site, scope, frame)
        return site

    def vary(self, base: LoggedSite, **changes: Any) -> LoggedSite:
        """The site that is `base` with some fields changed."""
        key = (base, *changes.items())
        if key not in self._known:
            self._known[key] = self._add(replace(base, **changes))
        site: LoggedSite = self._known[key]
        return site

    def replayed(self, site: LoggedSite) -> LoggedSite:
        """The site of a captured event at a replay."""
        # An audit's notes name the captured site, and only a recording can meet a trace that lacks replays.
        return self.vary(site, replayed=True) if isinstance(self.plan.kind, RecordRun) else site

    def _add(self, described: Site) -> LoggedSite:
        with self.writer.lock:
            site = LoggedSite.of(described, len(self.sites), self.plan.holds)
            while site.number != len(self.sites):  # a finalizer has added a site meanwhile
                site = replace(site, number=len(self.sites))
            self.writer.add_site(site)
            self.sites.append(site)
        if site.kind in (Kind.TOP, Kind.RESULT) and site.exact_key not in self._places:
            self._places.add(site.exact_key)
            if site.shallow:
                self.new_steps.add(self.step)
        return site

    def emit(self, site: LoggedSite, constants: int, inputs: list[Any] | str | _Packed, outputs: list[Any]) -> None:
        """Write one event."""
        if self.open and not (self.put_off and self.put_off((site, constants, inputs, outputs))):
            writer, event = self.writer, (site.number, self.step, constants, inputs, outputs)
            # Thousands of waiting tuples would keep the garbage collector busy; bytes do not.
            writer.events.append(self.postponed(event) if writer.deferred else encode_event(event))
            # A pool may end its workers at any moment, without warning.
            if len(writer.events) >= writer.batch or (site.pooled and self.identity.parent):
                writer.flush()
            elif site.kind is _RESULT and self.identity.parent and site.op != Role.READ and not self.loads_data:
                self._keep_from_kill()

    def _keep_from_kill(self) -> None:
        """Write a child's result at once, since a program may kill its workers when it is done with them.

        On a device that would wait for the work, so there the trace only says that results are still to come.
        """
        at_once = not self.writer.deferred
        is_news = at_once is not self._writes_at_once
        if is_news:
            self._writes_at_once = at_once
            self.note(Writing(at_once=at_once))
        if at_once or is_news:
            self.writer.flush(with_events=at_once)

    def emit_packed(self, site: LoggedSite, constants: int, values: list[Any]) -> None:
        """Write a result in few bytes, for where nothing needs to know its memory."""
        if not values or site.pooled or self.put_off:  # these may reach the trace in another order
            self.emit(site, constants, values, [])
            return
        forms, fingerprints = list(map(_FORM, values)), list(map(_FINGERPRINT, values))
        known, self._forms[site] = self._forms.get(site), forms
        inputs = packed(fingerprints) if set(map(type, fingerprints)) == {int} else _Packed(fingerprints)
        self.emit(site, constants, inputs, [] if forms == known else forms)

    def need(self, feature: Feature) -> None:
        """Raise if torch lacks the feature. The run's end says so again, since the program may catch that."""
        self.needed.append(feature)
        feature.require()

    def note_once(self, note: Note) -> None:
        if note not in self._noted:
            self._noted.add(note)
            self.note(note)

    def set_step(self, step: int) -> None:
        self.step = step
        for timeline in self.thread().timelines.values():
            timeline.trim()
        self.writer.flush_if_stale()

    def forked(self, launch: str) -> None:
        """In a forked child, start a trace of its own. Only the thread that forked lives on."""
        self.identity.forked(launch)
        main = self.thread()
        main.pooled = False
        self.threads = {threading.get_ident(): main}
        self._forms.clear()
        self._writes_at_once = None
        self.writer.restart()

    def reopen(self) -> None:
        self.open, self.writer.closed = True, False

    def close(self, end: End) -> None:
        if self.open:
            self.open = False
            self.note(end)
            self.writer.close()
