"""Runs changed code in place of the user's, without touching their files.

A file that is loaded later is compiled from its changed syntax tree. Functions that already exist get new code objects.
"""

import ast
import gc
import importlib.machinery
import os
import runpy
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import Any

from detaudit.record.frames import Frames
from detaudit.record.lines.lookup import own_attributes
from detaudit.record.patching import pass_on, transparent, wrap
from detaudit.trace.statements import Statements, span_of

Change = Callable[[ast.expr], ast.expr]
# These are the changed trees of the current run, by file.
_trees: dict[str, ast.Module] = {}


def changed(statements: Statements, changes: Mapping[tuple[int, int, int, int], Change]) -> None:
    """Change the expressions at these spans of a file's tree. Every line keeps its number."""

    class Changer(ast.NodeTransformer):
        def visit(self, node: Any) -> Any:
            change = changes.get(span_of(node)) if isinstance(node, ast.expr) else None
            node = self.generic_visit(node)
            return ast.copy_location(change(node), node) if change else node

    ast.fix_missing_locations(Changer().visit(statements.tree))


def install(undo: ExitStack, files: Mapping[str, Statements], frames: Frames, *, at_start: bool) -> None:
    """Make these trees run, however their files are loaded. Unless `at_start`, some may be loaded already."""
    _trees.update({file: statements.tree for file, statements in files.items()})
    undo.callback(_trees.clear)
    wrap(undo, importlib.machinery.SourceFileLoader, "get_code", _get_code)
    # This covers `python -m`, and the main file in a spawned process.
    wrap(undo, runpy, "_run_code", _run_code)
    if at_start:
        sys.setprofile(partial(_replace_main, frames))
    else:
        codes = [(_compiled(ast.parse(each.text), file), _compiled(each.tree, file)) for file, each in files.items()]
        undo.callback(_swap, [(new, old) for old, new in codes], _swap(codes, []))


def current(code: CodeType) -> CodeType:
    """Return the code to run for a file that compiles to `code`."""
    tree = _trees.get(os.path.abspath(code.co_filename))
    return code if tree is None else _compiled(tree, code.co_filename)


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
    if event == "call" and code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
        sys.setprofile(None)
        if (new := current(code)) != code:
            frames.root = frame
            # Python traces nothing inside a hook such as this one, unless it is told to.
            sys.call_tracing(_run_traced, (new, frame.f_globals))
            raise SystemExit


def _run_traced(code: CodeType, variables: dict[str, Any]) -> None:
    # Python 3.11 goes on tracing only once the trace function is set again.
    sys.settrace(sys.gettrace())
    pass_on(exec, (code, variables), {})


def _swap(files: list[tuple[CodeType, CodeType]], known: list[FunctionType]) -> list[FunctionType]:
    """Give each function whose code is from the first module of a pair its code from the second. Return those."""
    old: dict[object, list[CodeType]] = defaultdict(list)
    new: dict[object, list[CodeType]] = defaultdict(list)
    for pair in files:
        for found, module in zip((old, new), pair, strict=True):
            for code in _nested(module):
                found[_identity(code)].append(code)
    names, swapped = {os.path.basename(module.co_filename) for module, _ in files}, []
    for function in {each for each in (*known, *gc.get_objects(), *_defined(names)) if type(each) is FunctionType}:
        code = function.__code__
        if os.path.basename(code.co_filename) in names:
            pairs = list(zip(old[_identity(code)], new[_identity(code)], strict=False))
            fitting = [after for before, after in pairs if before == code and after.co_freevars == code.co_freevars]
            if fitting:
                function.__code__ = fitting[0]
                swapped.append(function)
    return swapped


def _defined(files: set[str]) -> Iterator[object]:
    """Yield what the modules of these files and their classes hold. `gc` does not list it after `gc.freeze()`."""
    for module in map(own_attributes, list(sys.modules.values())):
        if os.path.basename(str(module.get("__file__"))) in files:
            for value in module.values():
                yield from vars(value).values() if issubclass(type(value), type) else [value]


def _identity(code: CodeType) -> tuple[str, str, int]:
    return os.path.abspath(code.co_filename), code.co_name, code.co_firstlineno


def _nested(code: CodeType) -> Iterator[CodeType]:
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield inner
        yield from _nested(inner)
