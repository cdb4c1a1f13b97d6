"""Splits a file of the user's into statements, and says what each one reads, calls and assigns."""

import ast
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

# An access is a path to a value without calls: a name, then attributes and constant keys. A key is wrapped in a tuple
# of one, so `a.b["c"]` is `("a", "b", ("c",))`.
Access = tuple[str | tuple[object], ...]
# These callables only pass on their arguments' items, in the order in which they come.
WALKING = {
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
_BODIES = ("body", "orelse", "finalbody", "handlers", "cases")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_VALUELESS = (*_SCOPES, ast.Try, ast.Import, ast.ImportFrom, ast.Pass, ast.Global, ast.Nonlocal, ast.Delete)


class StatementKey(NamedTuple):
    file: str
    line: int
    in_lambda: bool = False


class Expression(NamedTuple):
    """A piece of a statement. Columns are as `ast` counts them."""

    file: str
    # The span is the line and column of its start, and then those of its end.
    span: tuple[int, int, int, int]
    code: str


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
    parameters: frozenset[str]
    # These lines run or not, depending on which statement comes after this one.
    decides: range
    nodes: list[ast.AST] = field(default_factory=list)
    # A callee or a whole argument is in `calls`, and not here.
    reads: list[Access] = field(default_factory=list)
    calls: list[Called] = field(default_factory=list)
    assigns: list[Access] = field(default_factory=list)

    def expressions(self) -> Iterator[ast.AST]:
        """Yield its nodes, without those of the statements and lambdas inside it."""
        waiting = [child for node in self.nodes for child in _own_children(node)]
        while waiting:
            yield (node := waiting.pop(0))
            waiting += () if isinstance(node, ast.Lambda) else ast.iter_child_nodes(node)


class Statements:
    """The statements of one file. A file that cannot be read or parsed has none."""

    def __init__(self, file: str) -> None:
        self.file, self.text, self.tree = file, "", ast.parse("")
        with suppress(OSError, SyntaxError, ValueError), tokenize.open(file) as stream:
            text = stream.read()
            self.text, self.tree = text, ast.parse(text)
        self.by_line: dict[int, Statement] = {}
        # Lambdas are keyed by their first line.
        self.lambdas: dict[int, Statement] = {}
        self._add_body(self.tree, self.tree, self.tree, None)

    def get(self, key: StatementKey) -> Statement | None:
        return (self.lambdas if key.in_lambda else self.by_line).get(key.line)

    def expression(self, node: ast.expr) -> Expression:
        code = ast.get_source_segment(self.text, node)
        return Expression(self.file, span_of(node), code if code and "\n" not in code else ast.unparse(node))

    def line(self, number: int) -> str:
        return "".join(self.text.split("\n")[number - 1 : number]).rstrip()

    def _add_body(self, parent: ast.AST, scope: ast.AST, loop: ast.AST, attempt: ast.AST | None) -> None:
        """Add the statements under `parent`. The other arguments are the scope, loop and `try` around them."""
        for node in (child for name in _BODIES for child in getattr(parent, name, ())):
            if isinstance(node, ast.stmt) and not isinstance(node, _VALUELESS):
                self._add(node, scope, _decided(node, scope, loop, attempt))
            if isinstance(node, _SCOPES):
                self._add_body(node, node, node, None)
            else:
                inner = node if isinstance(node, ast.Try) else attempt
                self._add_body(node, scope, node if isinstance(node, _LOOPS) else loop, inner)

    def _add(self, node: ast.stmt, scope: ast.AST, decides: range) -> None:
        key = StatementKey(self.file, node.lineno)
        statement = self.by_line.get(node.lineno) or Statement(key, first_line(scope), _parameters(scope), decides)
        own = [inner for child in _own_children(node) for inner in ast.walk(child)]
        last = max((getattr(inner, "end_lineno", 0) or 0 for inner in own), default=0)
        self.by_line |= dict.fromkeys(range(node.lineno, max(node.lineno, last) + 1), statement)
        _describe(statement, node)
        for function in (inner for inner in own if isinstance(inner, ast.Lambda)):
            key = StatementKey(self.file, function.lineno, in_lambda=True)
            new = Statement(key, function.lineno, _parameters(function), range(0))
            _describe(self.lambdas.setdefault(function.lineno, new), function)


def span_of(node: ast.expr) -> tuple[int, int, int, int]:
    return node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0


def first_line(scope: ast.AST) -> int:
    """Return the line that Python gives as the first of a function's code, which is that of any decorator."""
    return min(getattr(node, "lineno", 0) for node in (scope, *getattr(scope, "decorator_list", ())))


def access_of(node: ast.AST) -> Access | None:
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute) and (owner := access_of(node.value)):
        return (*owner, node.attr)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and (owner := access_of(node.value)):
        return (*owner, (node.slice.value,))
    return None


