"""Keeps the originals of files in a folder of the audit's, until the files are back."""

import os
import secrets
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from detaudit.disk.paths import folders_around
from detaudit.disk.restore.sparse import copy_content, room_for
from detaudit.disk.stamps import ABSENT, FOLDER, stamp
from detaudit.errors import RunError
from detaudit.space import FULL

ORIGINALS_VARIABLE = "DETAUDIT_ORIGINALS"
DEFAULT_LIMIT = 5 * 10**9
# A hard link cannot cross disks. Up to this much is copied instead, to spare the other disk a folder of detaudit's.
MAX_COPIED_FOR_LINKS = 64 * 10**6
_UNITS = ("B", "kB", "MB", "GB", "TB")


class CannotKeep(RunError):
    """A change could not be put back, so it must not happen."""


class _Version(NamedTuple):
    """Identifies the content that a file had at one time."""

    path: str
    size: int
    modified: int


def originals_root() -> str:
    """Return the folder that holds the folders of all audits."""
    state_home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    root = os.environ.get(ORIGINALS_VARIABLE) or f"{state_home}/detaudit/originals"
    return os.path.realpath(os.path.expanduser(root))


class Originals:
    """The kept originals of one audit. Each has its full path under `1`, and later versions under `2` and so on."""

    def __init__(self, limit: int | None = None, folder: str = "") -> None:
        new_name = f"{time.strftime('%Y-%m-%d-%H%M%S')}-{secrets.token_hex(3)}"
        self.folder = folder or os.path.join(originals_root(), new_name)
        # Further folders are added on other disks, for hard links.
        self.folders = [self.folder]
        self.name_on_other_disks = f".detaudit-{os.path.basename(self.folder)}"
        self.limit = DEFAULT_LIMIT if limit is None else limit
        self._used_bytes = 0
        # A copy is written here first, so that a crash cannot leave half of one in its place.
        self._draft = os.path.join(self.folder, "unfinished")
        # Each kept file is listed with how much it counts against the limit.
        self._sizes: dict[str, int] = {}
        # Copies are reused, since each run needs the same ones.
        self._copy_by_version: dict[_Version, str] = {}
        self._version_by_copy: dict[str, _Version] = {}

    def has_any(self) -> bool:
        """Return whether any original is kept. Another thread may be adding one meanwhile."""
        return self._used_bytes > 0 or os.path.isdir(f"{self.folder}/1")

    def copy(self, path: str) -> str:
        """Copy the file, unless this version has been copied before, and return the copy's path. Raises CannotKeep."""
        found = stamp(path)
        version = _Version(path, found.size, found.modified)
        if version in self._copy_by_version:
            return self._copy_by_version[version]
        size = room_for(path)
        if size and self._used_bytes + size > self.limit:
            raise CannotKeep(
                f"stopped before the program changed {path} ({_in_units(size)}): a copy of it would take the kept "
                f"originals past the limit of {_in_units(self.limit)}. Raise --keep-limit, or have the program write "
                "elsewhere"
            )
        try:
            kept_path = self._write_copy(path)
        except OSError as error:
            self.discard_draft()
            raise self.refusal(path, error) from None
        self._sizes[kept_path] = size
        self._copy_by_version[version] = kept_path
        self._version_by_copy[kept_path] = version
        self._used_bytes += size
        return kept_path

    def link(self, path: str) -> str:
        """Keep the file by a hard link, which costs no copy. Return the link, or an empty string if there is none."""
        if kept_path := self._link_in(self.folder, path):
            return kept_path
        is_better_copied = self._used_bytes + room_for(path) <= min(self.limit, MAX_COPIED_FOR_LINKS)
        if is_better_copied:
            return ""
        top_of_disk = _top_of_disk(path)
        if not top_of_disk:
            return ""
        folder = os.path.join(top_of_disk, self.name_on_other_disks)
        if folder not in self.folders:
            self.folders.append(folder)
        return self._link_in(folder, path)

    def refusal(self, path: str, error: OSError) -> CannotKeep:
        """Return the error that stops a change whose original could not be written."""
        reason = error.strerror or str(error)
        if error.errno in FULL:
            reason = "that disk is full"
        return CannotKeep(
            f"stopped before the program changed {path}, since it cannot be copied to {self.folder}: "
            f"{reason}. {ORIGINALS_VARIABLE} names another folder for kept originals"
        )

    def tidy(self, needed: Collection[str], *, keeps_copies: bool) -> None:
        """Remove what is not `needed`. With `keeps_copies`, all copies stay, since the next run may need them again."""
        unneeded = set(self._sizes) - set(needed)
        if keeps_copies:
            unneeded -= set(self._copy_by_version.values())
        for kept_path in unneeded:
            self.discard(kept_path)
        for folder in self.folders:
            remove_empty_folders(folder)

    def discard(self, kept_path: str) -> None:
        self._used_bytes -= self._sizes.pop(kept_path, 0)
        if version := self._version_by_copy.pop(kept_path, None):
            self._copy_by_version.pop(version, None)
        with suppress(OSError):
            os.unlink(kept_path)

    def discard_draft(self) -> None:
        with suppress(OSError):
            os.unlink(self._draft)

    def _write_copy(self, path: str) -> str:
        os.makedirs(self.folder, mode=0o700, exist_ok=True)
        copy_content(path, self._draft)
        shutil.copystat(path, self._draft)
        sync(self._draft)
        kept_path = _make_room_for_version(self.folder, path)
        os.rename(self._draft, kept_path)
        return kept_path

    def _link_in(self, folder: str, path: str) -> str:
        try:
            os.makedirs(folder, mode=0o700, exist_ok=True)
            kept_path = _make_room_for_version(folder, path)
            os.link(path, kept_path, follow_symlinks=False)
        except OSError:
            return ""
        self._sizes[kept_path] = 0
        return kept_path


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


def _in_units(size: int) -> str:
    digits = len(str(size))
    power = min((digits - 1) // 3, len(_UNITS) - 1)
    return f"{size / 1000**power:.4g} {_UNITS[power]}"


def _top_of_disk(path: str) -> str:
    """Return the outermost writable folder around `path` that is on its disk. That one is the farthest from harm."""
    disk = os.lstat(path).st_dev
    top = ""
    for folder in folders_around(path):
        if os.stat(folder).st_dev != disk:
            break
        if os.access(folder, os.W_OK | os.X_OK):
            top = folder
    return top


def _make_room_for_version(folder: str, path: str) -> str:
    """Return an unused path under `folder` for a version of `path`, and make its parent folders."""
    number = 1
    while not _is_free(f"{folder}/{number}{path}"):
        number += 1
    kept_path = f"{folder}/{number}{path}"
    os.makedirs(os.path.dirname(kept_path), exist_ok=True)
    return kept_path


def _is_free(path: str) -> bool:
    """Return whether nothing is at the path, and no file is where one of its folders would be."""
    if stamp(path) != ABSENT:
        return False
    for folder in folders_around(path):
        found = stamp(folder)
        if found != ABSENT:
            return found.kind == FOLDER
    return True
