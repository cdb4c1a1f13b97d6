"""Keeps the files of a round's first run, which are about to be put back, until the others have been compared."""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from detaudit.disk.keeping.leftovers import digest
from detaudit.disk.stamps import ABSENT, FILE, LINK, stamp
from detaudit.written.record import LeftFile

REMOVED = "(removed)"


def as_it_lies(path: str) -> LeftFile | None:
    """None for a folder or a socket, which holds nothing."""
    found = stamp(path)
    if found.kind == FILE:
        return LeftFile(content=Path(path))
    if found.kind == LINK:
        return LeftFile(note=f"(a link to {found.target})")
    return LeftFile(note=REMOVED) if found == ABSENT else None


class FirstFiles:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._room = limit
        self._links: dict[str, Path] = {}

    def run_begins(self) -> None:
        self._room = self._limit
        self._links.clear()

    def keep(self, path: str, place: Path, *, is_new: bool) -> LeftFile:
        """A new file is only removed when it is put back, so a hard link keeps it at no cost."""
        place.parent.mkdir(parents=True, exist_ok=True)
        if is_new:
            with suppress(OSError):
                os.link(path, place)
                self._links[path] = place
                return LeftFile(content=place)
        size = stamp(path).size
        if size <= min(self._room, shutil.disk_usage(place.parent).free // 2):
            with suppress(OSError):
                shutil.copyfile(path, place)
                self._room -= size
                return LeftFile(content=place)
        return LeftFile(digest=str(digest(path)))

    def part_from(self, paths: Collection[str]) -> None:
        """These files stay for another run, which may write to them."""
        for place in filter(None, (self._links.pop(path, None) for path in paths)):
            if place.exists():  # or else its round has been discarded
                draft = place.with_suffix(".copy")
                shutil.copyfile(place, draft)
                os.replace(draft, place)
