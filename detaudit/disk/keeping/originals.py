"""The folder in which an audit keeps the originals of files until they are back."""

import itertools
import os
import secrets
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from detaudit.disk.keeping.sparse import copy_content, room_for
from detaudit.disk.stamps import FOLDER, stamp
from detaudit.errors import RunError
from detaudit.space import FULL

ORIGINALS_VARIABLE = "DETAUDIT_ORIGINALS"
DEFAULT_LIMIT = 5 * 10**9
# A hard link cannot cross disks. Up to this much is copied instead, to spare the other disk a folder of ours.
WORTH_A_FOLDER = 64 * 10**6
_UNITS = ("B", "kB", "MB", "GB", "TB")


class CannotKeep(RunError):
    """A change could not be put back, so it must not happen."""


def originals_root() -> str:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return os.path.realpath(os.path.expanduser(os.environ.get(ORIGINALS_VARIABLE) or f"{state}/detaudit/originals"))


def in_units(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, len(_UNITS) - 1)
    return f"{size / 1000**power:.4g} {_UNITS[power]}"


class Originals:
    """The kept originals of one audit. Each has its full path under `1`, and later versions under `2` and so on."""

    def __init__(self, limit: int | None = None, folder: str = "") -> None:
        name = f"{time.strftime('%Y-%m-%d-%H%M%S')}-{secrets.token_hex(3)}"
        self.folder = folder or os.path.join(originals_root(), name)
        # Further folders are added on other disks, for hard links.
        self.folders = [self.folder]
        self.limit = DEFAULT_LIMIT if limit is None else limit
        self.used = 0
        # This is how much each kept file counts against the limit.
        self._sizes: dict[str, int] = {}
        # Copies are found by the original's path, size and time, since each run needs the same ones.
        self._copies: dict[tuple[str, int, int], str] = {}
        # This is the inverse of `_copies`.
        self._versions: dict[str, tuple[str, int, int]] = {}

    def copy(self, path: str) -> str:
        """Copy the file, unless this version has been copied before, and return the copy's path. Raises CannotKeep."""
        found = stamp(path)
        version = path, found.size, found.modified
        if version in self._copies:
            return self._copies[version]
        size = room_for(path)
        if size and self.used + size > self.limit:
            raise CannotKeep(
                f"stopped before the program changed {path} ({in_units(size)}): a copy of it would take the kept "
                f"originals past the limit of {in_units(self.limit)}. Raise --keep-limit, or have the program write "
                "elsewhere"
            )
        draft = os.path.join(self.folder, "unfinished")
        try:
            os.makedirs(self.folder, mode=0o700, exist_ok=True)
            copy_content(path, draft)
            shutil.copystat(path, draft)
            sync(draft)
            place = _free_place(self.folder, path)
            os.rename(draft, place)
        except OSError as error:
            with suppress(OSError):
                os.unlink(draft)
            raise self.refusal(path, error) from None
        self._sizes[place] = size
        self._copies[version] = place
        self._versions[place] = version
        self.used += size
        return place

    def link(self, path: str) -> str:
        """Keep the file by a hard link, which costs no copy. Return the link, or an empty string if there is none."""
        place = self._link_in(self.folder, path)
        is_small = self.used + room_for(path) <= min(self.limit, WORTH_A_FOLDER)
        if place or is_small:
            return place
        folder = _top_of_disk(path)
        if not folder:
            return ""
        folder = os.path.join(folder, f".detaudit-{os.path.basename(self.folder)}")
        if folder not in self.folders:
            self.folders.append(folder)
        return self._link_in(folder, path)

    def refusal(self, path: str, error: OSError) -> CannotKeep:
        reason = "that disk is full" if error.errno in FULL else error.strerror or error
        return CannotKeep(
            f"stopped before the program changed {path}, since it cannot be copied to {self.folder}: "
            f"{reason}. {ORIGINALS_VARIABLE} names another folder for kept originals"
        )

    def tidy(self, needed: Collection[str], *, keeps_copies: bool) -> None:
        """Remove what is not `needed`. With `keeps_copies`, all copies stay, since the next run may need them again."""
        reusable = set(self._copies.values()) if keeps_copies else set()
        for place in set(self._sizes) - set(needed) - reusable:
            self.discard(place)
        for folder in self.folders:
            remove_empty_folders(folder)

    def discard(self, place: str) -> None:
        self.used -= self._sizes.pop(place, 0)
        self._copies.pop(self._versions.pop(place, ("", 0, 0)), None)
        with suppress(OSError):
            os.unlink(place)

    def _link_in(self, folder: str, path: str) -> str:
        try:
            os.makedirs(folder, mode=0o700, exist_ok=True)
            place = _free_place(folder, path)
            os.link(path, place, follow_symlinks=False)
        except OSError:
            return ""
        self._sizes[place] = 0
        return place


def sync(path: str) -> None:
    """Flush the file to its disk, so that it survives a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_empty_folders(root: str) -> None:
    for folder, _, _ in os.walk(root, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)


def _top_of_disk(path: str) -> str:
    """Return the outermost writable folder around `path` that is on its disk. That one is the farthest from harm."""
    disk = os.lstat(path).st_dev
    around = itertools.takewhile(lambda folder: folder.stat().st_dev == disk, Path(path).parents)
    writable = [str(folder) for folder in around if os.access(folder, os.W_OK | os.X_OK)]
    return writable[-1] if writable else ""


def _free_place(folder: str, path: str) -> str:
    """Return an unused path under `folder` for a version of `path`, and make its parent folders."""
    place = next(place for number in itertools.count(1) if _is_free(place := f"{folder}/{number}{path}"))
    os.makedirs(os.path.dirname(place), exist_ok=True)
    return place


def _is_free(place: str) -> bool:
    if stamp(place).kind:
        return False
    nearest = next(found for parent in Path(place).parents if (found := stamp(str(parent))).kind)
    return nearest.kind == FOLDER
