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
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from detaudit.record.lines.digests import IMMUTABLE_TYPES, Digests
from detaudit.record.lines.lookup import ABSENT, Scopes, code_of, is_code, is_instance, look_up, receiver_of
from detaudit.record.lines.watched_files import WatchedFiles
from detaudit.record.lines.work_names import WorkNames
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import guarded
from detaudit.record.store import Store
from detaudit.trace.statements import COMPREHENSIONS, Access, Statement, StatementKey, Statements, spelled
from detaudit.trace.visits import RETURNED, LineVisit, Variable, VisitId, visits_folder

# A statement's later visits go unrecorded once any of these three limits is reached.
MAX_VISITS = 256
MAX_SECONDS_PER_STATEMENT = 0.3
MAX_SECONDS_PER_PROCESS = 30.0
# Two statements may give the same integer below this by chance.
SMALL_INTEGER = 100
TraceFunction = Callable[[FrameType, str, Any], Any]


@dataclass(slots=True)
class _OpenVisit:
    """A visit that has begun."""

    id: VisitId
    statement: Statement
    start: int
    inputs: dict[str, Variable] = field(default_factory=dict)
    # These are the ids of the objects behind `inputs`.
    input_ids: set[int] = field(default_factory=set)
    # The statement may change these inputs in place.
    mutable_inputs: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class _Cost:
    """What recording one statement has cost so far."""

    visits: int = 0
    seconds: float = 0.0


