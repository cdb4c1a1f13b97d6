"""Hands detaudit's variables and its sitecustomize on to child processes, whatever environment they are given."""

import inspect
import os
import subprocess
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from detaudit.record.patching import wrap

# This folder holds the sitecustomize that starts the recorder.
STARTUP = os.path.join(os.path.dirname(__file__), "startup")
POPEN_SIGNATURE = inspect.signature(subprocess.Popen.__init__)
_VARIABLE_PREFIX = "DETAUDIT_"


class _HiddenVariable(NamedTuple):
    """The value that child processes get for a variable, and the value that `os.environ` shows, if any."""

    real: str
    shown: str | None


_hidden_variables: dict[str, _HiddenVariable] = {}


def with_startup(search_path: str) -> str:
    """Return a PYTHONPATH with the start-up folder in first place."""
    folders = search_path.split(os.pathsep) if search_path else []
    other_folders = [folder for folder in folders if folder != STARTUP]
    return os.pathsep.join([STARTUP, *other_folders])


def hide(name: str, *, shown: str | None, is_inherited: bool) -> None:
    """Hide from `os.environ` a variable that detaudit has set. If it `is_inherited`, child processes still get it."""
    value = os.environ.pop(name)
    if shown is not None:
        os.environ[name] = shown
    if is_inherited:
        os.putenv(name, value)
        _hidden_variables[name] = _HiddenVariable(value, shown)


class ChildEnvironment:
    """Wraps the ways to start a program, so that the child's environment has what detaudit needs."""

    def __init__(self) -> None:
        # The program may later remove these variables from its own environment.
        self._variables_at_start = _detaudit_variables()

    def install(self, undo: ExitStack) -> None:
        """Cover each way to start a program, other than `subprocess`. `os.system` and `execv` go by `putenv`."""
        for name in ("execve", "posix_spawn", "posix_spawnp"):
            wrap(undo, os, name, self._execute)
        # `os.environ` goes on showing what the program put there; only what children inherit keeps detaudit's part.
        wrap(undo, os, "putenv", _putenv)
        wrap(undo, os, "unsetenv", partial(_unsetenv, os.putenv))

    def cover_subprocess(self, undo: ExitStack) -> None:
        """Cover `subprocess` too, in a process whose launches are not recorded. Otherwise `Launches` covers it."""
        wrap(undo, subprocess.Popen, "__init__", self._popen)

    def completed(self, given: Mapping[Any, Any]) -> dict[str, str]:
        """Return the environment `given`, with what detaudit needs added."""
        environment = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
        search_path = with_startup(environment.get("PYTHONPATH", ""))
        for name, hidden in _hidden_variables.items():
            is_as_shown = environment.get(name) == hidden.shown
            if is_as_shown:
                environment[name] = hidden.real
        environment["PYTHONPATH"] = search_path
        return self._variables_at_start | _detaudit_variables() | environment

    def _popen(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("env") is not None:
            kwargs["env"] = self.completed(kwargs["env"])
        original(*args, **kwargs)

    def _execute(self, original: Callable[..., Any], /, path: Any, argv: Any, env: Any, **kwargs: Any) -> Any:
        if env is not None:
            env = self.completed(env)
        return original(path, argv, env, **kwargs)


def _detaudit_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_VARIABLE_PREFIX)}


def _putenv(original: Callable[..., None], name: Any, value: Any, /) -> None:
    """Set a variable, but keep the start-up folder in PYTHONPATH."""
    if os.fsdecode(name) == "PYTHONPATH":
        value = with_startup(os.fsdecode(value))
    original(name, value)


def _unsetenv(wrapped_putenv: Callable[..., None], original: Callable[..., None], name: Any, /) -> None:
    """Remove a variable, but keep detaudit's own, and the start-up folder in PYTHONPATH."""
    if os.fsdecode(name) == "PYTHONPATH":
        wrapped_putenv(name, "")
    elif not os.fsdecode(name).startswith(_VARIABLE_PREFIX):
        original(name)
