"""Where events happen. A site is one way of reaching an op on a line; a place is that op, whatever reaches it."""

import os
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import NamedTuple

from detaudit.terms import GRAPH, READ_OR_SAVED, Frame, Phase, StrEnum

FORK = "os.fork"  # as the `call` of a seeding: Python seeds `random` anew in the child
_POOL_LOOPS = (os.path.join("multiprocessing", "pool.py"), os.path.join("concurrent", "futures", "process.py"))
_OTHER_LOOPS = (os.path.join("concurrent", "futures", "thread.py"), os.path.join("data", "_utils", "worker.py"))
_RAY_WORKER = os.path.join("ray", "_private", "workers", "default_worker.py")
TASK_LOOPS = (*_POOL_LOOPS, _OTHER_LOOPS[0])  # these give a task to whichever worker is free


class Depth(StrEnum):
    """How much is recorded."""

    STEPS = "steps"  # results, and what happens to generators
    PROVOKED = "provoked"  # as STEPS, while ops are provoked
    LAYERS = "layers"
    OPS = "ops"

    @property
    def is_shallow(self) -> bool:
        return self in (Depth.STEPS, Depth.PROVOKED)


class Kind(StrEnum):
    OP = "op"
    COMPILED = "compiled"  # one torch.compile graph
    EMPTY = "empty"  # an allocation that nothing has written yet
    ENTRY = "entry"  # a tensor made from Python data
    ADOPT = "adopt"  # a tensor laid over memory that came from elsewhere
    COLLECTIVE = "collective"  # its call; see tickets.py
    DELIVERY = "delivery"  # its outputs, once its work is done
    READ = "read"  # a tensor read into Python
    HANDOVER = "handover"  # a tensor's memory given to code outside torch
    DRAW = "draw"  # from a generator of NumPy or `random`
    GENERATOR = "generator"  # the state of torch's generators after a step that drew from them, at the depth of steps
    FILE = "file"  # a test of whether a file exists
    TOP = "top"  # a call of an outermost module starts
    ENTER = "enter"
    EXIT = "exit"
    GRADIENT = "gradient"  # gradients leaving a module
    STATE = "state"  # parameters and buffers before the first step
    RESULT = "result"
    # These have no events. What a run prints and writes is kept apart from its traces.
    PRINTED = "printed"  # the op is the stream
    WRITTEN = "written"  # a file, or another result whose line is not known at first; the op names it

    @property
    def is_written(self) -> bool:
        return self in (Kind.PRINTED, Kind.WRITTEN)


class Line(NamedTuple):
    file: str
    number: int


class Place(NamedTuple):
    """One kind of event on one line of code, whichever module or caller runs it. Holds apply to places."""

    kind: Kind
    op: str
    line: Line | None
    backward: bool = False
    revision: int = 1


class SeedPlace(NamedTuple):
    """A call that seeds a generator. With no line, it is the start of the process."""

    call: str
    line: Line | None


class Seeded(StrEnum):
    NEVER = "never"
    ENTROPY = "entropy"
    VALUE = "value"


@dataclass(frozen=True, kw_only=True)
class Seeding:
    """How a generator came by the state that a draw started from."""

    family: str  # torch, numpy or random
    how: Seeded
    call: str = ""
    stack: tuple[Frame, ...] = ()
    # If a library made the call: its function that the user called, and that one's argument for a seed.
    through: str = ""
    argument: str = ""

    @property
    def place(self) -> SeedPlace:
        return SeedPlace(self.call or self.family, line_of(self.stack))

    @property
    def is_seen(self) -> bool:
        """Was the call that seeded it followed? That of a private generator of torch's is not."""
        return bool(self.stack) or self.how is Seeded.NEVER

    @property
    def is_repeatable(self) -> bool:
        """Does it take entropy that the recorder can supply? A seed for torch would also reach every device."""
        return self.how is not Seeded.VALUE and self.family != "torch" and self.call != FORK


@dataclass(frozen=True, kw_only=True)
class Boundary:
    """The nearest enclosing module or autograd.Function whose code may write tensors unseen."""

    name: str
    module: str | None
    module_type: str | None
    stack: tuple[Frame, ...]
    users: bool  # its code is the user's own


