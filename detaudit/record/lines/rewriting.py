"""Runs changed code in place of the user's, without touching their files.

A file that is loaded later is compiled from its changed syntax tree. `live_functions.py` sees to those that are loaded.
"""

import ast
import importlib.machinery
import os
import runpy
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import CodeType, FrameType
from typing import Any

from detaudit.record.frames import Frames
from detaudit.record.lines.live_functions import swap_code
from detaudit.record.patching import pass_on, transparent, wrap
from detaudit.trace.statements import Expression, Span, Statements, span_of

# A change takes the node of an expression, and returns the node to run in its place.
Change = Callable[[ast.expr], ast.expr]
# These are the changed trees of the current run, by file.
_trees: dict[str, ast.Module] = {}


class Rewriter:
    """Collects the changes of one run, and then makes them take effect."""

    def __init__(self) -> None:
        self._files: dict[str, Statements] = {}
        self._changes: dict[str, dict[Span, Change]] = defaultdict(dict)

    def statements(self, file: str) -> Statements:
        """Return the index of a file. `install` changes its tree in place."""
        if file not in self._files:
            self._files[file] = Statements(file)
        return self._files[file]

    def change(self, expression: Expression, change: Change) -> None:
        """Change an expression, in place of any earlier change to it. Every line keeps its number."""
        self._changes[expression.file][expression.span] = change

    def install(self, undo: ExitStack, frames: Frames, *, at_start: bool) -> None:
        """Make the changed code run, however its files are loaded. Unless `at_start`, some may be loaded already."""
        if not self._changes:
            return
        for file, changes in self._changes.items():
            _trees[file] = ast.fix_missing_locations(_Changer(changes).visit(self.statements(file).tree))
        undo.callback(_trees.clear)
        wrap(undo, importlib.machinery.SourceFileLoader, "get_code", _get_code)
        # This covers `python -m`, and the main file in a spawned process.
        wrap(undo, runpy, "_run_code", _run_code)
        if at_start:
            sys.setprofile(partial(_replace_main, frames))
        else:
            swap_code(undo, [self._before_and_after(file) for file in self._changes])

    def _before_and_after(self, file: str) -> tuple[CodeType, CodeType]:
        original = ast.parse(self.statements(file).text)
        return _compiled(original, file), _compiled(_trees[file], file)


class _Changer(ast.NodeTransformer):
    """Applies the changes of one file, to inner expressions first."""

    def __init__(self, changes: dict[Span, Change]) -> None:
        self._changes = changes

    def visit(self, node: Any) -> Any:
        self.generic_visit(node)
        if not isinstance(node, ast.expr) or span_of(node) not in self._changes:
            return node
        change = self._changes[span_of(node)]
        return ast.copy_location(change(node), node)


def current(code: CodeType) -> CodeType:
    """Return the code to run for a file that compiles to `code`."""
    tree = _trees.get(os.path.abspath(code.co_filename))
    if tree is None:
        return code
    return _compiled(tree, code.co_filename)


def _compiled(tree: ast.Module, file: str) -> CodeType:
    return compile(tree, file, "exec", dont_inherit=True)


def _get_code(original: Callable[..., CodeType], /, *args: Any) -> CodeType:
    return current(original(*args))


@transparent
def _run_code(original: Callable[..., Any], code: CodeType, /, *args: Any, **kwargs: Any) -> Any:
    return original(current(code), *args, **kwargs)


def _replace_main(frames: Frames, frame: FrameType, event: str, argument: object) -> None:
    """Run the changed main file as the original one begins, and then exit.

    This is a profile hook. Python runs the main file from C, so there is no loader to wrap.
    """
    code = frame.f_code
    starts_main = event == "call" and code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
    if not starts_main:
        return
    sys.setprofile(None)
    changed = current(code)
    if changed != code:
        frames.root = frame
        # Python traces nothing inside a hook such as this one, unless it is told to.
        sys.call_tracing(_run_traced, (changed, frame.f_globals))
        raise SystemExit


def _run_traced(code: CodeType, variables: dict[str, Any]) -> None:
    # Python 3.11 goes on tracing only once the trace function is set again.
    sys.settrace(sys.gettrace())
    pass_on(exec, (code, variables), {})
