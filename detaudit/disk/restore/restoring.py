"""Puts back the paths of a journal, and leaves alone whatever someone else has changed since."""

import errno
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from detaudit.disk.locations import is_bytecode
from detaudit.disk.restore.journal import JournalEntry
from detaudit.disk.restore.originals import sync
from detaudit.disk.restore.sparse import copy_content
from detaudit.disk.stamps import ABSENT, FILE, FOLDER, LINK, attributes, direct_stamp, is_direct

CHANGED_BY_OTHERS = "someone else changed it, or opened it for writing while a run had it open"
_OWNER_ACCESS = 0o700

# Such a function writes the entry of a path to the journal.
WriteEntry = Callable[[str], None]


class Unrestored(NamedTuple):
    """Says why a path was not put back, and where its original is kept if there was one."""

    reason: str
    original: str


def restore(
    entries: Mapping[str, JournalEntry], paths: Iterable[str], write_entry: WriteEntry = lambda _: None
) -> dict[str, Unrestored]:
    """Restore the paths, and return those that stay as they are. No audited process may be running.

    It is safe to do all this again after a crash half-way through.
    """
    unrestored = {}
    outer_first = []
    for path in sorted(paths):
        entry = entries[path]
        found = direct_stamp(path)
        if entry.is_ours(found):
            outer_first.append(path)
        elif found != entry.before:
            unrestored[path] = Unrestored(CHANGED_BY_OTHERS, entry.kept)
    inner_first = outer_first[::-1]

    def apply(step: Callable[[str, JournalEntry], None], ordered_paths: list[str]) -> None:
        for path in ordered_paths:
            if path in unrestored:
                continue
            try:
                step(path, entries[path])
            except OSError as error:
                unrestored[path] = Unrestored(_reason_for(error), entries[path].kept)

    # All is cleared before anything is brought back, since a file may have taken the place of a folder, or a link that
    # of either.
    apply(_make_accessible, outer_first)
    apply(partial(_clear, write_entry=write_entry), inner_first)
    apply(partial(_bring_back, write_entry=write_entry), outer_first)
    apply(_restore_attributes, inner_first)
    return unrestored


def is_changed(path: str, entry: JournalEntry) -> bool:
    if direct_stamp(path) != entry.before:
        return True
    return entry.has_new_attributes and not entry.is_new


def _reason_for(error: OSError) -> str:
    if error.errno == errno.ENOTEMPTY:
        return "it holds files that the runs were not seen to make"
    return error.strerror or str(error)


def _make_accessible(path: str, entry: JournalEntry) -> None:
    """Give the owner access to a file or folder that a run has made read-only."""
    is_inaccessible = not os.access(path, os.R_OK | os.W_OK) and direct_stamp(path).kind in (FILE, FOLDER)
    has_mode_of_run = entry.has_new_attributes or entry.is_new
    if is_inaccessible and has_mode_of_run:
        with suppress(PermissionError):
            os.chmod(path, attributes(path).mode | _OWNER_ACCESS)


def _clear(path: str, entry: JournalEntry, write_entry: WriteEntry) -> None:
    """Remove what the runs put at the path, unless it is the original file itself."""
    found = direct_stamp(path)
    if found in (ABSENT, entry.before) or found.is_same_file(entry.before):
        return
    if entry.before.kind == FILE and not _has_kept_original(entry):
        raise FileNotFoundError(errno.ENOENT, "its kept original is gone")
    entry.expect(ABSENT)
    if not entry.is_new:
        write_entry(path)
    if found.kind == FOLDER:
        _remove_folder(path)
    else:
        os.unlink(path)


def _has_kept_original(entry: JournalEntry) -> bool:
    return os.path.lexists(entry.copy) or os.path.lexists(entry.link)


def _remove_folder(folder: str) -> None:
    """Remove a folder that holds nothing but Python's bytecode. Raises OSError if it holds anything else."""
    if is_bytecode(folder):
        shutil.rmtree(folder)
        return
    if os.listdir(folder) == ["__pycache__"]:
        shutil.rmtree(os.path.join(folder, "__pycache__"))
    os.rmdir(folder)


def _bring_back(path: str, entry: JournalEntry, write_entry: WriteEntry) -> None:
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
        _bring_back_file(path, entry, write_entry)
    entry.has_new_attributes = True


def _bring_back_file(path: str, entry: JournalEntry, write_entry: WriteEntry) -> None:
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
    entry.expect(found.wildcard())
    write_entry(path)
    copy_content(entry.copy, path)
    with suppress(PermissionError):
        shutil.copystat(entry.copy, path)
    # The content must be on disk, since its copy is about to be removed.
    sync(path)


def _restore_attributes(path: str, entry: JournalEntry) -> None:
    """Restore the times, the owner and the permissions."""
    if entry.is_new or not entry.has_new_attributes:
        return
    original = entry.attributes
    current = attributes(path)
    # Only the owner may set them. If this process is not the owner's, the run could not have changed them either.
    with suppress(PermissionError):
        os.utime(path, ns=(original.accessed, original.modified), follow_symlinks=False)
        try:
            if (original.owner, original.group) != (current.owner, current.group):
                os.chown(path, original.owner, original.group, follow_symlinks=False)
        finally:
            if entry.before.kind != LINK:
                # The mode is set last, since a change of owner clears the setuid and setgid bits.
                os.chmod(path, original.mode)
