"""Puts back what the runs changed, and leaves alone whatever someone else has changed since."""

import errno
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from detaudit.disk.keeping.journal import JournalEntry
from detaudit.disk.keeping.originals import sync
from detaudit.disk.keeping.sparse import copy_content
from detaudit.disk.places import is_bytecode
from detaudit.disk.stamps import ABSENT, FILE, FOLDER, LINK, Attributes, Stamp, attributes, direct_stamp, is_direct

THEIRS = "someone else changed it, or opened it for writing while a run had it open"
_FOR_OWNER = 0o700


class Stayed(NamedTuple):
    """Why a path was not put back."""

    reason: str
    # This is where the original is kept, if there was one.
    original: str


def restore(
    entries: Mapping[str, JournalEntry], paths: Iterable[str], note: Callable[[str], None] = lambda _: None
) -> dict[str, Stayed]:
    """Restore the paths, and return those that stay as they are. No audited process may be running.

    `note` writes an entry to the journal. It is safe to do all this again after a crash half-way through.
    """
    stayed = {}
    ours = []
    for path in sorted(paths):
        entry, found = entries[path], direct_stamp(path)
        if entry.is_ours(found):
            ours.append(path)
        elif found != entry.before:
            stayed[path] = Stayed(THEIRS, entry.kept)
    # Inner paths are cleared first and brought back last. A file may have taken the place of a folder, or a link that
    # of either.
    for step, order in ((_unlock, ours), (_clear, ours[::-1]), (_bring_back, ours), (_reset, ours[::-1])):
        for path in order:
            try:
                if path not in stayed:
                    step(path, entries[path], note)
            except OSError as error:
                is_inhabited = error.errno == errno.ENOTEMPTY
                reason = "it holds files that the runs were not seen to make" if is_inhabited else error.strerror
                stayed[path] = Stayed(reason or str(error), entries[path].kept)
    return stayed


def is_changed(path: str, entry: JournalEntry) -> bool:
    return direct_stamp(path) != entry.before or (entry.has_new_attributes and not entry.is_new)


def _unlock(path: str, entry: JournalEntry, note: Callable[[str], None]) -> None:
    """Give the owner access to a file or folder that a run has made read-only."""
    is_locked = direct_stamp(path).kind in (FILE, FOLDER) and not os.access(path, os.R_OK | os.W_OK)
    if is_locked and (entry.has_new_attributes or entry.is_new):
        with suppress(PermissionError):
            os.chmod(path, attributes(path).mode | _FOR_OWNER)


def _clear(path: str, entry: JournalEntry, note: Callable[[str], None]) -> None:
    """Remove what the runs put at the path, unless it is the original file itself."""
    found = direct_stamp(path)
    if found in (ABSENT, entry.before) or found.is_same_file(entry.before):
        return
    if entry.before.kind == FILE and not any(map(os.path.lexists, (entry.copy, entry.link))):
        raise FileNotFoundError(errno.ENOENT, "its kept original is gone")
    entry.expect(ABSENT)
    if not entry.is_new:
        note(path)
    if found.kind != FOLDER:
        os.unlink(path)
        return
    if is_bytecode(path):
        shutil.rmtree(path)
        return
    if os.listdir(path) == ["__pycache__"]:
        shutil.rmtree(os.path.join(path, "__pycache__"))
    os.rmdir(path)


def _bring_back(path: str, entry: JournalEntry, note: Callable[[str], None]) -> None:
    if entry.is_new or direct_stamp(path) == entry.before:
        return
    if not is_direct(path):
        raise NotADirectoryError(errno.ENOTDIR, "a link has taken the place of its folder")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if entry.before.kind == FOLDER:
        os.mkdir(path)
    elif entry.before.kind == LINK:
        os.symlink(entry.before.target, path)
    else:
        _bring_back_file(path, entry, note)
    entry.has_new_attributes = True


def _bring_back_file(path: str, entry: JournalEntry, note: Callable[[str], None]) -> None:
    """Restore a file. Its own inode comes back if it can, which keeps its other hard links and its attributes."""
    if direct_stamp(path) == ABSENT and os.path.lexists(entry.link):
        os.link(entry.link, path, follow_symlinks=False)
    found = direct_stamp(path)
    if found == entry.before:
        return
    if found != ABSENT and not entry.copy:
        if entry.link or entry.has_new_attributes:
            # No run has written to the file.
            return
        raise FileNotFoundError(errno.ENOENT, "it was written to with no warning, so there is no copy")
    entry.expect(found.opened())
    note(path)
    copy_content(entry.copy, path)
    with suppress(PermissionError):
        shutil.copystat(entry.copy, path)
    # The content must be on disk, since its copy is about to be removed.
    sync(path)


def _reset(path: str, entry: JournalEntry, note: Callable[[str], None]) -> None:
    """Restore the owner, permissions and times."""
    if entry.is_new or not entry.has_new_attributes:
        return
    was, now = entry.attributes, attributes(path)
    # Only the owner may set them. If we are not the owner, the run could not have changed them either.
    with suppress(PermissionError):
        _set_attributes(path, entry.before, was, now)


def _set_attributes(path: str, found: Stamp, was: Attributes, now: Attributes) -> None:
    os.utime(path, ns=(was.accessed, was.modified), follow_symlinks=False)
    try:
        if (was.owner, was.group) != (now.owner, now.group):
            os.chown(path, was.owner, was.group, follow_symlinks=False)
    finally:
        if found.kind != LINK:
            # The mode is set last, since a change of owner clears the setuid and setgid bits.
            os.chmod(path, was.mode)
