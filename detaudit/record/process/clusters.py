"""Notices a Ray cluster that the run has not started. Its workers inherit nothing, and so lack the recorder."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from detaudit import processes
from detaudit.record.patching import hook


def watch_clusters(undo: ExitStack, on_foreign: Callable[[str], object]) -> None:
    """Call `on_foreign` with a description of the workers, for each Ray node that is no part of the run."""

    def init(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        context = original(*args, **kwargs)
        commands = _commands_of_run()
        for node in sys.modules["ray"].nodes():
            # Each node's workers are started by one process, which has this socket among its arguments.
            if node["Alive"] and os.fsencode(node["RayletSocketName"]) not in commands:
                on_foreign("the workers of a Ray cluster that the program did not start")
        return context

    hook(undo, "ray", "init", init)


def _commands_of_run() -> bytes:
    """Return the command lines of all processes of this run, joined."""
    commands = b""
    for pid in processes.members(os.environ.get(processes.MARKER, "")):
        with suppress(OSError):
            commands += Path(f"/proc/{pid}/cmdline").read_bytes()
    return commands
