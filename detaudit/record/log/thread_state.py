"""Where one thread of the program is: in which module calls, and in which phase."""

import copy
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
    calls: tuple[tuple[int, str, str], ...] = ()
    stack: tuple[Frame, ...] = ()
    boundary: Boundary | None = None
    sites: tuple[LoggedSite, LoggedSite] | None = None  # of its entry and exit, at the depth of layers


class Scope:
    """One call of a module or Function that is in progress."""

    __slots__ = ("context", "frame", "inputs", "owner", "parent", "watched")

    def __init__(self, parent: "Scope | None", context: Context, frame: FrameType | None) -> None:
        self.parent, self.context, self.frame = parent, context, frame
        self.owner: object = None
        # A boundary starts its own lists; any other call shares those of the boundary around it.
        self.inputs: list[Any] = parent.inputs if parent else []
        self.watched: list[Any] | None = parent.watched if parent else None


@dataclass(frozen=True, slots=True)
class BackwardPass:
    """A backward pass in progress."""

    scope: Scope
    create_graph: bool
    pooled: bool  # as the thread that started it
    began: int  # by the clock of `Order`; a nested pass has the time of the outermost


class ThreadState:
    """One thread of the program, or a device thread while it works on that thread's backward pass."""

    def __init__(self, pooled: bool, depth: Depth, number: int = 0) -> None:
        self.depth = depth  # it changes only as this thread ends a step
        self.pooled = pooled  # its share of the work may change from run to run
        self.number = number  # in the order in which the threads were started
        self.scope = Scope(None, Context(), None)
        self.phase = Phase.SETUP
        self.paused = 0  # above zero while detaudit's own code, or a compiled graph, is running
        self.backward: BackwardPass | None = None
        # How many of each are in progress.
        self.optimizing = 0
        self.loading = 0
        self.modules = 0
        self.ops = 0  # that it has recorded
        self.timelines: dict[int, Timeline] = {}
        self.marks: Marks | None = None  # if the program started it
        self.started_in: Scope | None = None  # the module call that started it, at the line where it did
        self.replica = 0  # the number of the replica that it runs
        self.last_output: tuple[int, list[Any]] = 0, []  # the id and the values of what the latest layer returned
        self.leaves: dict[int, Any] = {}  # the tensors that got a gradient in its backward pass
        self.root = self  # the state of the program's own thread
        # During a backward pass: this state as the pass began, and that of each thread which works on it.
        self.team: tuple[ThreadState, dict[int, ThreadState]] | None = None

    def lead_team(self) -> None:
        """Let autograd's threads join the backward pass that this thread is starting."""
        start = copy.copy(self)
        start.marks = None  # they follow this thread's numbers
        self.team = start, {threading.get_ident(): self}

    def of_this_thread(self) -> "ThreadState":
        """The calling thread's own copy of this state, since autograd's threads work at the same time."""
        if self.team is None:
            return self
        start, threads = self.team
        ident = threading.get_ident()
        return threads.get(ident) or threads.setdefault(ident, copy.copy(start))

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Record nothing that this thread does meanwhile."""
        self.paused += 1
        try:
            yield
        finally:
            self.paused -= 1

    @contextmanager
    def continuing(self, scope: Scope) -> Iterator[None]:
        """Count what this thread does meanwhile as part of another thread's module call."""
        own, self.scope = self.scope, scope
        self.modules += 1
        try:
            yield
        finally:
            self.scope = own
            self.modules -= 1

    def timeline(self) -> Timeline:
        ident = threading.get_ident()
        return self.timelines.get(ident) or self.timelines.setdefault(ident, Timeline())
