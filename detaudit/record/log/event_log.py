"""Knows where each thread of the audited process is, and writes events down. Imports no torch."""

import copy
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any

from detaudit.record.frames import Frames
from detaudit.record.log.timeline import Timeline
from detaudit.terms import Frame, Phase
from detaudit.trace.events import REVISION, Boundary, Kind, Site
from detaudit.trace.plan import Hold, HoldKind, Plan
from detaudit.trace.writer import TraceWriter, encode_event

PARENT_VARIABLE = "DETAUDIT_PARENT"
LAUNCH_VARIABLE = "DETAUDIT_LAUNCH"
_POOL_LOOPS = (os.path.join("multiprocessing", "pool.py"), os.path.join("concurrent", "futures", "process.py"))
_OTHER_LOOPS = (os.path.join("concurrent", "futures", "thread.py"), os.path.join("data", "_utils", "worker.py"))


def in_process_pool(stack: tuple[Frame, ...]) -> bool:
    return any(frame.file.endswith(_POOL_LOOPS) and frame.function.endswith("worker") for frame in stack)


def in_pool(stack: tuple[Frame, ...]) -> bool:
    """Of threads or processes, or among a DataLoader's workers."""
    return in_process_pool(stack) or any(frame.file.endswith(_OTHER_LOOPS) for frame in stack)


@dataclass(eq=False, kw_only=True)
class Context:
    """What all calls of one module or Function, reached by one path, have in common."""

    module: str | None = None
    module_type: str | None = None
    model: str | None = None
    calls: tuple[tuple[int, str, str], ...] = ()
    stack: tuple[Frame, ...] = ()
    boundary: Boundary | None = None
    marks: "tuple[Mark, Mark] | None" = None  # of its entry and exit, at the depth of layers


class Scope:
    """One call in progress."""

    __slots__ = ("context", "frame", "inputs", "owner", "parent", "watched")

    def __init__(self, parent: "Scope | None", context: Context, frame: FrameType | None) -> None:
        self.parent, self.context, self.frame = parent, context, frame
        self.owner: object = None
        # A boundary starts its own lists; any other call shares those of the boundary around it.
        self.inputs: list[Any] = parent.inputs if parent else []
        self.watched: list[Any] | None = parent.watched if parent else None


class ThreadState:
    """One thread of the program, or a device thread while it works on that thread's backward pass."""

    def __init__(self, pooled: bool, number: int = 0) -> None:
        self.pooled = pooled
        self.number = number  # in the order in which the threads were started
        self.scope = Scope(None, Context(), None)
        self.phase = Phase.SETUP
        self.paused = 0  # above zero while detaudit's own code, or a compiled graph, is running
        self.backward: tuple[Scope, bool, Timeline] | None = None  # its scope, create_graph, and the caller's timeline
        self.optimizing = 0
        self.loading = 0
        self.modules = 0  # module calls in progress
        self.timelines: dict[int, Timeline] = {}
        self.root = self  # the lane of the program's own thread
        self.team: tuple[ThreadState, dict[int, ThreadState]] | None = (
            None  # in backward: as it began, and each thread's lane
        )

    def lead_team(self) -> None:
        self.team = copy.copy(self), {threading.get_ident(): self}

    def of_this_thread(self) -> "ThreadState":
        """Autograd's threads work at the same time, so none may see where another is."""
        if self.team is None:
            return self
        start, threads = self.team
        ident = threading.get_ident()
        return threads.get(ident) or threads.setdefault(ident, copy.copy(start))

    @contextmanager
    def pause(self) -> Iterator[None]:
        self.paused += 1
        try:
            yield
        finally:
            self.paused -= 1

    def timeline(self) -> Timeline:
        ident = threading.get_ident()
        return self.timelines.get(ident) or self.timelines.setdefault(ident, Timeline())


class Mark:
    """A site, with its number in the trace and what the plan asks for there."""

    __slots__ = ("draws", "fill", "number", "pin", "seen", "site", "slots")

    def __init__(self, site: Site, number: int, holds: tuple[Hold, ...]) -> None:
        self.site, self.number = site, number
        here = [hold for hold in holds if hold.place == site.place]
        self.pin = any(hold.kind is HoldKind.OUTPUTS for hold in here)
        self.fill = any(hold.kind is HoldKind.FILL for hold in here)
        self.draws = any(hold.kind is HoldKind.DRAWS for hold in here)
        self.slots = [hold.number for hold in here if hold.kind is HoldKind.VALUES]
        self.seen = 0  # calls that were judged against the table of known ops