@dataclass(frozen=True, kw_only=True)
class Site:
    """All that is the same each time one piece of code causes an event."""

    kind: Kind
    op: str  # for a result, its role
    phase: Phase
    module: str | None = None
    module_type: str | None = None
    stack: tuple[Frame, ...] = ()  # outermost first; for a backward op, that of the forward call
    names: tuple[str | None, ...] = ()  # what each value is called, or the module that it goes to or comes from
    boundary: Boundary | None = None
    seeding: Seeding | None = None
    random: bool = False  # the last input and the last output are a generator's state
    pooled: bool = False  # in a thread or process whose share of the work may change from run to run
    model: str | None = None  # the outermost model that `module` is part of
    # The module calls in progress, outermost first: where each begins in `stack`, its name and its type.
    calls: tuple[tuple[int, str, str], ...] = ()
    revision: int = 1  # the first that records such an event
    replayed: bool = False  # as part of a CUDA graph. Only recordings say so
    shallow: Depth | None = None  # its depth, if that is one of steps
    number: int = field(default=0, compare=False)  # its position among the sites of its trace

    @cached_property
    def frame(self) -> Frame | None:
        return user_frame(self.stack)

    @property
    def graph(self) -> Boundary | None:
        """The compiled graph that this is inside. A generated kernel's name is in `names`."""
        return self.boundary if self.boundary and self.boundary.name == GRAPH else None

    @cached_property
    def where(self) -> str:
        """The line, as a reader is told it."""
        line = line_of(self.stack)
        return f"{line.file.removeprefix(os.getcwd() + os.sep)}:{line.number}" if line else ""

    @cached_property
    def place(self) -> Place:
        if self.kind is Kind.WRITTEN:
            return Place(self.kind, self.op, None)
        if self.kind is Kind.EXIT and self.boundary:
            return Place(self.kind, self.op, line_of(self.boundary.stack))
        return Place(self.kind, self.op, line_of(self.stack), self.phase is Phase.BACKWARD, self.revision)

    @property
    def seed_place(self) -> SeedPlace | Place:
        """Where the generator of this draw can be given a seed: where it was seeded, or here if that was not seen."""
        return self.seeding.place if self.seeding and self.seeding.is_seen else self.place

    @cached_property
    def loose_key(self) -> str:
        """Pairs events across runs whatever their line. Keys are only ever compared, and text hashes fastest."""
        return f"{self.kind}|{self.op}|{self.revision}|{self.module}|{self.phase is Phase.BACKWARD}"

    @cached_property
    def key(self) -> str:
        """Pairs events across runs. It has the line's text, not its number, to survive a change of commit."""
        named = self.kind is Kind.TOP or (self.kind is Kind.RESULT and self.op not in READ_OR_SAVED)
        if named:
            return f"{self.loose_key}|{self.module_type}"
        return f"{self.loose_key}|{self.frame.source.strip() if self.frame else ''}"

    @cached_property
    def exact_key(self) -> str:
        """As `key`, with the line of each caller, for runs of the same code that do different work."""
        return f"{self.key}|{self.model}|{[frame.line for frame in self.stack if frame.user]}"

    @cached_property
    def route(self) -> str:
        """Tells apart the ways to one `key`, through the user's code and the libraries'."""
        return "|".join(f"{frame.function} {frame.source.strip() or frame.line}" for frame in self.stack)


SITE_FIELDS = tuple(each.name for each in fields(Site) if each.name != "number")  # those that a trace holds


def user_frame(stack: tuple[Frame, ...]) -> Frame | None:
    """The innermost line of the user's own code."""
    return next((frame for frame in reversed(stack) if frame.user), None)


def line_of(stack: tuple[Frame, ...]) -> Line | None:
    """The user's innermost line, or else the innermost of all."""
    frame = user_frame(stack) or (stack[-1] if stack else None)
    return Line(frame.file, frame.line) if frame else None


def in_process_pool(stack: tuple[Frame, ...]) -> bool:
    """Is this the work of a pool of processes?"""
    return any(map(_takes_tasks, stack))


def _takes_tasks(frame: Frame) -> bool:
    is_pythons = frame.file.endswith(_POOL_LOOPS) and frame.function.endswith("worker")
    return is_pythons or frame.file.endswith(_RAY_WORKER)


def in_pool(stack: tuple[Frame, ...]) -> bool:
    """Is this the work of a pool of threads or processes, or of a DataLoader's worker?"""
    return in_process_pool(stack) or any(frame.file.endswith(_OTHER_LOOPS) for frame in stack)
