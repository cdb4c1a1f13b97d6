"""Reads the user's source to find calls, statements and the lines that feed a value.

This only picks a line to show or to edit. Experiments decide the cause.
"""

import ast
import tokenize
from collections import defaultdict, deque
from collections.abc import Collection, Iterator

from detaudit.terms import Frame
from detaudit.trace.statements import Expression, span_of

_BODIES = ("body", "orelse", "finalbody", "handlers", "cases")


class SourceFile:
    """The statements of one file, which count as none if it cannot be read or parsed.

    Names are matched by spelling alone, with no regard to scope, and an attribute counts as a name.
    """

    def __init__(self, file: str) -> None:
        self._file = file
        try:
            with tokenize.open(file) as stream:
                text = stream.read()
            tree = ast.parse(text)
        except (OSError, SyntaxError, ValueError):
            text, tree = "", ast.parse("")
        self._lines = text.split("\n")
        self._statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
        self._tree = tree
        self._outer = {child: node for node in self._statements for child in ast.iter_child_nodes(node)}
        self._writers: dict[str, list[ast.stmt]] = defaultdict(list)
        self._callers: dict[str, list[ast.stmt]] = defaultdict(list)
        for statement in sorted(self._statements, key=lambda node: node.lineno):
            self._index(statement)

    def _index(self, statement: ast.stmt) -> None:
        """Note which names the statement may write, and which it calls. A definition's whole body writes its name."""
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            self._writers[statement.name] += (node for node in ast.walk(statement) if isinstance(node, ast.stmt))
            return
        for node in _own_nodes(statement):
            if isinstance(node, ast.Call):
                self._callers[_name(node.func)].append(statement)
            if isinstance(getattr(node, "ctx", None), ast.Store):
                self._writers[_name(node.value if isinstance(node, ast.Subscript) else node)].append(statement)
        # A call made for its effect may change its object or its arguments.
        if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
            for changed in (getattr(call.func, "value", None), *call.args):
                self._writers[_name(changed)].append(statement)

    def calls(self, names: Collection[str] | None, line: int | None = None) -> list[ast.Call]:
        """Return the calls of functions or methods with these names, on this line. None matches any name or line.

        In a call that spans several lines, Python reports the line of the called name, so that line matches too.
        """
        calls = (node for node in ast.walk(self._tree) if isinstance(node, ast.Call))
        named = (call for call in calls if names is None or _name(call.func) in names)
        return [call for call in named if line is None or line in (call.lineno, call.func.end_lineno)]

    def spelling(self, node: ast.expr) -> str:
        """Return the code as it was written, or unparsed if it spans several lines."""
        text = ast.get_source_segment("\n".join(self._lines), node)
        return text if text and "\n" not in text else ast.unparse(node)

    def expression(self, node: ast.expr) -> Expression:
        return Expression(self._file, span_of(node), self.spelling(node))

    def statement_at(self, line: int) -> tuple[int, int]:
        """Return the first and last line of the statement on `line`."""
        return next(((node.lineno, node.end_lineno or line) for node in self._on(line)), (line, line))

    def returned_at(self, line: int) -> str | None:
        """Return the code of the returned value, if the statement on `line` is a `return`."""
        values = (node.value for node in self._on(line) if isinstance(node, ast.Return))
        return next((self.spelling(value) for value in values if value), None)

    def _on(self, line: int) -> list[ast.stmt]:
        return [s for s in self._statements if any(getattr(n, "lineno", 0) == line for n in _own_nodes(s))]

    def feeding(self, line: int) -> Iterator[ast.stmt]:
        """Yield the statement on `line`, and then those that it depends on, nearest first.

        A statement depends on the writers of the names that it mentions, and on the compound statement around it. At
        the top level of a function, it depends on that function's callers.
        """
        here = self._on(line)
        waiting, seen = deque(here), set(here)
        while waiting:
            yield (statement := waiting.popleft())
            names = {_name(node) for node in _own_nodes(statement)} - {"", "self"}
            sources = [writer for name in sorted(names) for writer in self._writers.get(name, ())]
            outer = self._outer.get(statement)
            if isinstance(outer, ast.FunctionDef):
                owner = self._outer.get(outer)
                called_as = owner.name if outer.name == "__init__" and isinstance(owner, ast.ClassDef) else outer.name
                sources += self._callers.get(called_as, ())
            elif outer is not None and not isinstance(outer, ast.ClassDef):
                sources.append(outer)
            waiting += (source for source in dict.fromkeys(sources) if source not in seen)
            seen.update(sources)

    def lines_feeding(self, line: int) -> Iterator[int]:
        for statement in self.feeding(line):
            yield from sorted({number for node in _own_nodes(statement) if (number := getattr(node, "lineno", 0))})

    def in_one_body(self, one: Frame, other: Frame) -> bool:
        """Return whether both lines are inside one function or class."""
        functions = (node for node in self._statements if isinstance(node, ast.FunctionDef | ast.ClassDef))
        spans = (range(node.lineno, (node.end_lineno or 0) + 1) for node in functions)
        return one.file == other.file and any(one.line in span and other.line in span for span in spans)


def _own_nodes(statement: ast.stmt) -> Iterator[ast.AST]:
    """Yield a statement's nodes, without those of the statements inside it."""
    yield statement
    for name, value in ast.iter_fields(statement):
        if name not in _BODIES:
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from ast.walk(child)


def _name(node: ast.AST | None) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
