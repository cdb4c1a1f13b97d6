"""Keeps what the runs wrote, for `--keep-outputs`."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from detaudit.disk.paths import is_within
from detaudit.disk.restore.leftovers import digest
from detaudit.disk.stamps import FILE, LINK, stamp

OUTSIDE = "outside-the-working-folder"


class KeptOutputs:
    """The files that the runs wrote: all of the first run's, and those of a later run that differ from them.

    They wait in a staging folder of detaudit's until the audit ends, since a later run might find them in the user's.
    """

    def __init__(self, folder: Path, staging_folder: Path, working_folder: str) -> None:
        self.folder = folder
        self.run_count = 0
        self.file_count = 0
        self._staging_folder = staging_folder
        self._working_folder = working_folder
        # The content of a file is known by its hash, and that of a symbolic link by its target.
        self._contents_in_first_run: dict[str, tuple[int, str]] = {}

    def add_run(self, written: Iterable[str]) -> None:
        self.run_count += 1
        for path in written:
            found = stamp(path)
            if found.kind not in (FILE, LINK):
                continue
            content = (digest(path), found.target)
            if self.run_count == 1:
                self._contents_in_first_run[path] = content
            elif self._contents_in_first_run.get(path) == content:
                continue
            staged = self._staging_folder / f"run-{self.run_count}" / self._relative_name(path)
            staged.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, staged, follow_symlinks=False)
            self.file_count += 1

    def deliver(self) -> None:
        """Move the files to the folder that the user asked for."""
        for run_folder in sorted(self._staging_folder.glob("run-*")):
            self.folder.mkdir(parents=True, exist_ok=True)
            shutil.move(run_folder, self.folder)

    def _relative_name(self, path: str) -> str:
        if is_within(path, self._working_folder):
            return os.path.relpath(path, self._working_folder)
        return OUTSIDE + path
