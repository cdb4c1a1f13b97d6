"""Records each *visit*, or execution, of the user's statements, with fingerprints of their variables.

It uses `sys.settrace`. A visit begins when a frame reaches a statement, and ends when the frame reaches another or
returns. The variables that the statement reads are fingerprinted at its start, and those that it assigns or may have
changed at its end.
"""

import ast
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from detaudit.record.lines.digests import NUMBERS, Digests, is_instance
from detaudit.record.lines.lookup import ABSENT, code_of, is_code, look_up, receiver_of
from detaudit.record.lines.spool import Spool
from detaudit.record.lines.watched_files import WatchedFiles
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import guarded
from detaudit.trace.statements import COMPREHENSIONS, Access, Statement, StatementKey, Statements, spelled
from detaudit.trace.visits import RETURNED, LineVisit, Variable, VisitId, visits_folder

# A statement's later visits go unrecorded once any of these three limits is reached.
MAX_VISITS = 256
SECONDS_FOR_ONE = 0.3
SECONDS_FOR_ALL = 30.0
# Two statements may give the same integer below this by chance.
SMALL = 100
Hook = Callable[[FrameType, str, Any], Any]


@dataclass(slots=True)
class _Running:
    """A visit that has begun."""

    id: VisitId
    statement: Statement
    start: int
    inputs: dict[str, Variable] = field(default_factory=dict)
    # The statement may change these inputs in place.
    exposed: dict[str, Any] = field(default_factory=dict)
    # These are the ids of all its inputs.
    given: set[int] = field(default_factory=set)


