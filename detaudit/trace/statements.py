"""The index of a user's source file: its statements, and what each one reads, calls and assigns.

The recorder uses it to trace and hold statements, and the auditor to pick a line to show or to edit. So this file
imports none of the auditor's libraries.
"""

import ast
import tokenize
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from detaudit.terms import Frame

# An access is a path to a value without calls: a name, then attributes and constant keys. A key is wrapped in a tuple
# of one, so `a.b["c"]` is `("a", "b", ("c",))`.
Access = tuple[str | tuple[object], ...]
# A span is the line and column at which an expression starts, and then those at which it ends, as `ast` counts them.
Span = tuple[int, int, int, int]
# These callables only iterate over their arguments, and pass the items on in the order in which they come.
ITERATING_CALLS = {
    "list",
    "tuple",
    "enumerate",
    "zip",
    "iter",
    "map",
    "filter",
    "sum",
    "join",
    "extend",
    "fromkeys",
    "fromiter",
}
# Frames with these names are part of the statement around them.
COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
# These fields of a node hold other statements.
_BODIES = ("body", "orelse", "finalbody", "handlers", "cases")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
# These statements compute no value that is followed, so the index leaves them out.
_VALUELESS = (*_SCOPES, ast.Try, ast.Import, ast.ImportFrom, ast.Pass, ast.Global, ast.Nonlocal, ast.Delete)


class StatementKey(NamedTuple):
    file: str
    line: int
    in_lambda: bool = False


class Expression(NamedTuple):
    """A piece of a statement, with its code as the user spells it."""

    file: str
    span: Span
    code: str

    @property
    def line(self) -> int:
        return self.span[0]

    def parsed(self) -> ast.expr:
        return ast.parse(f"({self.code})", mode="eval").body


class Called(NamedTuple):
    """A call, as far as its callee and its arguments are plain accesses."""

    callee: Access | None
    arguments: tuple[Access, ...]


@dataclass(eq=False)
class Statement:
    """A simple statement, the head of a compound one, or a lambda. Those that share a line count as one."""

    key: StatementKey
    # This is the first line of the enclosing function or class, or 0 at the top level of the file.
    scope: int
    # These are the parameters of the enclosing function.
    parameters: frozenset[str]
    # These lines run or not, depending on which statement comes after this one.
    decides: range
    nodes: list[ast.AST] = field(default_factory=list)
    # A callee or a whole argument is in `calls`, and not here.
    reads: list[Access] = field(default_factory=list)
    calls: list[Called] = field(default_factory=list)
    assigns: list[Access] = field(default_factory=list)

    def expressions(self) -> Iterator[ast.AST]:
        """Yield the nodes inside this statement, outermost first, without the insides of its body and its lambdas."""
        waiting: deque[ast.AST] = deque()
        for node in self.nodes:
            waiting += _own_children(node)
        while waiting:
            node = waiting.popleft()
            yield node
            if not isinstance(node, ast.Lambda):
                waiting += ast.iter_child_nodes(node)

    def iterables(self) -> Iterator[ast.expr]:
        """Yield the expressions that this statement iterates over, outermost first."""
        for node in (*self.nodes, *self.expressions()):
            for iterable in _iterated_by(node):
                if not isinstance(iterable, ast.Starred | ast.GeneratorExp | ast.Constant | ast.Lambda):
                    yield iterable


class _Enclosing(NamedTuple):
    """The innermost constructs around a statement."""

    scope: ast.AST
    # Outside any loop, this is the scope.
    loop: ast.AST
    try_block: ast.Try | None = None

    def inside(self, node: ast.AST) -> "_Enclosing":
        """Return the constructs around the statements in the body of `node`."""
        if isinstance(node, _SCOPES):
            return _Enclosing(scope=node, loop=node)
        if isinstance(node, _LOOPS):
            return self._replace(loop=node)
        if isinstance(node, ast.Try):
            return self._replace(try_block=node)
        return self


