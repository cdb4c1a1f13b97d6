"""Where events happen.

A `Site` is one way of reaching an op on a line, with its whole stack, module and phase. A `Place` is that op on that
line, however it is reached. Events are paired across runs by their sites, and holds apply to places.
"""

import os
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import NamedTuple

from detaudit.terms import GRAPH, READ_OR_SAVED, Frame, Phase, StrEnum

# Python seeds `random` anew in a forked child. This is the `call` of such a seeding.
FORK = "os.fork"
_PROCESS_POOL_LOOPS = (os.path.join("multiprocessing", "pool.py"), os.path.join("concurrent", "futures", "process.py"))
_THREAD_POOL_LOOP = os.path.join("concurrent", "futures", "thread.py")
_LOADER_LOOP = os.path.join("data", "_utils", "worker.py")
_RAY_WORKER = os.path.join("ray", "_private", "workers", "default_worker.py")
# The loops in these files give each task to whichever worker is free.
TASK_LOOPS = (*_PROCESS_POOL_LOOPS, _THREAD_POOL_LOOP)


class Depth(StrEnum):
    """How much is recorded. The properties are cached, since the recorder asks for them at every module call."""

    # Only results are recorded, and what happens to generators.
    STEPS = "steps"
    # This records the same as STEPS, while ops are provoked.
    PROVOKED = "provoked"
    LAYERS = "layers"
    OPS = "ops"

    @cached_property
    def records_ops(self) -> bool:
        return self is Depth.OPS

    @cached_property
    def records_layers(self) -> bool:
        """Whether every module's inputs, outputs and gradients are recorded, in place of its ops."""
        return self is Depth.LAYERS

    @cached_property
    def is_shallow(self) -> bool:
        """Whether neither ops nor layers are recorded."""
        return self in (Depth.STEPS, Depth.PROVOKED)

    @cached_property
    def ignores_ops(self) -> bool:
        """Whether no op is looked at, whatever else the plan asks for."""
        return self is Depth.STEPS


class Kind(StrEnum):
    """What kind of thing an event is."""

    OP = "op"
    # One torch.compile graph ran.
    COMPILED = "compiled"
    # Memory was allocated, and nothing has written it yet.
    EMPTY = "empty"
    # A tensor was made from Python data.
    ENTRY = "entry"
    # A tensor was laid over memory that came from elsewhere.
    ADOPT = "adopt"
    # A collective was called, and later delivered its outputs. See collective_calls.py.
    COLLECTIVE = "collective"
    DELIVERY = "delivery"
    # A tensor was read into Python.
    READ = "read"
    # A tensor's memory was given to code outside torch.
    HANDOVER = "handover"
    # A number was drawn from a generator of NumPy or `random`.
    DRAW = "draw"
    # At the depth of steps, this is the state of torch's generators after a step that drew from them.
    GENERATOR = "generator"
    # The program tested whether a file exists.
    FILE = "file"
    # A call of an outermost module starts.
    TOP = "top"
    ENTER = "enter"
    EXIT = "exit"
    # Gradients leave a module.
    GRADIENT = "gradient"
    # These are the parameters and buffers before the first step.
    STATE = "state"
    RESULT = "result"
    # The last two kinds have no events, since what a run prints and writes is kept apart from its traces. For PRINTED,
    # the op names the stream. For WRITTEN, it names a file or another result whose line is not known at first.
    PRINTED = "printed"
    WRITTEN = "written"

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
    # One line can have several events for one role. These two fields, which are those of `Site`, keep them apart.
    is_main: bool = False
    late: bool = False

    @classmethod
    def of_call(cls, name: str, frame: Frame, kind: Kind = Kind.ENTRY) -> "Place":
        """Return the place of a call that leaves no event, such as that of `numpy.empty`, on this line."""
        return cls(kind, name, Line(frame.file, frame.line))


class SeedPlace(NamedTuple):
    """A call that seeds a generator. With no line, it is the start of the process."""

    call: str
    line: Line | None


class Seeded(StrEnum):
    """What a generator was seeded from."""

    NEVER = "never"
    ENTROPY = "entropy"
    VALUE = "value"


@dataclass(frozen=True, kw_only=True)
class Seeding:
    """How a generator came by the state that a draw started from."""

    # The family is `torch`, `numpy` or `random`.
    family: str
    how: Seeded
    call: str = ""
    stack: tuple[Frame, ...] = ()
    # If a library made the call, these name the function that the user called, and its argument for a seed.
    through: str = ""
    argument: str = ""

    @property
    def place(self) -> SeedPlace:
        return SeedPlace(self.call or self.family, line_of(self.stack))

    @property
    def is_seen(self) -> bool:
        """Whether the seeding call, if there was one, was observed. That of a private torch generator is not."""
        return bool(self.stack) or self.how is Seeded.NEVER

    @property
    def takes_any_seed(self) -> bool:
        """Whether the recorder may supply its entropy. For torch it may not: a seed would reach every device."""
        return self.how is not Seeded.VALUE and self.family != "torch" and self.call != FORK


@dataclass(frozen=True, kw_only=True)
class Boundary:
    """The nearest enclosing module or autograd.Function whose code may write tensors unseen."""

    name: str
    module: str | None
    module_type: str | None
    stack: tuple[Frame, ...]
    # Its code is the user's own.
    users: bool