class Tracer:
    """Traces the threads of one process. A change to one of `files`, which are globs, counts as an output."""

    def __init__(self, log: EventLog, digests: Digests, files: Iterable[str]) -> None:
        self._log = log
        self._digests = digests
        self._store = Store.create(visits_folder(log.run.store, log.run.number))
        self._work_names = WorkNames(log)
        self._watched = WatchedFiles(files)
        # A library's file maps to None.
        self._statements_by_file: dict[str, Statements | None] = {}
        self._open_visits: dict[FrameType, _OpenVisit] = {}
        self._visit_numbers = itertools.count()
        # Each opaque object, by id and type, maps to the statement that first assigned it.
        self._makers: dict[tuple[int, type], StatementKey] = {}
        self._costs: dict[Statement, _Cost] = defaultdict(_Cost)
        self._total_seconds = 0.0
        self._over_budget: set[Statement] = set()

    def install(self, undo: ExitStack) -> None:
        self._watched.install(undo)
        undo.callback(sys.settrace, sys.gettrace())
        undo.callback(threading.settrace, threading.gettrace())
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)

    def finish(self) -> None:
        """Close the visits that the end of the run has cut short."""
        for visit in list(self._open_visits.values()):
            # A forked process inherits its parent's open visits.
            if visit.id[0] == os.getpid():
                self._write(visit, frame=None, outputs={}, next_line=0)
        self._open_visits.clear()
        self._store.close()

    def forked(self) -> None:
        """Give a forked process a budget of its own."""
        self._costs.clear()
        self._total_seconds = 0.0
        self._over_budget.clear()

    def _on_call(self, frame: FrameType, event: str, argument: object) -> TraceFunction | None:
        """Return the trace function for a call of the user's code, or None for any other call."""
        code = frame.f_code
        statements = self._statements_by_file.get(code.co_filename, ABSENT)
        if statements is ABSENT:
            is_user = self._log.frames.is_user(code.co_filename)
            statements = Statements(os.path.abspath(code.co_filename)) if is_user else None
            self._statements_by_file[code.co_filename] = statements
        if statements is None or code.co_name in COMPREHENSIONS or not self._log.open:
            return None
        return self._trace_function(statements, code)

    def _trace_function(self, statements: Statements, code: CodeType) -> TraceFunction:
        """Return the trace function for one call. It runs on every line, and mostly finds that it has nothing to do."""
        open_visits = self._open_visits
        by_line = statements.by_line
        whole_lambda = None
        if code.co_name == "<lambda>":
            # A lambda is one statement, and is no part of the statement on its line.
            whole_lambda = statements.lambdas.get(code.co_firstlineno)
            by_line = {}
        current: Statement | None = None

        def trace(frame: FrameType, event: str, argument: object) -> TraceFunction:
            nonlocal current
            if event == "line":
                statement = whole_lambda or by_line.get(frame.f_lineno)
                if statement is not current:
                    previous = current
                    current = statement
                    if statement and statement not in self._over_budget and not _is_end_of_with(statement, previous):
                        self._move_on(frame, statement, frame.f_lineno, None)
                    elif frame in open_visits:
                        self._move_on(frame, None, frame.f_lineno, None)
            elif event == "return" and frame in open_visits:
                self._move_on(frame, None, 0, argument)
            return trace

        return trace

    @guarded
    def _move_on(self, frame: FrameType, statement: Statement | None, next_line: int, returned: object) -> None:
        """End the frame's open visit if it has one, and begin a visit to `statement` if that is given."""
        ended = self._open_visits.pop(frame, None)
        if not self._log.open:
            return
        with self._log.thread().pause():
            local_variables = {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)
            scopes = (local_variables, frame.f_globals)
            # A forked process inherits its parent's open visits.
            if ended and ended.id[0] == os.getpid():
                started = time.thread_time()
                self._write(ended, frame, self._outputs(ended, scopes, returned), next_line)
                self._charge(ended.statement, started)
            if statement and statement not in self._over_budget:
                started = time.thread_time()
                self._open_visits[frame] = self._begin(statement, scopes)
                self._charge(statement, started)
        # Python copies `f_locals` back into the frame. Refresh it, or it would undo another thread's assignment.
        frame.f_locals  # noqa: B018

    def _charge(self, statement: Statement, started: float) -> None:
        """Count this thread's time since `started` against the budgets."""
        seconds = time.thread_time() - started
        self._costs[statement].seconds += seconds
        self._total_seconds += seconds

    def _begin(self, statement: Statement, scopes: Scopes) -> _OpenVisit:
        visit = _OpenVisit((os.getpid(), next(self._visit_numbers)), statement, time.monotonic_ns())
        inputs = {spelled(access): self._read(access, scopes) for access in statement.reads}
        exposed = self._exposed_to_change(statement, scopes)
        inputs |= exposed
        visit.inputs = self._variables(inputs)
        visit.input_ids = set(map(id, inputs.values()))
        for name, value in exposed.items():
            if name in visit.inputs and _may_change(value):
                visit.mutable_inputs[name] = value
        return visit

    def _exposed_to_change(self, statement: Statement, scopes: Scopes) -> dict[str, Any]:
        """Return the objects that the statement hands to a library, or writes to through a view."""
        exposed = {}
        for callee, arguments in statement.calls:
            function, is_whole = look_up(callee, scopes) if callee else (ABSENT, False)
            if is_whole and self._is_users(function):
                # The function's own statements say what it reads.
                continue
            for access in arguments:
                exposed[spelled(access)] = self._read(access, scopes)
            if callee and function is not ABSENT:
                # If the method could not be looked up without running code, `function` is already its object.
                receiver = receiver_of(function) if is_whole else function
                # A callable object goes by its own name, since one line may call several from the same owner.
                is_callable_object = is_whole and receiver is function
                owner = callee if is_callable_object else callee[:-1] or callee
                exposed[spelled(owner)] = receiver
        for access in statement.assigns:
            view, _ = look_up(access, scopes)
            if is_instance(view, "numpy", "ndarray") and view.base is not None:
                exposed[f"{spelled(access)}.base"] = view.base
        return exposed

    def _outputs(self, visit: _OpenVisit, scopes: Scopes, returned: object) -> dict[str, Variable]:
        """Return what a visit that has just ended changed in place, assigned, returned, or wrote to a watched file."""
        outputs = {}
        for name, variable in self._variables(visit.mutable_inputs).items():
            if variable.fingerprint != visit.inputs[name].fingerprint:
                outputs[name] = variable
        assigned = {spelled(access): look_up(access, scopes)[0] for access in visit.statement.assigns}
        if returned is not None:
            assigned[RETURNED] = returned
        return outputs | self._variables(assigned, assigned_by=visit) | self._watched.changes()

    def _write(self, visit: _OpenVisit, frame: FrameType | None, outputs: dict[str, Variable], next_line: int) -> None:
        """Write down a visit that has ended, and mark it as its statement's last if a budget is used up."""
        cost = self._costs[visit.statement]
        cost.visits += 1
        is_out_of_time = cost.seconds > MAX_SECONDS_PER_STATEMENT or self._total_seconds > MAX_SECONDS_PER_PROCESS
        is_last = is_out_of_time or cost.visits >= MAX_VISITS
        if is_last:
            self._over_budget.add(visit.statement)
        while frame is not None and frame not in self._open_visits:
            frame = frame.f_back
        caller = None if frame is None else self._open_visits[frame].id
        end = time.monotonic_ns()
        process = self._work_names.current()
        # A caller in the parent process only made the pool. It did not give the task its arguments.
        if caller and caller[0] != os.getpid() and not process:
            caller = None
        key = visit.statement.key
        done = LineVisit(visit.id, key, process, caller, visit.start, end, visit.inputs, outputs, next_line, is_last)
        self._store.add_record(done, at_once=bool(self._log.identity.parent))

    def _read(self, access: Access, scopes: Scopes) -> Any:
        """Return the value of an access. A library's method counts as the object that it is bound to."""
        value, _ = look_up(access, scopes)
        if is_code(value) and not self._is_users(value):
            return receiver_of(value)
        return value

    def _is_users(self, callee: object) -> bool:
        code = code_of(callee)
        return code is not None and self._log.frames.is_user(code.co_filename)

    def _variables(self, values: dict[str, Any], assigned_by: _OpenVisit | None = None) -> dict[str, Variable]:
        """Fingerprint these values, but for those that are absent or are code."""
        variables = {}
        for name, value in values.items():
            if value is ABSENT or is_code(value):
                continue
            digest = self._digests.of(value)
            maker = None
            if digest.is_opaque:
                identity = (id(value), type(value))
                # If the statement was given the object, it did not make it, and only gives it another name.
                if assigned_by and id(value) not in assigned_by.input_ids:
                    self._makers[identity] = assigned_by.statement.key
                maker = self._makers.get(identity)
            is_set = issubclass(type(value), (set, frozenset))
            is_small = value is None or (type(value) in (int, bool) and abs(value) < SMALL_INTEGER)
            variables[name] = Variable(digest.fingerprint, digest.parts, digest.has_tensors, is_set, is_small, maker)
        return variables


def _may_change(value: object) -> bool:
    """Return whether to check a value for changes in place. Tensors are left out, since their ops are recorded."""
    return type(value) not in IMMUTABLE_TYPES and not is_instance(value, "torch", "Tensor")


def _is_end_of_with(statement: Statement, previous: Statement | None) -> bool:
    """Return whether this is the end of a `with` block, at which Python returns to the block's first line."""
    node = statement.nodes[0]
    if not isinstance(node, ast.With) or previous is None:
        return False
    return node.lineno < previous.key.line <= (node.end_lineno or 0)