class Statements:
    """The statements of one file. A file that cannot be read or parsed has none."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.text, self.tree = _read(file)
        # A statement is listed under each of its lines. The lines of its body are not among them.
        self.by_line: dict[int, Statement] = {}
        # A lambda is listed under its first line.
        self.lambdas: dict[int, Statement] = {}
        self._add_body(self.tree, _Enclosing(scope=self.tree, loop=self.tree))

    def get(self, key: StatementKey) -> Statement | None:
        if key.in_lambda:
            return self.lambdas.get(key.line)
        return self.by_line.get(key.line)

    def in_order(self) -> list[Statement]:
        """Return each statement once, in the order of the file. Lambdas are left out."""
        return list(dict.fromkeys(self.by_line.values()))

    def loops_deciding(self, line: int) -> list[Statement]:
        """Return the loops that decide whether the line runs, or how often, innermost first."""
        deciding = [statement for statement in reversed(self.in_order()) if line in statement.decides]
        return [statement for statement in deciding if isinstance(statement.nodes[0], ast.For | ast.While)]

    def calls(self, *, names: Collection[str] | None = None, line: int | None = None) -> list[ast.Call]:
        """Return the file's calls, or only those of functions or methods with these names, or on this line.

        In a call that spans several lines, Python reports the line of the called name, so that line matches too.
        """
        calls = [node for node in ast.walk(self.tree) if isinstance(node, ast.Call)]
        if names is not None:
            calls = [call for call in calls if name_of(call.func) in names]
        if line is not None:
            calls = [call for call in calls if line in (call.lineno, call.func.end_lineno)]
        return calls

    def spelling(self, node: ast.expr) -> str:
        """Return the code as it was written, or on one line if it spans several."""
        code = ast.get_source_segment(self.text, node)
        if code and "\n" not in code:
            return code
        return ast.unparse(node)

    def expression(self, node: ast.expr) -> Expression:
        return Expression(self.file, span_of(node), self.spelling(node))

    def frame(self, line: int, function: str = "") -> Frame:
        """Return a frame that shows this line. Its text is empty if the file has no such line."""
        lines = self.text.split("\n")
        text = lines[line - 1] if 1 <= line <= len(lines) else ""
        return Frame(file=self.file, line=line, function=function, source=text.rstrip())

    def _add_body(self, parent: ast.AST, enclosing: _Enclosing) -> None:
        for name in _BODIES:
            for node in getattr(parent, name, ()):
                if isinstance(node, ast.stmt) and not isinstance(node, _VALUELESS):
                    self._add_statement(node, enclosing)
                self._add_body(node, enclosing.inside(node))

    def _add_statement(self, node: ast.stmt, enclosing: _Enclosing) -> None:
        statement = self.by_line.get(node.lineno)
        if statement is None:
            statement = Statement(
                key=StatementKey(self.file, node.lineno),
                scope=_first_line(enclosing.scope),
                parameters=_parameters(enclosing.scope),
                decides=_lines_decided_by(node, enclosing),
            )
        _add_node(statement, node)
        last_line = node.lineno
        for inner in own_nodes(node):
            last_line = max(last_line, getattr(inner, "end_lineno", None) or 0)
            if isinstance(inner, ast.Lambda):
                self._add_lambda(inner)
        for line in range(node.lineno, last_line + 1):
            self.by_line[line] = statement

    def _add_lambda(self, node: ast.Lambda) -> None:
        line = node.lineno
        if line not in self.lambdas:
            key = StatementKey(self.file, line, in_lambda=True)
            self.lambdas[line] = Statement(key, scope=line, parameters=_parameters(node), decides=range(0))
        _add_node(self.lambdas[line], node)


def span_of(node: ast.expr) -> Span:
    return node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0


def name_of(node: ast.AST) -> str:
    """Return the name of a variable or an attribute, such as `c` for `a.b.c`. Any other node has the name ""."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    return ""


def called_name(node: ast.AST) -> str:
    """Return the name of the function or method that the node calls, or "" if it is no such call."""
    return name_of(node.func) if isinstance(node, ast.Call) else ""


def access_of(node: ast.AST) -> Access | None:
    """Return the access that the node is, or None if it is any other expression."""
    if isinstance(node, ast.Name):
        return (node.id,)
    step: str | tuple[object]
    if isinstance(node, ast.Attribute):
        step = node.attr
    elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        step = (node.slice.value,)
    else:
        return None
    owner = access_of(node.value)
    if owner is None:
        return None
    return (*owner, step)


def spelled(access: Access) -> str:
    """Return an access as source code."""
    code = ""
    for step in access:
        code += f".{step}" if isinstance(step, str) else f"[{step[0]!r}]"
    return code.removeprefix(".")


