"""Replaces built-in functions for files, wherever a module already holds one."""

import inspect
import os
import pathlib
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from detaudit.record.patching import StandIn

Function = Callable[..., Any]
# These may be loaded already, and each has its own name for `open`.
_WITH_OWN_REFERENCES = ("builtins", "bz2", "tarfile", "tokenize")
_CAPABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)


def stand_in_for(module: ModuleType, arounds: Mapping[str, Function]) -> None:
    """Make each `module.name(...)` call `around(original, ...)`, for the life of the process."""
    replacements: dict[int, StandIn] = {}
    for name, around in arounds.items():
        original = getattr(module, name)
        stand_in = replacements[id(original)] = StandIn(original, around, module.__name__)
        for capable in _CAPABILITIES:
            if original in capable:
                capable.add(stand_in)
    for loaded in filter(None, (module, *map(sys.modules.get, _WITH_OWN_REFERENCES))):
        names = vars(loaded)
        names.update({key: replacements[id(value)] for key, value in names.items() if id(value) in replacements})
    # In Python 3.10, pathlib keeps its references in a class.
    for kind in filter(inspect.isclass, list(vars(pathlib).values())):
        for key, value in list(vars(kind).items()):
            if id(value) in replacements:
                setattr(kind, key, replacements[id(value)])
