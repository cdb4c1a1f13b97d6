"""Tells from the user's source whether a line decides when a loop ends."""

import ast
from collections.abc import Iterable

from detaudit.trace.sites import Line
from detaudit.trace.statements import Statement, Statements


def ends_a_loop(lines: Iterable[Line]) -> bool:
    """Return whether any of these lines, which lead to a reading of the clock, decides when a loop ends.

    Every line of the stack counts, since the loop's test may call a helper such as `out_of_time()`.
    """
    return any(map(_decides_the_end, lines))


def _decides_the_end(line: Line) -> bool:
    """Return whether the line is a test that ends a loop around it, or assigns a name that such a test reads."""
    statements = Statements(line.file)
    own = statements.by_line.get(line.number)
    if own is None:
        return False
    loops = [each for each in statements.by_line.values() if _is_loop(each) and line.number in each.decides]
    for test in dict.fromkeys(statements.by_line.values()):
        is_exit = any(_is_exit(test, loop) for loop in loops)
        reads = {*test.reads, *(argument for call in test.calls for argument in call.arguments)}
        if is_exit and (test is own or reads.intersection(own.assigns)):
            return True
    return False


def _is_loop(statement: Statement) -> bool:
    return isinstance(statement.nodes[0], ast.For | ast.While)


def _is_exit(test: Statement, loop: Statement) -> bool:
    """Return whether `test` is the loop's own `while`, or an `if` inside it that holds a `break` or `return`."""
    node = test.nodes[0]
    if test is loop:
        return isinstance(node, ast.While)
    leaves = isinstance(node, ast.If) and any(isinstance(each, ast.Break | ast.Return) for each in ast.walk(node))
    return leaves and test.key.line in loop.decides