def spelled(access: Access) -> str:
    """Return an access as source code."""
    return "".join(f".{step}" if isinstance(step, str) else f"[{step[0]!r}]" for step in access)[1:]


def called_name(call: ast.Call) -> str:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", "")


def walked_by(node: ast.AST) -> list[ast.expr]:
    """Return the expressions that this node iterates over."""
    found: list[ast.expr] = []
    if isinstance(node, ast.For) or (isinstance(node, ast.comprehension) and not node.is_async):
        found = [node.iter]
    elif isinstance(node, ast.Starred) and isinstance(node.ctx, ast.Load):
        found = [node.value]
    elif isinstance(node, ast.Call) and called_name(node) in WALKING:
        found = node.args
    return [each for each in found if not isinstance(each, ast.Starred | ast.GeneratorExp | ast.Constant | ast.Lambda)]


def _own_children(node: ast.AST) -> list[ast.AST]:
    """Return a node's children, without the statements in its body and without its annotation."""
    if isinstance(node, ast.Lambda):
        return [node.body]
    values = (value for name, value in ast.iter_fields(node) if name not in (*_BODIES, "annotation"))
    children = (child for value in values for child in (value if isinstance(value, list) else [value]))
    return [child for child in children if isinstance(child, ast.AST)]


def _parameters(scope: ast.AST) -> frozenset[str]:
    if not isinstance(scope, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        return frozenset()
    return frozenset(node.arg for node in ast.walk(scope.args) if isinstance(node, ast.arg))


def _decided(node: ast.stmt, scope: ast.AST, loop: ast.AST, attempt: ast.AST | None) -> range:
    """Return the lines that a statement controls: its own, or those of a `try`, loop or function it may leave."""
    inside = {type(inner) for inner in ast.walk(node)}
    ruled = attempt or node
    if inside & {ast.Break, ast.Continue} and not isinstance(node, _LOOPS):
        ruled = loop
    if ast.Return in inside and not isinstance(node, ast.Return):
        ruled = scope
    return range(getattr(ruled, "lineno", node.lineno), (getattr(ruled, "end_lineno", None) or node.lineno) + 1)


def _describe(statement: Statement, node: ast.AST) -> None:
    """Add the reads, calls and assignments of `node` to the statement."""

    def visit(part: ast.AST, hidden: frozenset[str]) -> None:
        def plain(inner: ast.AST) -> Access | None:
            """Return the node's access. If it has none, visit it instead and return None."""
            if (access := access_of(inner)) is None:
                visit(inner, hidden)
            return access if access and access[0] not in hidden else None

        if isinstance(part, ast.Call):
            given = [
                each.value if isinstance(each, ast.Starred | ast.keyword) else each
                for each in ast.iter_child_nodes(part)
            ]
            callee, *arguments = map(plain, given)
            statement.calls.append(Called(callee, tuple(filter(None, arguments))))
        elif isinstance(part, ast.Subscript) and isinstance(part.ctx, ast.Store) and not access_of(part):
            container = part.value
            while isinstance(container, ast.Subscript) and not access_of(container):
                container = container.value
            statement.assigns += filter(None, [access_of(container)])
            visit(part.value, hidden)
            visit(part.slice, hidden)
        elif access := access_of(part):
            if access[0] not in hidden:
                is_stored = isinstance(getattr(part, "ctx", None), ast.Store)
                (statement.assigns if is_stored else statement.reads).append(access)
        else:
            # A comprehension's variables and a lambda's parameters are not the statement's.
            targets = (inner for each in getattr(part, "generators", ()) for inner in ast.walk(each.target))
            hidden |= {inner.id for inner in targets if isinstance(inner, ast.Name)} | _parameters(part)
            for child in ast.iter_child_nodes(part):
                visit(child, hidden)

    statement.nodes.append(node)
    for child in _own_children(node):
        visit(child, frozenset())
    if isinstance(node, ast.AugAssign):
        statement.reads += filter(None, [access_of(node.target)])
