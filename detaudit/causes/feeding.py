"""Guesses from the source alone which lines feed a line. This only picks a line to show; experiments decide the cause.

Names are matched by spelling, with no regard to scope, and an attribute counts as a name.
"""

import ast
from collections import defaultdict, deque
from collections.abc import Collection, Iterator

from detaudit.trace.statements import Statement, Statements, called_name, name_of, own_nodes


def lines_feeding(statements: Statements, line: int) -> Iterator[int]:
    """Yield the lines of the statement on `line`, and then those of the statements it depends on, nearest first."""
    start = statements.by_line.get(line)
    if start is None:
        return
    dependencies = _Dependencies(statements.tree)
    waiting = deque(start.nodes)
    reached = set(start.nodes)
    while waiting:
        statement = waiting.popleft()
        yield from _lines_of(statement)
        for dependency in dependencies.of(statement):
            if dependency not in reached:
                reached.add(dependency)
                waiting.append(dependency)


def is_fed_directly(statements: Statements, line: int, feeding_line: int, barriers: Collection[int]) -> bool:
    """Return whether the statement on `line` is that on `feeding_line`, or gets its value through variables alone.

    The way neither begins at nor leads through another statement on the lines in `barriers`.
    """
    start = statements.by_line.get(line)
    feeding = statements.by_line.get(feeding_line)
    if start is None or feeding is None:
        return False
    blocked = {statements.by_line.get(barrier) for barrier in barriers}
    waiting = [start]
    reached = {start}
    while waiting and feeding not in reached:
        reader = waiting.pop()
        for writer in statements.in_order():
            if writer not in reached and writer not in blocked and _passes_variable(writer, reader):
                reached.add(writer)
                waiting.append(writer)
    return feeding in reached


def _passes_variable(writer: Statement, reader: Statement) -> bool:
    """Return whether one statement changes a variable or an attribute that the other mentions."""
    read = {name_of(node) for node in reader.expressions() if isinstance(getattr(node, "ctx", None), ast.Load)}
    shares_variables = writer.scope in (reader.scope, 0)
    for node in writer.nodes:
        for written in _written_by(node):
            is_visible = shares_variables or isinstance(written, ast.Attribute)
            if is_visible and name_of(written) in read - {"", "self"}:
                return True
    return False


def returns_value(statements: Statements, line: int) -> bool:
    """Return whether the statement on this line hands its value to the caller."""
    statement = statements.by_line.get(line)
    return statement is not None and any(isinstance(node, ast.Return) for node in statement.nodes)


class _Dependencies:
    """The statements of a file, by the names that they write and call."""

    def __init__(self, tree: ast.Module) -> None:
        self._parents: dict[ast.AST, ast.stmt] = {}
        self._writers: dict[str, list[ast.stmt]] = defaultdict(list)
        self._callers: dict[str, list[ast.stmt]] = defaultdict(list)
        for statement in sorted(_statements_in(tree), key=lambda node: node.lineno):
            self._add(statement)

    def of(self, statement: ast.AST) -> Iterator[ast.stmt]:
        """Yield the writers of the names that the statement mentions, and then the compound statement around it.

        At the top level of a function, that function's callers take the place of the compound statement.
        """
        names = {name_of(node) for node in own_nodes(statement)} - {"", "self"}
        for name in sorted(names):
            yield from self._writers[name]
        parent = self._parents.get(statement)
        if isinstance(parent, ast.FunctionDef):
            yield from self._callers[self._name_in_calls(parent)]
        elif parent is not None and not isinstance(parent, ast.ClassDef):
            yield parent

    def _name_in_calls(self, function: ast.FunctionDef) -> str:
        owner = self._parents.get(function)
        if function.name == "__init__" and isinstance(owner, ast.ClassDef):
            return owner.name
        return function.name

    def _add(self, statement: ast.stmt) -> None:
        for child in ast.iter_child_nodes(statement):
            self._parents[child] = statement
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            # The whole body of a definition counts as writing its name.
            self._writers[statement.name] += _statements_in(statement)
            return
        for node in own_nodes(statement):
            if isinstance(node, ast.Call):
                self._callers[called_name(node)].append(statement)
        for node in _written_by(statement):
            self._writers[name_of(node)].append(statement)


def _written_by(statement: ast.AST) -> Iterator[ast.AST]:
    """Yield the expressions whose values the statement may change."""
    for node in own_nodes(statement):
        if not isinstance(getattr(node, "ctx", None), ast.Store):
            continue
        if isinstance(node, ast.Subscript):
            yield node.value
        else:
            yield node
    # A call that is made for its effect may change its object or its arguments.
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        call = statement.value
        if isinstance(call.func, ast.Attribute | ast.Subscript):
            yield call.func.value
        yield from call.args


def _statements_in(node: ast.AST) -> list[ast.stmt]:
    return [inner for inner in ast.walk(node) if isinstance(inner, ast.stmt)]


def _lines_of(statement: ast.AST) -> list[int]:
    """Return the lines on which the statement, or any part of it, starts."""
    nodes = [statement, *own_nodes(statement)]
    return sorted({node.lineno for node in nodes if hasattr(node, "lineno")})