def own_nodes(statement: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes inside a statement, with those of its lambdas, but without those of its body."""
    for child in _own_children(statement):
        yield from ast.walk(child)


def _read(file: str) -> tuple[str, ast.Module]:
    """Return the file's text and syntax tree. Both are empty if it cannot be read or parsed."""
    try:
        with tokenize.open(file) as stream:
            text = stream.read()
        return text, ast.parse(text)
    except (OSError, SyntaxError, ValueError):
        return "", ast.parse("")


def _own_children(node: ast.AST) -> list[ast.AST]:
    """Return a node's children, without the statements in its body and without its annotation."""
    if isinstance(node, ast.Lambda):
        return [node.body]
    children = []
    for name, value in ast.iter_fields(node):
        if name in _BODIES or name == "annotation":
            continue
        children += value if isinstance(value, list) else [value]
    return [child for child in children if isinstance(child, ast.AST)]


def _iterated_by(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.For):
        return [node.iter]
    if isinstance(node, ast.comprehension) and not node.is_async:
        return [node.iter]
    if isinstance(node, ast.Starred) and isinstance(node.ctx, ast.Load):
        return [node.value]
    if isinstance(node, ast.Call) and called_name(node) in ITERATING_CALLS:
        return node.args
    return []


def _first_line(scope: ast.AST) -> int:
    """Return the line that Python gives as the first of a scope's code, which is that of any decorator."""
    if not isinstance(scope, _SCOPES):
        return 0
    return min([scope.lineno, *(decorator.lineno for decorator in scope.decorator_list)])


def _parameters(scope: ast.AST) -> frozenset[str]:
    if not isinstance(scope, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        return frozenset()
    return frozenset(node.arg for node in ast.walk(scope.args) if isinstance(node, ast.arg))


def _lines_decided_by(node: ast.stmt, enclosing: _Enclosing) -> range:
    """Return the lines that a statement controls: its own, or those of a function, loop or `try` that it may leave."""
    contained = {type(inner) for inner in ast.walk(node)}
    may_leave_function = ast.Return in contained and not isinstance(node, ast.Return)
    may_leave_loop = (ast.Break in contained or ast.Continue in contained) and not isinstance(node, _LOOPS)
    if may_leave_function:
        controlled = enclosing.scope
    elif may_leave_loop:
        controlled = enclosing.loop
    else:
        controlled = enclosing.try_block or node
    if not isinstance(controlled, ast.stmt):
        # A `return` or `break` at the top level of a file parses, although it cannot run.
        return range(node.lineno, node.lineno + 1)
    return range(controlled.lineno, (controlled.end_lineno or node.lineno) + 1)


def _add_node(statement: Statement, node: ast.AST) -> None:
    """Add `node` to the statement, with its reads, calls and assignments."""
    statement.nodes.append(node)
    # Python runs more deeply nested expressions than a recursive function can follow, such as a sum of 1,000 terms.
    with suppress(RecursionError):
        for child in _own_children(node):
            _add_uses(statement, child, frozenset())
    if isinstance(node, ast.AugAssign):
        target = access_of(node.target)
        if target:
            statement.reads.append(target)


def _add_uses(statement: Statement, node: ast.AST, inner_names: frozenset[str]) -> None:
    """Add what one part of the statement reads, calls and assigns.

    `inner_names` are the variables of the comprehensions and lambdas around that part, which are not the statement's.
    """
    if isinstance(node, ast.Call):
        _add_call(statement, node, inner_names)
    elif access := access_of(node):
        if access[0] in inner_names:
            return
        if isinstance(getattr(node, "ctx", None), ast.Store):
            statement.assigns.append(access)
        else:
            statement.reads.append(access)
    else:
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            _add_item_assignment(statement, node)
        inner_names |= _names_bound_by(node)
        for child in ast.iter_child_nodes(node):
            _add_uses(statement, child, inner_names)


def _add_call(statement: Statement, call: ast.Call, inner_names: frozenset[str]) -> None:
    def as_access(node: ast.AST) -> Access | None:
        """Return the node's access. If it is no access, add its own uses instead."""
        if isinstance(node, ast.Starred | ast.keyword):
            node = node.value
        access = access_of(node)
        if access is None:
            _add_uses(statement, node, inner_names)
        elif access[0] in inner_names:
            return None
        return access

    callee = as_access(call.func)
    arguments = [as_access(argument) for argument in (*call.args, *call.keywords)]
    statement.calls.append(Called(callee, tuple(access for access in arguments if access)))


def _add_item_assignment(statement: Statement, target: ast.Subscript) -> None:
    """Count an assignment to a computed key, as in `a.b[i][j] = 0`, as one to the container `a.b`."""
    container = target.value
    while isinstance(container, ast.Subscript) and not access_of(container):
        container = container.value
    if access := access_of(container):
        statement.assigns.append(access)


def _names_bound_by(node: ast.AST) -> frozenset[str]:
    """Return the variables of a comprehension, or the parameters of a lambda."""
    names = _parameters(node)
    for generator in getattr(node, "generators", ()):
        names |= {inner.id for inner in ast.walk(generator.target) if isinstance(inner, ast.Name)}
    return names
