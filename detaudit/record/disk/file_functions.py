"""Wraps Python's built-in functions for files, also in the modules that already hold a reference to one."""

import inspect
import os
import pathlib
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from detaudit.record.patching import replace_references, stand_in

Function = Callable[..., Any]
# These modules may be loaded already, and each has its own name for `open`.
_MODULES_WITH_REFERENCES = ("builtins", "bz2", "tarfile", "tokenize")
# `shutil` and others look a function up in these sets to learn which arguments it takes.
_CAPABILITY_SETS = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)


def wrap_file_functions(module: ModuleType, wrappers: Mapping[str, Function]) -> None:
    """Make each `module.name(...)` call `wrapper(original, ...)`, for the life of the process."""
    undo = ExitStack()
    replacement_by_id = {}
    for name, wrapper in wrappers.items():
        original = getattr(module, name)
        stand_in(undo, module, name, wrapper)
        replacement = getattr(module, name)
        replacement_by_id[id(original)] = replacement
        for functions in _CAPABILITY_SETS:
            if original in functions:
                functions.add(replacement)
    for owner in (module, *_owners_of_references()):
        replace_references(undo, owner, replacement_by_id)


def _owners_of_references() -> list[object]:
    modules = [sys.modules[name] for name in _MODULES_WITH_REFERENCES if sys.modules.get(name)]
    # In Python 3.10, pathlib keeps its references in a class.
    classes = [value for value in vars(pathlib).values() if inspect.isclass(value)]
    return [*modules, *classes]
