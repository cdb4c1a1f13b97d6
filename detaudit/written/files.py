"""Keeps the files that a round's first run left, to compare the later runs with.

The disk is restored before the next run, so these files have to be linked or copied elsewhere.
"""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from detaudit.disk.restore.leftovers import digest
from detaudit.disk.stamps import ABSENT, FILE, LINK, stamp
from detaudit.written.record import LeftFile

REMOVED = "(removed)"


def as_it_lies(path: str) -> LeftFile | None:
    """Describe what is at this path now, without copying it. Return None for a folder or a socket."""
    found = stamp(path)
    if found.kind == FILE:
        return LeftFile(content=Path(path))
    if found.kind == LINK:
        return LeftFile(note=f"(a link to {found.target})")
    return LeftFile(note=REMOVED) if found == ABSENT else None


class FirstFiles:
    """Keeps the first run's files, copying at most `limit` bytes for a run."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._room = limit
        self._folder = Path()
        self._links: dict[str, Path] = {}

    def run_begins(self, folder: Path) -> None:
        """Prepare to keep the files of a new first run in this folder."""
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._room = self._limit
        self._links.clear()

    def keep(self, path: str, name: str, *, is_new: bool) -> LeftFile:
        """Keep a file under this name, or only its hash if there is no room.

        Restoring the disk only removes a new file, so a hard link keeps that at no cost.
        """
        place = self._folder / name
        if is_new:
            with suppress(OSError):
                os.link(path, place)
                self._links[path] = place
                return LeftFile(content=place)
        size = stamp(path).size
        if size <= min(self._room, shutil.disk_usage(self._folder).free // 2):
            with suppress(OSError):
                shutil.copyfile(path, place)
                self._room -= size
                return LeftFile(content=place)
        return LeftFile(digest=str(digest(path)))

    def part_from(self, paths: Collection[str]) -> None:
        """Turn the hard links to these files into copies, since they stay for another run that may write to them."""
        for path in paths:
            place = self._links.pop(path, None)
            # The link is gone if its round has been discarded. It is the only one if the file has been made anew since.
            if place and place.exists() and place.stat().st_nlink > 1:
                draft = place.with_suffix(".copy")
                shutil.copyfile(place, draft)
                os.replace(draft, place)
