"""Turns the running code into sites, and writes events and notes to the trace."""

import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

from detaudit.record.frames import Frames
from detaudit.record.log.identity import Identity
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.thread_state import Scope, ThreadState
from detaudit.terms import Frame, Phase
from detaudit.trace.notes import End, Note
from detaudit.trace.plan import RecordRun, Run
from detaudit.trace.sites import Kind, Site, in_process_pool
from detaudit.trace.writer import TraceWriter, encode_event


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
        self.loads_data = False  # a DataLoader's worker
        self.put_off: Callable[[Any], bool] | None = None  # takes the events that a graph's replays will have
        self.threads = {threading.get_ident(): ThreadState(pooled=False)}
        self.in_backward: list[ThreadState] = []
        self.leader: Callable[[], ThreadState | None] = lambda: None  # the thread whose backward pass this one works on
        self._known: dict[tuple[object, ...], Any] = {}  # sites and contexts, by the path that leads to them
        self._alive: list[object] = []
        self._noted: set[Note] = set()

    def thread(self) -> ThreadState:
        """The state of the calling thread. Threads that Python did not start are autograd's."""
        thread = self.threads.get(threading.get_ident())
        if thread is not None:
            return thread
        if self.in_backward and type(threading.current_thread()).__name__ == "_DummyThread":
            return (self.leader() or self.in_backward[-1].root).of_this_thread()
        return self.threads.setdefault(threading.get_ident(), ThreadState(pooled=True))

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
        key: list[object] = [op, kind, phase, thread.pooled]
        if fields:  # ops have none, and are the hot path
            key += fields.values()
        site: LoggedSite | None = self.lookup(key, scope, frame)
        if site is None:
            context, stack = scope.context, self.stack(scope, frame)
            pooled = thread.pooled or in_process_pool(stack)
            around = {name: getattr(context, name) for name in ("module", "module_type", "model", "calls", "boundary")}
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
            self.writer.add_site(site)
            self.sites.append(site)
        return site

    def emit(self, site: LoggedSite, constants: int, inputs: list[Any], outputs: list[Any]) -> None:
        """Write one event."""
        if self.open and not (self.put_off and self.put_off((site, constants, inputs, outputs))):
            writer, event = self.writer, (site.number, self.step, constants, inputs, outputs)
            # Thousands of waiting tuples would keep the garbage collector busy; bytes do not.
            writer.events.append(event if writer.deferred else encode_event(event))
            # A pool may end its workers at any moment, without warning.
            if len(writer.events) >= writer.batch or (site.pooled and self.identity.parent):
                writer.flush()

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
        self.writer.restart()

    def close(self, end: End) -> None:
        if self.open:
            self.open = False
            self.note(end)
            self.writer.close()
