"""Keeps what the runs wrote, for `--keep-outputs`."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from detaudit.disk.keeping.leftovers import digest
from detaudit.disk.paths import is_within
from detaudit.disk.stamps import FILE, LINK, stamp

OUTSIDE = "outside-the-working-folder"


class KeptOutputs:
    """The files that the runs wrote: all of the first run's, and those of a later run that differ from them.

    They wait in a folder of detaudit's until the audit ends, since a later run might find them in the user's.
    """

    def __init__(self, folder: Path, waiting: Path, working_folder: str) -> None:
        self.folder = folder
        self.count = 0
        self._waiting = waiting
        self._working_folder = working_folder
        self._first: dict[str, tuple[int, str]] = {}
        self.runs = 0

    def add_run(self, written: Iterable[str]) -> None:
        self.runs += 1
        for path in written:
            found = stamp(path)
            if found.kind not in (FILE, LINK):
                continue
            content = digest(path), found.target
            if self.runs == 1:
                self._first[path] = content
            elif self._first.get(path) == content:
                continue
            place = self._waiting / f"run-{self.runs}" / self._name(path)
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, place, follow_symlinks=False)
            self.count += 1

    def deliver(self) -> None:
        for run in sorted(self._waiting.glob("run-*")):
            self.folder.mkdir(parents=True, exist_ok=True)
            shutil.move(run, self.folder)

    def _name(self, path: str) -> str:
        if is_within(path, self._working_folder):
            return os.path.relpath(path, self._working_folder)
        return OUTSIDE + path
