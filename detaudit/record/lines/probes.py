"""Puts probes around the parts of a held statement that can bring in a value: calls, iterables, and its own value.

For example, `f(x)` becomes `__detaudit__.call(3, f)(x)`, where 3 is the probe's number. `Holder` receives these calls.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from detaudit.record.lines.rewriting import Change
from detaudit.trace.statements import (
    WALKING,
    Expression,
    Statement,
    StatementKey,
    Statements,
    called_name,
    span_of,
    walked_by,
)

# The holder is added to the builtins under this name.
NAME = "__detaudit__"
# These functions get no probe, since they look at their caller's frame, themselves or through the recorder.
_LEFT_ALONE = {
    *("super", "locals", "globals", "vars", "dir", "eval", "exec", "_getframe", "currentframe"),
    *("exists", "isfile", "isdir", "is_file", "empty", "empty_like"),
}


@dataclass(frozen=True, eq=False)
class Probe:
    """One wrapped expression in a held statement."""

    statement: StatementKey
    expression: Expression
    # The statement iterates over the expression's value.
    is_walked: bool = False
    # In the traced runs, the statement had equal inputs and gave a different value.
    is_root: bool = False


def probes_of(
    statements: Statements, statement: Statement, is_root: bool, probes: list[Probe]
) -> Iterator[tuple[tuple[int, int, int, int], Change]]:
    """Add the statement's probes to the list, and yield the span and the change to the syntax tree for each."""
    nodes = [node for node in statement.expressions() if isinstance(node, ast.expr)]
    walked = {inner for node in (*statement.nodes, *statement.expressions()) for inner in walked_by(node)}
    walked = {node for node in walked if _is_probed_call(node) or not isinstance(node, ast.Call)}
    values = {value for node in statement.nodes if is_root and (value := _value_of(node))}
    in_text = {inner for node in nodes if isinstance(node, ast.JoinedStr) for inner in (node, *node.values)}
    for node in nodes:
        steps = ["call"] * _is_probed_call(node) + ["items"] * (node in walked) + ["value"] * (node in values)
        if steps and not (node in in_text and node not in values):
            probes.append(Probe(statement.key, statements.expression(node), node in walked, is_root))
            yield span_of(node), partial(_probed, type(node), steps, len(probes) - 1)


def _probed(kind: type, steps: list[str], number: int, node: ast.expr) -> ast.expr:
    def through(step: str, inner: ast.expr) -> ast.expr:
        function = ast.Attribute(ast.Name(NAME, ast.Load()), step, ast.Load())
        return ast.copy_location(ast.Call(function, [ast.Constant(number), inner], []), inner)

    # The type is checked because a node inside the probed one may have the same span.
    for step in steps if type(node) is kind else ():
        if step == "call" and isinstance(node, ast.Call):
            node.func = through(step, node.func)
        else:
            node = through(step, node)
    return node


def _is_probed_call(node: ast.AST) -> bool:
    is_builtin = isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and called_name(node) in WALKING
    return isinstance(node, ast.Call) and not is_builtin and called_name(node) not in _LEFT_ALONE


def _value_of(node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.Lambda):
        return node.body
    if isinstance(node, ast.If | ast.While):
        return node.test
    if isinstance(node, ast.Expr):
        return node.value.value if isinstance(node.value, ast.Yield) else None
    return node.value if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Return) else None