@dataclass(frozen=True, kw_only=True)
class Site:
    """All that is the same each time one piece of code causes an event."""

    kind: Kind
    # For a result, this is its role.
    op: str
    phase: Phase
    module: str | None = None
    module_type: str | None = None
    # The outermost frame comes first. A backward op has the stack of its forward call.
    stack: tuple[Frame, ...] = ()
    # For each value, this is its name, or the module that it goes to or comes from.
    names: tuple[str | None, ...] = ()
    boundary: Boundary | None = None
    seeding: Seeding | None = None
    # If this is true, the last input and the last output are a generator's state.
    random: bool = False
    # The site is in a thread or process whose share of the work may change from run to run.
    pooled: bool = False
    # This is the outermost model that `module` is part of.
    model: str | None = None
    # These are the module calls in progress, outermost first: where each begins in `stack`, its name and its type.
    calls: tuple[tuple[int, str, str], ...] = ()
    # A result's values begin with this many tensors, and any others are numbers or texts. In a save, only the entries
    # of a checkpoint are counted, and further tensors may follow them. See `Saver` in record/process/saves.py.
    tensor_count: int = 0
    # The program did not ask for this result: a library or a module's code read it, or it came up while loading data.
    incidental: bool = False
    # A collective was still filling this result when it was made, so it was recorded after the program's wait.
    late: bool = False
    # The event is part of a CUDA graph's replay. Only recordings set this.
    replayed: bool = False
    # If the site was recorded at STEPS or PROVOKED, this says which.
    shallow: Depth | None = None
    # This is the site's position among the sites of its trace.
    number: int = field(default=0, compare=False)

    @cached_property
    def frame(self) -> Frame | None:
        """The innermost frame of the user's own code."""
        return user_frame(self.stack)

    @cached_property
    def is_main(self) -> bool:
        """Whether this is a result with tensors that the program asked for, recorded as they were made.

        Those tensors are its main values. All other values of results are minor, and more often differ without harm.
        """
        return self.tensor_count > 0 and not self.incidental and not self.late

    @property
    def graph(self) -> Boundary | None:
        """The compiled graph that this is inside. A generated kernel's name is in `names`."""
        if self.boundary and self.boundary.name == GRAPH:
            return self.boundary
        return None

    @cached_property
    def where(self) -> str:
        """The file and line, as they are shown to the user."""
        line = line_of(self.stack)
        if line is None:
            return ""
        file = line.file.removeprefix(os.getcwd() + os.sep)
        return f"{file}:{line.number}"

    @cached_property
    def place(self) -> Place:
        if self.kind is Kind.WRITTEN:
            return Place(self.kind, self.op, None)
        if self.kind is Kind.EXIT and self.boundary:
            return Place(self.kind, self.op, line_of(self.boundary.stack))
        backward = self.phase is Phase.BACKWARD
        return Place(self.kind, self.op, line_of(self.stack), backward, self.is_main, self.late)

    @property
    def seed_place(self) -> SeedPlace | Place:
        """Where the generator of this draw can be given a seed: where it was seeded, or here if that was not seen."""
        if self.seeding and self.seeding.is_seen:
            return self.seeding.place
        return self.place

    @cached_property
    def loose_key(self) -> str:
        """A key that pairs events across runs whatever their line. Keys are only compared, and strings hash fastest."""
        backward = self.phase is Phase.BACKWARD
        return f"{self.kind}|{self.op}|{self.is_main}|{self.late}|{self.module}|{backward}"

    @cached_property
    def key(self) -> str:
        """The usual key that pairs events across runs. It has the line's text, not its number, to survive edits."""
        is_models_result = self.kind is Kind.RESULT and self.op not in READ_OR_SAVED
        if self.kind is Kind.TOP or is_models_result:
            return f"{self.loose_key}|{self.module_type}"
        source = self.frame.source.strip() if self.frame else ""
        return f"{self.loose_key}|{source}"

    @cached_property
    def exact_key(self) -> str:
        """Like `key`, but with the line of each caller. It is for runs of the same code that do different work."""
        user_lines = [frame.line for frame in self.stack if frame.user]
        return f"{self.key}|{self.model}|{user_lines}"

    @cached_property
    def route(self) -> str:
        """A key that tells apart the call paths to one `key`, through the user's code and the libraries'."""
        return "|".join(f"{frame.function} {frame.source.strip() or frame.line}" for frame in self.stack)


# A trace stores these fields of a site.
SITE_FIELDS = tuple(member.name for member in fields(Site) if member.name != "number")


def user_frame(stack: tuple[Frame, ...]) -> Frame | None:
    """Return the innermost frame of the user's own code."""
    return next((frame for frame in reversed(stack) if frame.user), None)


def line_of(stack: tuple[Frame, ...]) -> Line | None:
    """Return the user's innermost line, or else the innermost line of all."""
    if not stack:
        return None
    frame = user_frame(stack) or stack[-1]
    return Line(frame.file, frame.line)


def in_process_pool(stack: tuple[Frame, ...]) -> bool:
    """Return whether this stack belongs to a worker in a pool of processes."""
    return any(map(_takes_tasks, stack))


def _takes_tasks(frame: Frame) -> bool:
    is_pythons_worker = frame.file.endswith(_PROCESS_POOL_LOOPS) and frame.function.endswith("worker")
    return is_pythons_worker or frame.file.endswith(_RAY_WORKER)


def in_pool(stack: tuple[Frame, ...]) -> bool:
    """Return whether this stack belongs to a worker of a thread pool, a process pool or a DataLoader."""
    if in_process_pool(stack):
        return True
    return any(frame.file.endswith((_THREAD_POOL_LOOP, _LOADER_LOOP)) for frame in stack)
