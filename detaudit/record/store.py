"""Tensors that one run leaves on disk for the others."""

import os
import threading
from pathlib import Path
from typing import Any

import torch

from detaudit.trace.writer import TraceWriteError


class Store:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.bytes_written = 0

    def path(self, key: int) -> Path:
        return self.folder / f"{key:016x}.pt"

    def put(self, key: int, value: object) -> None:
        path = self.path(key)
        partial = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        try:
            torch.save(value, partial)
            self.bytes_written += partial.stat().st_size
            partial.replace(path)
        except (OSError, RuntimeError) as error:
            raise TraceWriteError(f"cannot store a tensor in {self.folder} (is the disk full?): {error}") from None

    def get(self, key: int) -> Any:
        path = self.path(key)
        return torch.load(path, weights_only=True, mmap=True) if path.exists() else None
