"""Reads a run's printout and log. `trace/printout.py` describes them."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from detaudit.trace.printout import Tag, printout_of


def records(lines: Iterable[bytes]) -> Iterator[list[Any]]:
    """Yield the record on each line of a printout."""
    for line in lines:
        try:
            record = orjson.loads(line)
        except ValueError:
            # Only Python's own parser takes half of a surrogate pair. Or a full disk has cut the line short.
            record = None
            with suppress(ValueError):
                record = json.loads(line)
        if record is not None:
            yield record


class OutputReader:
    """Reads a run's output as a terminal would have shown it, also while the run goes on."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self._read_of_log = 0
        self._read_of_printout = 0

    def news(self) -> bytes:
        """Return the output since the last call, with each text of the printout merged into the log at its place."""
        printout = _rest_of(printout_of(self._log), self._read_of_printout)
        printout = printout[: printout.rfind(b"\n") + 1]
        self._read_of_printout += len(printout)
        log = _rest_of(self._log, self._read_of_log)
        pieces = []
        taken = 0
        for tag, *fields in records(printout.splitlines()):
            if tag == Tag.TEXT:
                *_, size, text = fields
                before = max(taken, size - self._read_of_log)
                pieces += [log[taken:before], text.encode(errors="replace")]
                taken = before
        self._read_of_log += len(log)
        return b"".join([*pieces, log[taken:]])


def _rest_of(path: Path, start: int) -> bytes:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(start)
        return file.read()
    return b""
