"""Installs the guard for each uploading library when that is imported. Other programs load nothing more than this."""

import importlib
import os
import sys
from contextlib import ExitStack

from detaudit.record.child_environment import ChildEnvironment
from detaudit.trace.names import PLAN_VARIABLE
from detaudit.trace.uploads import UPLOADS_VARIABLE

# This is read before the program can change its environment.
FOLDER = os.environ.get(UPLOADS_VARIABLE, "")

# For each library, this names the module beside this one whose `install` hooks into it.
_GUARD_MODULES = {
    "comet_ml": "comet",
    "huggingface_hub": "hub",
    "mlflow": "mlflow",
    "wandb": "wandb",
}


def start() -> None:
    """Guard this process until it ends, and the processes that it starts."""
    # This stack is never closed, since libraries also upload as Python exits.
    undo = ExitStack()
    is_recorded_script = PLAN_VARIABLE in os.environ
    # In a recorded script, the recorder sees to it that child processes are guarded too.
    if not is_recorded_script:
        children = ChildEnvironment()
        children.install(undo)
        children.cover_subprocess(undo)
    finder = _LibraryFinder(undo)
    sys.meta_path.insert(0, finder)
    already_imported = _GUARD_MODULES.keys() & sys.modules.keys()
    for library in already_imported:
        finder.find_spec(library)


class _LibraryFinder:
    """An import finder that finds nothing, but sees each import before it begins.

    `patching.when_imported` would be too late: by then, a library's modules have taken each other's functions by name.
    """

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._not_yet_guarded = dict(_GUARD_MODULES)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # Another finder may have taken the library itself, so its submodules count too.
        library, _, _ = name.partition(".")
        if library in self._not_yet_guarded:
            module_name = self._not_yet_guarded.pop(library)
            guard = importlib.import_module(f"{__package__}.{module_name}")
            guard.install(self._undo)
