"""Turns the running code into sites, and writes events and notes to the trace.

A site is all that stays the same each time one piece of code causes an event: its kind, module, phase and stack.
Building one is slow, so sites are cached. The key is the context of the enclosing module call, plus the addresses of
the instructions that are running between that call and the event.
"""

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
from detaudit.record.log.kept import Kept
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.thread_state import Scope, ThreadState
from detaudit.terms import Frame, Phase, Role
from detaudit.trace.events import FINGERPRINT, FORM, packed
from detaudit.trace.notes import End, Note, Writing
from detaudit.trace.plan import RecordRun, Run
from detaudit.trace.sites import Kind, Site, in_process_pool
from detaudit.trace.writer import GROUP, TraceWriter

_FINGERPRINT = itemgetter(FINGERPRINT)
_FORM = itemgetter(FORM)
# A site takes these fields from the context of the module call that it is in.
_FROM_CONTEXT = ("module", "module_type", "model", "calls", "boundary")
# Looking up an enum's member is slow.
_RESULT = Kind.RESULT


class _Packed:
    """Fingerprints that are packed when they are written, since some may still be on their device."""

    def __init__(self, fingerprints: list[Any]) -> None:
        self._fingerprints = fingerprints

    def value(self) -> str:
        return packed([item if type(item) is int else item.value() for item in self._fingerprints])


