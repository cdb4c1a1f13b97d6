"""Tells from the user's source whether a line decides when a loop ends."""

import ast
from collections.abc import Iterable

from detaudit.trace.sites import Line
from detaudit.trace.statements import Statement, Statements


def ends_a_loop(lines: Iterable[Line]) -> bool:
    """Return whether any of these lines, which lead to a reading of the clock, decides when a loop ends.

    Every line of the stack counts, since the loop's test may call a helper such as `out_of_time()`.
    """
    return any(_decides_the_end(line) for line in lines)


def _decides_the_end(line: Line) -> bool:
    """Return whether the line is a test that ends a loop around it, or assigns a name that such a test reads."""
    statements = Statements(line.file)
    statement = statements.by_line.get(line.number)
    if statement is None:
        return False
    loops = statements.loops_deciding(line.number)
    for test in statements.in_order():
        is_exit = any(_is_exit(test, loop) for loop in loops)
        if is_exit and (test is statement or _reads_from(test, statement)):
            return True
    return False


def _is_exit(test: Statement, loop: Statement) -> bool:
    """Return whether `test` is the loop's own `while`, or an `if` inside it that holds a `break` or `return`."""
    node = test.nodes[0]
    if test is loop:
        return isinstance(node, ast.While)
    if not isinstance(node, ast.If) or test.key.line not in loop.decides:
        return False
    return any(isinstance(inner, ast.Break | ast.Return) for inner in ast.walk(node))


def _reads_from(reader: Statement, writer: Statement) -> bool:
    """Return whether `reader` reads, or passes to a call, something that `writer` assigns."""
    reads = set(reader.reads)
    for call in reader.calls:
        reads.update(call.arguments)
    return not reads.isdisjoint(writer.assigns)