class Tracer:
    def __init__(self, log: EventLog, digests: Digests, files: Iterable[str]) -> None:
        self._log, self._digests = log, digests
        self._spool = Spool(log, visits_folder(log.run.store, log.run.number))
        self._files: dict[str, Statements | None] = {}
        self._running: dict[FrameType, _Running] = {}
        # Each statement has its number of visits, and the seconds that recording them took.
        self._counts: dict[Statement, tuple[int, float]] = {}
        # These statements have reached a limit.
        self._spent: set[Statement] = set()
        # Each opaque object, by id and type, maps to the statement that first assigned it.
        self._makers: dict[tuple[int, type], StatementKey] = {}
        self._numbers = itertools.count()
        self._seconds = 0.0
        self._watched = WatchedFiles(files)

    def install(self, undo: ExitStack) -> None:
        self._watched.install(undo)
        undo.callback(sys.settrace, sys.gettrace())
        undo.callback(threading.settrace, threading.gettrace())
        threading.settrace(self._called)
        sys.settrace(self._called)

    def finish(self) -> None:
        """Close the visits that the end of the run has cut short."""
        for running in list(self._running.values()):
            if running.id[0] == os.getpid():
                self._write(running, None, {}, 0)
        self._running.clear()
        self._spool.flush()

    def forked(self) -> None:
        self._counts, self._spent, self._seconds = {}, set(), 0.0

    def _called(self, frame: FrameType, event: str, argument: object) -> Hook | None:
        code = frame.f_code
        statements = self._files.get(code.co_filename, ABSENT)
        if statements is ABSENT:
            is_user = self._log.frames.is_user(code.co_filename)
            statements = Statements(os.path.abspath(code.co_filename)) if is_user else None
            self._files[code.co_filename] = statements
        if statements is None or code.co_name in COMPREHENSIONS or not self._log.open:
            return None
        return self._following(statements, code)

    def _following(self, statements: Statements, code: CodeType) -> Hook:
        """Return the trace function for one call. It runs on every line, and mostly finds that it has nothing to do."""
        only = statements.lambdas.get(code.co_firstlineno) if code.co_name == "<lambda>" else None
        by_line, running = {} if code.co_name == "<lambda>" else statements.by_line, self._running
        current: Statement | None = None

        def hook(frame: FrameType, event: str, argument: object) -> Hook:
            nonlocal current
            if event == "line":
                statement = only or by_line.get(frame.f_lineno)
                if statement is not current:
                    left, current = current, statement
                    starts = statement and statement not in self._spent and not _is_exit(statement, left)
                    if starts or frame in running:
                        self._step(frame, statement if starts else None, frame.f_lineno, None)
            elif event == "return" and frame in running:
                self._step(frame, None, 0, argument)
            return hook

        return hook

    @guarded
    def _step(self, frame: FrameType, statement: Statement | None, line: int, returned: object) -> None:
        """End the frame's visit, and begin one to `statement`."""
        ended = self._running.pop(frame, None)
        if not self._log.open:
            return
        with self._log.thread().pause():
            scopes = dict(frame.f_locals) if frame.f_locals is not frame.f_globals else {}, frame.f_globals
            if ended and ended.id[0] == os.getpid():
                self._timed(ended.statement, self._end, ended, frame, scopes, line, returned)
            if statement and statement not in self._spent:
                self._running[frame] = self._timed(statement, self._begin, statement, scopes)
        # Python copies `f_locals` back into the frame. Refresh it, or it would undo another thread's assignment.
        frame.f_locals  # noqa: B018

    def _timed(self, statement: Statement, work: Callable[..., Any], *args: Any) -> Any:
        started = time.thread_time()
        done = work(*args)
        visits, seconds = self._counts.get(statement, (0, 0.0))
        taken = time.thread_time() - started
        self._counts[statement], self._seconds = (visits + (done is None), seconds + taken), self._seconds + taken
        return done

    def _begin(self, statement: Statement, scopes: tuple[Mapping[str, Any], ...]) -> _Running:
        running = _Running((os.getpid(), next(self._numbers)), statement, time.monotonic_ns())
        values: dict[str, Any] = {}
        for access in statement.reads:
            values[spelled(access)] = self._read(access, scopes)
        for callee, arguments in statement.calls:
            function, is_whole = look_up(callee, scopes) if callee else (ABSENT, False)
            if is_whole and self._is_users(function):
                # The function's own statements say what it reads.
                continue
            given = {spelled(access): self._read(access, scopes) for access in arguments}
            if callee and function is not ABSENT:
                given[spelled(callee[:-1] or callee)] = receiver_of(function) if is_whole else function
            running.exposed |= given
        # A write into a view also changes the array behind it.
        for access in statement.assigns:
            view = look_up(access, scopes)[0]
            if is_instance(view, "numpy", "ndarray") and view.base is not None:
                running.exposed[f"{spelled(access)}.base"] = view.base
        running.inputs = self._seen(values | running.exposed)
        running.given = set(map(id, (values | running.exposed).values()))
        running.exposed = {name: value for name, value in running.exposed.items() if _may_change(value)}
        return running

    def _end(
        self, running: _Running, frame: FrameType, scopes: tuple[Mapping[str, Any], ...], line: int, returned: object
    ) -> None:
        after = self._seen({name: value for name, value in running.exposed.items() if name in running.inputs})
        outputs = {name: seen for name, seen in after.items() if seen.fingerprint != running.inputs[name].fingerprint}
        assigned = {spelled(access): look_up(access, scopes)[0] for access in running.statement.assigns}
        assigned |= {} if returned is None else {RETURNED: returned}
        self._write(running, frame, outputs | self._seen(assigned, running) | self._watched.changes(), line)

    def _write(self, running: _Running, frame: FrameType | None, outputs: dict[str, Variable], then: int) -> None:
        statement = running.statement
        visits, seconds = self._counts.get(statement, (0, 0.0))
        if is_last := visits + 1 >= MAX_VISITS or seconds > SECONDS_FOR_ONE or self._seconds > SECONDS_FOR_ALL:
            self._spent.add(statement)
        while frame is not None and frame not in self._running:
            frame = frame.f_back
        caller = None if frame is None else self._running[frame].id
        times = running.start, time.monotonic_ns()
        process = self._spool.process()
        # A caller in the parent process only made the pool. It did not give the task its arguments.
        if caller and caller[0] != os.getpid() and not process:
            caller = None
        self._spool.add(
            LineVisit(running.id, statement.key, process, caller, *times, running.inputs, outputs, then, is_last)
        )

    def _read(self, access: Access, scopes: tuple[Mapping[str, Any], ...]) -> Any:
        value = look_up(access, scopes)[0]
        return receiver_of(value) if is_code(value) and not self._is_users(value) else value

    def _is_users(self, callee: object) -> bool:
        return (code := code_of(callee)) is not None and self._log.frames.is_user(code.co_filename)

    def _seen(self, values: dict[str, Any], by: _Running | None = None) -> dict[str, Variable]:
        """Fingerprint these variables. `by` is the visit that has just assigned them."""
        found = {}
        for name, value in values.items():
            if value is ABSENT or is_code(value):
                continue
            digest, key = self._digests.of(value), (id(value), type(value))
            # If the statement was given the object, it did not make it, and only gives it another name.
            if digest.is_opaque and by and id(value) not in by.given:
                self._makers[key] = by.statement.key
            made_by = self._makers.get(key) if digest.is_opaque else None
            is_set = issubclass(type(value), set | frozenset)
            is_small = value is None or (type(value) in (int, bool) and abs(value) < SMALL)
            found[name] = Variable(digest.fingerprint, digest.parts, digest.has_tensors, is_set, is_small, made_by)
        return found


def _may_change(value: object) -> bool:
    """Return whether to check a value for changes in place. Tensors are left out, since their ops are recorded."""
    return type(value) not in (*NUMBERS, str, bytes) and not is_instance(value, "torch", "Tensor")


def _is_exit(statement: Statement, left: Statement | None) -> bool:
    """Return whether this is the end of a `with` block, at which Python returns to the block's first line."""
    node = statement.nodes[0]
    return isinstance(node, ast.With) and left is not None and node.lineno < left.key.line <= (node.end_lineno or 0)