class EventLog:
    """The trace of one process, and the state that all parts of the recorder share."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.plan = run.plan
        self.identity = Identity(run.plan.owns_process)
        self.kept = Kept(run)
        self.frames = Frames(run.plan.setup.user_paths)
        self.writer = TraceWriter(Path(run.folder), self.identity.header)
        self.note = self.writer.note
        self.sites: list[LoggedSite] = []
        self.step = 0
        self.open = True
        # This is true in a DataLoader's worker.
        self.loads_data = False
        # During a CUDA graph capture, this is offered each event, and takes those that the replays will have.
        self.put_off: Callable[[Any], bool] | None = None
        # This is the depth of the thread that ends steps. A new thread starts with it.
        self.depth = run.plan.first_depth
        # These steps ran at the depth of steps, and called a model or made a result at a new place.
        self.new_steps: set[int] = set()
        self.threads = {threading.get_ident(): ThreadState(pooled=False, depth=self.depth)}
        # The run has used these private parts of torch.
        self.needed: list[Feature] = []
        # These threads are in a backward pass.
        self.in_backward: list[ThreadState] = []
        # In one of autograd's threads, this returns the thread whose backward pass it works on.
        self.backward_starter: Callable[[], ThreadState | None] = lambda: None
        # This is the cache of sites and contexts. `_alive` keeps the code whose addresses are in its keys.
        self._known: dict[tuple[object, ...], Any] = {}
        self._alive: list[object] = []
        self._noted: set[Note] = set()
        # These are the keys of the model calls and results that have been reached so far.
        self._places: set[str] = set()
        # This is what the trace's latest `Writing` note said.
        self._writes_at_once: bool | None = None
        # These are the forms (dtype, shape and strides) of the values that each site packed last.
        self._forms: dict[LoggedSite, list[int]] = {}

    def thread(self) -> ThreadState:
        """Return the calling thread's state. Threads that Python did not start are taken to be autograd's."""
        thread = self.threads.get(threading.get_ident())
        if thread is not None:
            return thread
        if self.in_backward and type(threading.current_thread()).__name__ == "_DummyThread":
            leader = self.backward_starter() or self.in_backward[-1].root
            return leader.of_this_thread()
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
            # The code object's address must not be reused.
            self._alive.append(frame.f_code)
            frame = frame.f_back

    def stack(self, scope: Scope, frame: FrameType | None) -> tuple[Frame, ...]:
        return scope.context.stack + self.frames.stack(frame, scope.frame)

    def site(
        self, kind: Kind, op: str, phase: Phase, thread: ThreadState, frame: FrameType | None, **fields: Any
    ) -> LoggedSite:
        """Return the site of the code that is running at `frame`. `fields` override those of `Site`."""
        scope = thread.scope
        key: list[object] = [op, kind, phase, thread.pooled, thread.depth]
        # Ops have no fields, and are the hot path.
        if fields:
            key += fields.values()
        site: LoggedSite | None = self.lookup(key, scope, frame)
        if site is None:
            stack = self.stack(scope, frame)
            pooled = thread.pooled or in_process_pool(stack)
            defaults = {name: getattr(scope.context, name) for name in _FROM_CONTEXT}
            defaults["shallow"] = thread.depth if thread.depth.is_shallow else None
            site = self._add(Site(kind=kind, op=op, phase=phase, stack=stack, pooled=pooled, **defaults | fields))
            self.remember(key, site, scope, frame)
        return site

    def vary(self, base: LoggedSite, **changes: Any) -> LoggedSite:
        """Return the site that is `base` with some fields changed."""
        key = (base, *changes.items())
        if key not in self._known:
            self._known[key] = self._add(replace(base, **changes))
        site: LoggedSite = self._known[key]
        return site

    def replayed(self, site: LoggedSite) -> LoggedSite:
        """Return the site that a captured event has when its CUDA graph is replayed."""
        # An audit's notes name the captured site, and only a recording can meet a trace that lacks replays.
        if isinstance(self.plan.kind, RecordRun):
            return self.vary(site, replayed=True)
        return site

    def _add(self, described: Site) -> LoggedSite:
        with self.writer.lock:
            site = LoggedSite.of(described, len(self.sites), self.plan.holds)
            # A finalizer may have added a site meanwhile.
            while site.number != len(self.sites):
                site = replace(site, number=len(self.sites))
            self.writer.add_site(site)
            self.sites.append(site)
        if site.kind in (Kind.TOP, Kind.RESULT) and site.exact_key not in self._places:
            self._places.add(site.exact_key)
            if site.shallow:
                self.new_steps.add(self.step)
        return site

    def emit(self, site: LoggedSite, constants: int, inputs: list[Any] | _Packed, outputs: list[Any]) -> None:
        """Write one event. `constants` is a hash of its arguments that are not tensors."""
        if not self.open:
            return
        if self.put_off and self.put_off((site, constants, inputs, outputs)):
            return
        writer = self.writer
        writer.events.append((site.number, self.step, constants, inputs, outputs))
        # A pool may end its workers at any moment, without warning.
        if site.pooled and self.identity.parent:
            writer.flush()
            return
        waiting = len(writer.events)
        if waiting >= GROUP or waiting >= writer.batch:
            writer.make_room()
        if site.kind is _RESULT and self.identity.parent:
            is_worth_keeping = site.op != Role.READ and not self.loads_data
            if is_worth_keeping:
                self._keep_from_kill()

    def _keep_from_kill(self) -> None:
        """Write a child process's result at once, since a program may kill its workers when it is done with them.

        On a device that would wait for the queued work, so there the trace only says that results are still to come.
        """
        at_once = self.writer.postpone is None
        is_news = at_once is not self._writes_at_once
        if is_news:
            self._writes_at_once = at_once
            self.note(Writing(at_once=at_once))
        if at_once or is_news:
            self.writer.flush(with_events=at_once)

    def emit_packed(self, site: LoggedSite, constants: int, values: list[Any]) -> None:
        """Write a result in few bytes: without storages, and with its forms only if they have changed."""
        # Pooled and captured events may reach the trace in another order, so they cannot rely on earlier forms.
        if not values or site.pooled or self.put_off:
            self.emit(site, constants, values, [])
            return
        forms = list(map(_FORM, values))
        new_forms = [] if forms == self._forms.get(site) else forms
        self._forms[site] = forms
        self.emit(site, constants, _Packed(list(map(_FINGERPRINT, values))), new_forms)

    def need(self, feature: Feature) -> None:
        """Raise if torch lacks the feature. The `End` note says so again, since the program may catch the error."""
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
        self.open = True
        self.writer.closed = False

    def close(self, end: End) -> None:
        if self.open:
            self.open = False
            self.note(end)
            self.writer.close()
