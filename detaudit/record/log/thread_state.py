"""Keeps track of where one thread of the program is: in which module calls, and in which phase."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.marks import Marks
from detaudit.record.log.timeline import Timeline
from detaudit.terms import Frame, Phase
from detaudit.trace.sites import Boundary, Depth


@dataclass(eq=False, kw_only=True)
class Context:
    """What all calls of one module or Function, reached by one path, have in common."""

    module: str | None = None
    module_type: str | None = None
    model: str | None = None
    # The module calls in progress, outermost first, each have their position in `stack`, their name and their type.
    calls: tuple[tuple[int, str, str], ...] = ()
    stack: tuple[Frame, ...] = ()
    boundary: Boundary | None = None
    # At the depth of layers, these are the sites of the call's entry and exit.
    sites: tuple[LoggedSite, LoggedSite] | None = None


class Scope:
    """One call of a module or autograd.Function that is in progress.

    A call whose code may write tensors without an op is a *boundary*. `inputs` has the hashed values that entered the
    nearest boundary, and `watched` the tensors that are hashed again when it ends.
    """

    __slots__ = ("context", "frame", "inputs", "owner", "parent", "watched")

    def __init__(self, parent: "Scope | None", context: Context, frame: FrameType | None) -> None:
        self.parent = parent
        self.context = context
        self.frame = frame
        self.owner: object = None
        # A boundary starts its own lists; any other call shares those of the boundary around it.
        if parent:
            self.inputs: list[Any] = parent.inputs
            self.watched: list[Any] | None = parent.watched
        else:
            self.inputs = []
            self.watched = None


@dataclass(frozen=True, slots=True)
class BackwardPass:
    """A backward pass in progress.

    `pooled` is copied from the thread that started it. `began` is a time of `device.order.now`, and a nested pass has
    that of the outermost.
    """

    scope: Scope
    create_graph: bool
    pooled: bool
    began: int


class Pause:
    """This is a class, since a generator would take several times as long."""

    __slots__ = ("_thread",)

    def __init__(self, thread: "ThreadState") -> None:
        self._thread = thread

    def __enter__(self) -> None:
        self._thread.paused += 1

    def __exit__(self, *error: object) -> None:
        self._thread.paused -= 1


class ThreadState:
    """One thread of the program, or a device thread while it works on that thread's backward pass."""

    def __init__(self, pooled: bool, depth: Depth, number: int = 0) -> None:
        # The depth changes only when this thread ends a step.
        self.depth = depth
        # A thread is pooled if its share of the work may change from run to run.
        self.pooled = pooled
        # Threads are numbered in the order in which they were started.
        self.number = number
        self.scope = Scope(None, Context(), None)
        self.phase = Phase.SETUP
        # Nothing is recorded while this is above zero, as when detaudit's own code or a compiled graph is running.
        self.paused = 0
        self.backward: BackwardPass | None = None
        # These count the optimizer steps, batch fetches and module calls that are in progress.
        self.optimizing = 0
        self.loading = 0
        self.modules = 0
        # This counts the ops that the thread has recorded.
        self.ops = 0
        self.timelines: dict[int, Timeline] = {}
        # Only a thread that the program started has marks.
        self.marks: Marks | None = None
        # If a module call started this thread, this is that call, at the line where it did.
        self.started_in: Scope | None = None
        # This is the number of the DataParallel replica that the thread runs, or 0.
        self.replica = 0
        # This has the id and the hashed values of what the latest layer returned.
        self.last_output: tuple[int, list[Any]] = (0, [])
        # These tensors, by id, got a gradient in the thread's backward pass.
        self.leaves: dict[int, Any] = {}
        # In the copy that an autograd thread gets, this is still the state of the program's own thread.
        self.root = self
        # During a backward pass, this has the state as the pass began, and the state of each thread that works on it.
        self.team: tuple[ThreadState, dict[int, ThreadState]] | None = None

    def lead_team(self) -> None:
        """Let autograd's threads join the backward pass that this thread is starting."""
        start = self._copy()
        # The marks follow this thread's node numbers, which mean nothing in another.
        start.marks = None
        self.team = (start, {threading.get_ident(): self})

    def of_this_thread(self) -> "ThreadState":
        """Return the calling thread's own copy of this state, since autograd's threads work at the same time."""
        if self.team is None:
            return self
        start, threads = self.team
        ident = threading.get_ident()
        return threads.get(ident) or threads.setdefault(ident, start._copy())

    def _copy(self) -> "ThreadState":
        # `copy.copy` takes ten times as long.
        copy = object.__new__(ThreadState)
        copy.__dict__ = self.__dict__.copy()
        return copy

    def pause(self) -> "Pause":
        """Return a context in which nothing is recorded that this thread does."""
        return Pause(self)

    @contextmanager
    def continuing(self, scope: Scope) -> Iterator[None]:
        """Count what this thread does meanwhile as part of another thread's module call."""
        own_scope = self.scope
        self.scope = scope
        self.modules += 1
        try:
            yield
        finally:
            self.scope = own_scope
            self.modules -= 1

    def timeline(self) -> Timeline:
        """Return the timeline of the calling thread, which may be one of autograd's."""
        ident = threading.get_ident()
        return self.timelines.get(ident) or self.timelines.setdefault(ident, Timeline())
