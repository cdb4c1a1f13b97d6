"""Hands detaudit's variables and its sitecustomize on to child processes, whatever environment they are given."""

import inspect
import os
import subprocess
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from detaudit.record.patching import wrap

# This folder holds the sitecustomize that starts the recorder.
STARTUP = os.path.join(os.path.dirname(__file__), "startup")
POPEN = inspect.signature(subprocess.Popen.__init__)
_OURS = "DETAUDIT_"
# For each hidden variable, this has its real value and the value that the program is shown.
_hidden: dict[str, tuple[str, str | None]] = {}


def with_startup(search_path: str) -> str:
    """Return a PYTHONPATH with the start-up folder in first place."""
    folders = search_path.split(os.pathsep) if search_path else []
    return os.pathsep.join([STARTUP, *(folder for folder in folders if folder != STARTUP)])


def hide(name: str, *, shown: str | None) -> None:
    """Hide from `os.environ` a variable that detaudit has set. Child processes still get it."""
    value = os.environ.pop(name)
    if shown is not None:
        os.environ[name] = shown
    os.putenv(name, value)
    _hidden[name] = value, shown


class Heritage:
    """Wraps the ways to start a program, so that the child's environment has what detaudit needs."""

    def __init__(self) -> None:
        self._variables = _our_variables()

    def install(self, undo: ExitStack) -> None:
        """Cover each way to start a program, other than `subprocess`."""
        for name in ("execve", "posix_spawn", "posix_spawnp"):
            wrap(undo, os, name, self._execute)
        # `os.environ` goes on showing what the program put there; only what children inherit keeps our part.
        wrap(undo, os, "putenv", _put)
        wrap(undo, os, "unsetenv", partial(_unset, os.putenv))

    def cover_subprocess(self, undo: ExitStack) -> None:
        """Cover `subprocess` too, in a process whose launches are not recorded. Otherwise `Launches` covers it."""
        wrap(undo, subprocess.Popen, "__init__", self._popen)

    def completed(self, given: Mapping[Any, Any]) -> dict[str, str]:
        """Return the environment `given`, with what detaudit needs added."""
        environment = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
        search_path = with_startup(environment.get("PYTHONPATH", ""))
        environment |= {name: value for name, (value, shown) in _hidden.items() if environment.get(name) == shown}
        return self._variables | _our_variables() | environment | {"PYTHONPATH": search_path}

    def _popen(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("env") is not None:
            kwargs["env"] = self.completed(kwargs["env"])
        original(*args, **kwargs)

    def _execute(self, original: Callable[..., Any], /, path: Any, argv: Any, env: Any, **kwargs: Any) -> Any:
        return original(path, argv, env if env is None else self.completed(env), **kwargs)


def _our_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_OURS)}


def _put(original: Callable[..., None], name: Any, value: Any, /) -> None:
    original(name, with_startup(os.fsdecode(value)) if os.fsdecode(name) == "PYTHONPATH" else value)


def _unset(put: Callable[..., None], original: Callable[..., None], name: Any, /) -> None:
    if os.fsdecode(name) == "PYTHONPATH":
        put(name, "")
    elif not os.fsdecode(name).startswith(_OURS):
        original(name)
