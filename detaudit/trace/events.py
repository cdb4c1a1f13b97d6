"""What a trace is made of. docs/recordings.md describes the file format."""

import os
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from detaudit.terms import Frame, Phase

FORMAT = "detaudit-trace"
VERSION = 1
REVISION = 2  # of what counts as a result. Two traces are compared on what both revisions hold
SUFFIX = ".jsonl"
STOPPED = ".stopped"  # an empty file for each process that was ended by --steps
UNRECORDED = ".unrecorded"  # a file for each Python process that the recorder did not reach, with its command
FORK = "os.fork"  # as the `call` of a seeding: Python seeds `random` anew in the child
LABEL = "label"  # the role of what is saved to describe a run, such as the time
READ_OR_SAVED = frozenset({"read", "saved", LABEL})  # results that the program itself takes out of torch

# A value is a plain sequence, since a step has thousands. These are its fields.
FINGERPRINT, STORAGE, FORM, OFFSET, PARTIAL = range(5)
Value = tuple[int, ...]
NO_STORAGE = 0  # of a value that is no tensor, or has no memory


class Kind(StrEnum):
    OP = "op"
    COMPILED = "compiled"  # one torch.compile graph
    EMPTY = "empty"  # an allocation that nothing has written yet
    ENTRY = "entry"  # a tensor made from Python data
    ADOPT = "adopt"  # a tensor laid over memory that came from elsewhere
    COLLECTIVE = "collective"
    READ = "read"  # a tensor read into Python
    HANDOVER = "handover"  # a tensor's memory given to code outside torch
    DRAW = "draw"  # from a generator of NumPy or `random`
    FILE = "file"  # a test of whether a file exists
    TOP = "top"  # a call of an outermost module starts
    ENTER = "enter"
    EXIT = "exit"
    GRADIENT = "gradient"  # gradients leaving a module
    STATE = "state"  # parameters and buffers before the first step
    RESULT = "result"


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

    @cached_property
    def frame(self) -> Frame | None:
        return user_frame(self.stack)

    @cached_property
    def where(self) -> str:
        """The line, as a reader is told it."""
        return line_of(self.stack).removeprefix(os.getcwd() + os.sep)

    @cached_property
    def place(self) -> str:
        """Names the line of code, whichever module runs it. Holds apply to places."""
        if self.kind is Kind.EXIT and self.boundary:
            return f"{self.kind} {self.op} {line_of(self.boundary.stack)}"
        return f"{self._label(' ')} {'backward ' * (self.phase is Phase.BACKWARD)}{line_of(self.stack)}"

    @cached_property
    def loose_key(self) -> str:
        return f"{self._label('|')}|{self.module}|{self.phase is Phase.BACKWARD}"

    def _label(self, separator: str) -> str:
        return f"{self.kind}{separator}{self.op}" + (f"+{self.revision}" if self.revision > 1 else "")

    @cached_property
    def key(self) -> str:
        """Pairs events across runs. It has the line's text, not its number, to survive a change of commit."""
        named = self.kind is Kind.TOP or (self.kind is Kind.RESULT and self.op not in READ_OR_SAVED)
        if named:
            return f"{self.loose_key}|{self.module_type}"
        return f"{self.loose_key}|{self.frame.source.strip() if self.frame else ''}"

    @cached_property
    def exact_key(self) -> str:
        """For runs of the same code that do different work, where a call must not pass for another."""
        return f"{self.key}|{self.model}|{[frame.line for frame in self.stack if frame.user]}"


class Event(NamedTuple):
    site: Site
    step: int
    constants: int  # fingerprint of the arguments that are not tensors
    inputs: list[Value]
    outputs: list[Value]

    @property
    def results(self) -> int:
        """How many a result event holds: each value is one, and so is their structure."""
        return len(self.inputs) + bool(self.constants)


def user_frame(stack: tuple[Frame, ...]) -> Frame | None:
    """The innermost line of the user's own code."""
    return next((frame for frame in reversed(stack) if frame.user), None)


def line_of(stack: tuple[Frame, ...]) -> str:
    frame = user_frame(stack) or (stack[-1] if stack else None)
    return f"{frame.file}:{frame.line}" if frame else ""
