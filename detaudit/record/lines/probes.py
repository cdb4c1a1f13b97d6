"""Puts probes around the parts of a held statement that can bring in a value: calls, iterables, and its own value.

For example, `f(x)` becomes `__detaudit__.call(3, f)(x)`, where 3 is the probe's number. `Holder` receives these calls.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from detaudit.trace.statements import (
    ITERATING_CALLS,
    Expression,
    Statement,
    StatementKey,
    Statements,
    called_name,
)

# The holder is added to the builtins under this name.
HOLDER_NAME = "__detaudit__"
# These functions get no probe, since they look at their caller's frame, themselves or through the recorder.
_FRAME_READERS = {
    *("super", "locals", "globals", "vars", "dir", "eval", "exec", "_getframe", "currentframe"),
    *("exists", "isfile", "isdir", "is_file", "empty", "empty_like"),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Probe:
    """One wrapped expression in a held statement."""

    statement: StatementKey
    expression: Expression
    node_type: type[ast.expr]
    # The expression is a call that may give another value for equal arguments.
    is_call: bool
    # The statement iterates over the expression's value.
    is_iterated: bool
    # The expression gives the statement's own value, and that is held whole.
    is_whole_value: bool
    # In the traced runs, the statement had equal inputs and gave a different value.
    varies_by_itself: bool

    def wrap(self, number: int, node: ast.expr) -> ast.expr:
        """Return the expression's node with calls to the holder around it."""
        # A node inside the probed one may have the same span.
        if type(node) is not self.node_type:
            return node
        if self.is_call and isinstance(node, ast.Call):
            node.func = _through_holder("call", number, node.func)
        if self.is_iterated:
            node = _through_holder("items", number, node)
        if self.is_whole_value:
            node = _through_holder("value", number, node)
        return node


def probes_of(statements: Statements, statement: Statement, *, varies_by_itself: bool) -> Iterator[Probe]:
    """Yield the probes that hold the statement."""
    nodes = [node for node in statement.expressions() if isinstance(node, ast.expr)]
    iterated = {node for node in statement.iterables() if _is_probed_call(node) or not isinstance(node, ast.Call)}
    whole_values = [_value_of(node) for node in statement.nodes] if varies_by_itself else []
    # Before Python 3.12, the pieces of an f-string all have the span of the whole string.
    string_pieces: set[ast.expr] = set()
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            string_pieces.update([node, *node.values])
    for node in nodes:
        may_bring_in_value = (_is_probed_call(node) or node in iterated) and node not in string_pieces
        if may_bring_in_value or node in whole_values:
            yield Probe(
                statement=statement.key,
                expression=statements.expression(node),
                node_type=type(node),
                is_call=_is_probed_call(node),
                is_iterated=node in iterated,
                is_whole_value=node in whole_values,
                varies_by_itself=varies_by_itself,
            )


def _through_holder(method: str, number: int, node: ast.expr) -> ast.expr:
    """Return the node for `__detaudit__.method(number, node)`."""
    function = ast.Attribute(ast.Name(HOLDER_NAME, ast.Load()), method, ast.Load())
    return ast.copy_location(ast.Call(function, [ast.Constant(number), node], []), node)


def _is_probed_call(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    # A built-in such as `list` only passes on its arguments' items, and those arguments get the probes.
    only_iterates = isinstance(node.func, ast.Name) and node.func.id in ITERATING_CALLS
    return not only_iterates and called_name(node) not in _FRAME_READERS


def _value_of(node: ast.AST) -> ast.expr | None:
    """Return the expression that a statement assigns, returns, yields or tests."""
    if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Return):
        return node.value
    if isinstance(node, ast.Lambda):
        return node.body
    if isinstance(node, ast.If | ast.While):
        return node.test
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Yield):
        return node.value.value
    return None