class EventLog:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.frames = Frames(plan.user_paths)
        self.writer = TraceWriter(Path(plan.folder), self._header)
        self.marks: list[Mark] = []
        self.step = 0
        self.open = True
        self.loads_data = False  # a DataLoader's worker
        self.main = ThreadState(pooled=False)
        self.threads = {threading.get_ident(): self.main}
        self.in_backward: list[ThreadState] = []
        self._parent = os.environ.get(PARENT_VARIABLE) if plan.script else None
        self.launch = os.environ.get(LAUNCH_VARIABLE, "")  # tells this process from others of its name
        self._forked = False
        self._process: str | None = None
        self._known: dict[tuple[object, ...], Any] = {}
        self._alive: list[object] = []
        self._noted: set[tuple[str, str]] = set()

    def thread(self) -> ThreadState:
        """The lane of the calling thread. Threads that Python did not start are autograd's."""
        thread = self.threads.get(threading.get_ident())
        if thread is not None:
            return thread
        if self.in_backward and type(threading.current_thread()).__name__ == "_DummyThread":
            return self.in_backward[-1].root.of_this_thread()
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
        self._known[tuple(key)] = value
        while frame is not scope.frame and frame is not None:
            self._alive.append(frame.f_code)  # its address must not be reused
            frame = frame.f_back

    def stack(self, scope: Scope, frame: FrameType | None) -> tuple[Frame, ...]:
        return scope.context.stack + self.frames.stack(frame, scope.frame)

    def mark(
        self, kind: Kind, op: str, phase: Phase, thread: ThreadState, frame: FrameType | None, **fields: Any
    ) -> Mark:
        """The mark of the code now running at `frame`."""
        scope = thread.scope
        key: list[object] = [op, kind, phase, thread.pooled, *fields.values()]
        mark: Mark | None = self.lookup(key, scope, frame)
        if mark is None:
            context, stack = scope.context, self.stack(scope, frame)
            pooled = thread.pooled or in_process_pool(stack)
            around = {name: getattr(context, name) for name in ("module", "module_type", "model", "calls", "boundary")}
            site = Site(kind=kind, op=op, phase=phase, stack=stack, pooled=pooled, **around | fields)
            mark = self._add(site)
            self.remember(key, mark, scope, frame)
        return mark

    def vary(self, base: Mark, **changes: Any) -> Mark:
        """A mark that is `base` with some fields changed."""
        key = (base, *changes.items())
        if key not in self._known:
            self._known[key] = self._add(replace(base.site, **changes))
        mark: Mark = self._known[key]
        return mark

    def _add(self, site: Site) -> Mark:
        with self.writer.lock:
            mark = Mark(site, self.writer.add_site(site), self.plan.holds)
            self.marks.append(mark)
        return mark

    def emit(self, mark: Mark, constants: int, inputs: list[Any], outputs: list[Any]) -> None:
        if self.open:
            writer, event = self.writer, (mark.number, self.step, constants, inputs, outputs)
            # Thousands of waiting tuples would keep the garbage collector busy; bytes do not.
            writer.events.append(event if writer.deferred else encode_event(event))
            # A pool may end its workers at any moment, without warning.
            if len(writer.events) >= writer.batch or (self._parent and mark.site.pooled):
                writer.flush()

    def note_once(self, kind: str, text: str) -> None:
        if (kind, text) not in self._noted:
            self._noted.add((kind, text))
            self.writer.note(kind, text=text)

    def set_step(self, step: int) -> None:
        self.step = step
        for timeline in self.thread().timelines.values():
            timeline.trim()
        self.writer.flush_if_stale()

    def holds(self, kind: HoldKind, place: str = "") -> bool:
        return any(hold.kind is kind and hold.place == place for hold in self.plan.holds)

    def forked(self) -> None:
        self._parent, self._forked, self._process = self._process, True, None
        self.main = self.thread()
        self.main.pooled = False
        self.threads = {threading.get_ident(): self.main}
        self.writer.restart()

    def close(self, **summary: object) -> None:
        if self.open:
            self.open = False
            self.writer.note("end", steps=self.step, **summary)
            self.writer.close()

    @property
    def rank(self) -> int | None:
        distributed = sys.modules.get("torch.distributed")
        if distributed and hasattr(distributed, "get_rank") and distributed.is_initialized():
            return int(distributed.get_rank())
        rank = os.environ.get("RANK", "")
        return int(rank) if rank.isdigit() else None

    @property
    def process(self) -> str:
        """A name for this process that is the same in every run."""
        if self._process is None:
            self._process = self.guess_name()
        return self._process

    @property
    def identity(self) -> tuple[str, str]:
        """As `process`, and unlike that of any other process of the run."""
        return self.process, self.launch

    def guess_name(self) -> str:
        own = _process_name()
        rank = os.environ.get("RANK", "") if self.plan.script else ""
        if own == "MainProcess":
            if rank.isdigit() and not (self._parent or "").startswith("rank"):
                return f"rank{rank}"
            own = "fork" if self._forked else "child"
        return f"{self._parent}.{re.sub(r'[^A-Za-z0-9-]', '_', own)[:40]}" if self._parent else "main"

    def _header(self) -> dict[str, Any]:
        who = {"process": self.process, "rank": self.rank, "pid": os.getpid(), "launch": self.launch}
        return {**who, "revision": REVISION}


def _process_name() -> str:
    """The name that multiprocessing gives by default. One that the program chose may hold a pid or the time."""
    processes = sys.modules.get("multiprocessing.process")
    current = processes.current_process() if processes else None
    if current is None or not current._identity:
        return "MainProcess"
    number = ":".join(map(str, current._identity))
    return str(current.name) if re.fullmatch(f"[A-Za-z]+-{number}", current.name) else f"Process-{number}"
