"""Gives changed code to functions that already exist.

The Python API audits a model in its caller's process, where the user's files were loaded before the audit began.
"""

import gc
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from types import CodeType, FunctionType

from detaudit.record.lines.lookup import own_attributes

# These are the code of one module before and after a change.
ModuleChange = tuple[CodeType, CodeType]
# A function is defined by its file, its name and its first line. Lambdas on one line have the same definition.
Definition = tuple[str, str, int]


def swap_code(undo: ExitStack, changes: Sequence[ModuleChange]) -> None:
    """Have the functions of these modules run their changed code, until `undo` is closed."""
    swapped = _swap(changes, [])
    # Functions that the changed code defines meanwhile must get the original code too.
    undo.callback(_swap, [(new, old) for old, new in changes], swapped)


def _swap(changes: Sequence[ModuleChange], known: list[FunctionType]) -> list[FunctionType]:
    """Give each function that has code from before a change its code from after it. Return those functions."""
    before = _by_definition(old for old, _ in changes)
    after = _by_definition(new for _, new in changes)
    file_names = {os.path.basename(old.co_filename) for old, _ in changes}
    swapped = []
    for function in _functions_in(file_names, known):
        code = function.__code__
        definition = _definition(code)
        for old, new in zip(before[definition], after[definition], strict=False):
            # A function keeps its closure, so its new code must have the same free variables.
            if old == code and new.co_freevars == code.co_freevars:
                function.__code__ = new
                swapped.append(function)
                break
    return swapped


def _functions_in(file_names: set[str], known: list[FunctionType]) -> list[FunctionType]:
    """Return the functions of this process whose files have these names."""
    candidates = (*known, *gc.get_objects(), *_members_of_modules(file_names))
    functions = {candidate for candidate in candidates if type(candidate) is FunctionType}
    return [function for function in functions if os.path.basename(function.__code__.co_filename) in file_names]


def _members_of_modules(file_names: set[str]) -> Iterator[object]:
    """Yield what the modules of these files and their classes hold. `gc` does not list it after `gc.freeze()`."""
    for module in list(sys.modules.values()):
        members = own_attributes(module)
        if os.path.basename(str(members.get("__file__"))) not in file_names:
            continue
        for member in members.values():
            if issubclass(type(member), type):
                yield from vars(member).values()
            else:
                yield member


def _by_definition(modules: Iterable[CodeType]) -> dict[Definition, list[CodeType]]:
    codes: dict[Definition, list[CodeType]] = defaultdict(list)
    for module in modules:
        for code in _nested_code(module):
            codes[_definition(code)].append(code)
    return codes


def _definition(code: CodeType) -> Definition:
    return os.path.abspath(code.co_filename), code.co_name, code.co_firstlineno


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_code(constant)
