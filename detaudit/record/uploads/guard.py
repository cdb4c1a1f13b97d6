"""Installs the guard for each uploading library when that is imported. Other programs load nothing more than this."""

import importlib
import os
from contextlib import ExitStack
from functools import partial

from detaudit.record.child_environment import ChildEnvironment
from detaudit.record.patching import before_import
from detaudit.trace.names import PLAN_VARIABLE, UPLOADS_VARIABLE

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
    for library, module_name in _GUARD_MODULES.items():
        # After the import it would be too late, since a library's modules take each other's functions by name.
        before_import(undo, library, partial(_install_guard, undo, module_name))


def _install_guard(undo: ExitStack, module_name: str) -> None:
    importlib.import_module(f"{__package__}.{module_name}").install(undo)
