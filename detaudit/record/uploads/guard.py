"""Installs the guard for each uploading library when that is imported. Other programs load nothing more than this."""

import importlib
import os
import sys
from contextlib import ExitStack

from detaudit.record.heritage import Heritage
from detaudit.trace.names import PLAN_VARIABLE
from detaudit.trace.uploads import UPLOADS_VARIABLE

# This is read before the program can change its environment.
FOLDER = os.environ.get(UPLOADS_VARIABLE, "")

# For each library, this names the module beside this one whose `install` hooks into it.
_GUARDS = {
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
    if not is_recorded_script:
        heritage = Heritage()
        heritage.install(undo)
        heritage.cover_subprocess(undo)
    finder = _LibraryFinder(undo)
    sys.meta_path.insert(0, finder)
    for library in _GUARDS.keys() & sys.modules.keys():
        finder.find_spec(library)


class _LibraryFinder:
    """An import finder that finds nothing, but sees each import before it begins."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._waiting = dict(_GUARDS)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # Another finder may have taken the library itself, so its submodules count too.
        library = name.partition(".")[0]
        if library in self._waiting:
            guard = self._waiting.pop(library)
            importlib.import_module(f"{__package__}.{guard}").install(self._undo)
