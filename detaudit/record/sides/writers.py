"""Notes which line opens each file for writing, and how much is in it when the first model is called."""

import builtins
import io
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch

from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import StandIn, patch, wrap
from detaudit.trace.sides import ProcessRecord


class FileWriters:
    def __init__(self, log: EventLog, record: ProcessRecord) -> None:
        self._log = log
        self._record = record

    def install(self, undo: ExitStack) -> None:
        stand_in = StandIn(io.open, self._open, "io")
        patch(undo, io, "open", stand_in)
        patch(undo, builtins, "open", stand_in)
        wrap(undo, torch, "save", self._save)

    def note_sizes(self) -> None:
        """Note the size of each file that has been opened so far. This is called at the first call of a model."""
        for path in list(self._record.writers):
            with suppress(OSError):
                self._record.setup_sizes[path] = os.stat(path).st_size

    def _open(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        file = original(*args, **kwargs)
        mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
        if not set(mode).isdisjoint("wxa+"):
            self._note(file.name, appends="a" in mode)
        return file

    def _save(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._note(args[1] if len(args) > 1 else kwargs.get("f"), appends=False)
        return original(*args, **kwargs)

    def _note(self, name: object, *, appends: bool) -> None:
        if not isinstance(name, str | os.PathLike):
            return
        stack = self._log.frames.stack(sys._getframe())
        # A bad name is for the program's own call to reject.
        with suppress(OSError, ValueError):
            path = os.path.realpath(name)
            if path.startswith((self._log.run.folder, self._log.run.store)):
                return
            self._record.writers[path] = stack
            if not appends:
                self._record.setup_sizes.pop(path, None)
