"""Keeps tensors on disk, under integer keys, for the other runs of the same round."""

import os
import threading
from pathlib import Path
from typing import Any

import torch

from detaudit.space import why_unwritten
from detaudit.trace import alarm
from detaudit.trace.writer import TraceWriteError


class Store:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.bytes_written = 0

    def path(self, key: int) -> Path:
        return self.folder / f"{key:016x}.pt"

    def put(self, key: int, value: object) -> None:
        """Store a value. It is renamed into place, so that no other process or thread reads half a file."""
        path = self.path(key)
        partial = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        try:
            torch.save(value, partial)
            self.bytes_written += partial.stat().st_size
            partial.replace(path)
        except (OSError, RuntimeError) as error:
            message = why_unwritten("a tensor", str(self.folder), error)
            alarm.sound(message)
            raise TraceWriteError(message) from None

    def get(self, key: int) -> Any:
        path = self.path(key)
        return torch.load(path, weights_only=True, mmap=True) if path.exists() else None
