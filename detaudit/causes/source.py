"""Reads the user's source to find which lines feed a value. It only picks a line; experiments decide the cause."""

import ast
import tokenize
from collections import defaultdict, deque
from collections.abc import Collection, Iterator

from detaudit.terms import Frame

_ORDERED_BY_ARGUMENT = {"list", "tuple", "enumerate", "zip", "iter", "map", "join", "extend", "fromkeys", "array"}
_SET_METHODS = {"union", "intersection", "difference", "symmetric_difference"}
_BODIES = ("body", "orelse", "finalbody", "handlers", "cases")


class SourceFile:
    """The statements of one file. Names are matched by spelling alone, and an attribute counts as a name."""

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
        self._sets: set[str] = set()
        for statement in sorted(self._statements, key=lambda node: node.lineno):
            self._index(statement)

    def _index(self, statement: ast.stmt) -> None:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            self._writers[statement.name] += (node for node in ast.walk(statement) if isinstance(node, ast.stmt))
            return
        for node in _own_nodes(statement):
            if isinstance(node, ast.Call):
                self._callers[_name(node.func)].append(statement)
            if isinstance(getattr(node, "ctx", None), ast.Store):
                self._writers[_name(node.value if isinstance(node, ast.Subscript) else node)].append(statement)
                if self._is_set(getattr(statement, "value", None)):
                    self._sets.add(_name(node))
        # A call made for its effect may change its object or its arguments.
        if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
            for changed in (getattr(call.func, "value", None), *call.args):
                self._writers[_name(changed)].append(statement)

    def calls(self, names: Collection[str] | None, line: int | None = None) -> list[ast.Call]:
        """The calls of functions or methods with these names. Python reports a call at the line of that name."""
        calls = (node for node in ast.walk(self._tree) if isinstance(node, ast.Call))
        named = (call for call in calls if names is None or _name(call.func) in names)
        return [call for call in named if line is None or line in (call.lineno, call.func.end_lineno)]

    def spelling(self, node: ast.expr) -> str:
        """The code as it was written, if that is on one line."""
        text = ast.get_source_segment("\n".join(self._lines), node)
        return text if text and "\n" not in text else ast.unparse(node)

    def statement_at(self, line: int) -> tuple[int, int]:
        """The first and last line of the statement on `line`."""
        return next(((node.lineno, node.end_lineno or line) for node in self._on(line)), (line, line))

    def _on(self, line: int) -> list[ast.stmt]:
        return [s for s in self._statements if any(getattr(n, "lineno", 0) == line for n in _own_nodes(s))]

    def feeding(self, line: int) -> Iterator[ast.stmt]:
        """The statement on `line`, then those that it depends on, nearest first."""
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

    def hash_dependent(self, line: int) -> Frame | None:
        """The nearest line feeding `line` that walks through a set, or calls `hash`."""
        for statement in self.feeding(line):
            nodes = list(_own_nodes(statement))
            ordered = {n for c in nodes if isinstance(c, ast.Call) and _name(c.func) == "sorted" for n in ast.walk(c)}
            for node in (node for node in nodes if node not in ordered):
                walked = [getattr(node, "iter", None), node.value if isinstance(node, ast.Starred) else None]
                if isinstance(node, ast.Call) and _name(node.func) in _ORDERED_BY_ARGUMENT:
                    walked += node.args
                hashes = [node] if isinstance(node, ast.Call) and _name(node.func) == "hash" else []
                for found in (*hashes, *filter(self._is_set, walked)):
                    number = getattr(found, "lineno", statement.lineno)
                    return Frame(file=self._file, line=number, source=self._lines[number - 1].rstrip())
        return None

    def in_one_body(self, one: Frame, other: Frame) -> bool:
        """Are both lines inside one function or class?"""
        functions = (node for node in self._statements if isinstance(node, ast.FunctionDef | ast.ClassDef))
        spans = (range(node.lineno, (node.end_lineno or 0) + 1) for node in functions)
        return one.file == other.file and any(one.line in span and other.line in span for span in spans)

    def _is_set(self, node: ast.AST | None) -> bool:
        if isinstance(node, ast.Call):
            return _name(node.func) in ("set", "frozenset", *_SET_METHODS)
        if isinstance(node, ast.BinOp):
            sides = (node.left, node.right)
            return any(self._is_set(s) or (isinstance(s, ast.Call) and _name(s.func) == "keys") for s in sides)
        return isinstance(node, ast.Set | ast.SetComp) or _name(node) in self._sets - {""}


def _own_nodes(statement: ast.stmt) -> Iterator[ast.AST]:
    """A statement's nodes, without those of the statements inside it."""
    yield statement
    for name, value in ast.iter_fields(statement):
        if name not in _BODIES:
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from ast.walk(child)


def _name(node: ast.AST | None) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
