"""Fingerprints what the program prints. It is no result, but it shows whether an order mattered."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from xxhash import xxh3_64

from detaudit.record.patching import wrap
from detaudit.trace.notes import End


class Printed:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._local = threading.local()
        self._local.text = self._main = xxh3_64()
        self._threads: list[xxh3_64] = []
        self._pieces = 0  # of other threads, in any order and whichever of them wrote each

    def install(self, undo: ExitStack) -> None:
        if hasattr(sys.stdout, "__dict__"):
            wrap(undo, sys.stdout, "write", self._write)

    def _write(self, original: Callable[..., Any], text: str, /) -> Any:
        written = original(text)
        if not hasattr(self._local, "text"):
            self._local.text = xxh3_64()
            self._threads.append(self._local.text)
        self._local.text.update(data := text.encode(errors="replace"))
        if self._local.text is not self._main:
            self._pieces += xxh3_64(data).intdigest()
        return written

    def summed_up(self, end: End) -> End:
        threads = sum(text.intdigest() for text in self._threads) % 2**64
        return replace(end, printed=self._main.intdigest(), printed_by_threads=threads, pieces=self._pieces % 2**64)
