"""Puts back the files of an audit that was killed, or whose machine lost power."""

import fcntl
import glob
import os
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

from detaudit.disk.restore.journal import FORMAT, JOURNAL_NAME, JournalEntry, read_journal
from detaudit.disk.restore.originals import Originals, originals_root, remove_empty_folders
from detaudit.disk.restore.restoring import Unrestored, is_changed, restore
from detaudit.disk.stamps import FILE, direct_stamp


class Recovered(NamedTuple):
    """What became of the paths in one abandoned journal."""

    restored: list[str]
    unrestored: dict[str, Unrestored]
    # If someone else may have written a path, this says where the content that it had is kept.
    set_aside: dict[str, str]


def recover(working_folder: str) -> Iterator[Recovered]:
    """Restore from each abandoned journal of this machine, and from those for this folder from any machine."""
    pattern = os.path.join(glob.escape(originals_root()), "*", JOURNAL_NAME)
    newest_first = sorted(glob.glob(pattern), reverse=True)
    for path in newest_first:
        with suppress(OSError, ValueError), open(path, "r+") as file:
            # This raises if the journal's audit is alive.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                # Its audit is alive, and has just replaced the journal.
                continue
            header, entries = read_journal(file)
            if _can_recover(header, working_folder):
                yield _recover_journal(path, entries, _time_of_death(file))


def _can_recover(header: dict[str, Any], working_folder: str) -> bool:
    is_from_here = header["host"] == os.uname().nodename or header["folder"] == working_folder
    if not is_from_here or header["format"] != FORMAT:
        return False
    # With its folder gone, or on a disk that is not mounted, there is nowhere to put anything back.
    return os.path.isdir(header["folder"])


def _time_of_death(journal: IO[str]) -> float:
    """Return a time by which the audit's runs were dead.

    A run's guard process touches the journal once it has killed the run. After a power cut, no run outlived the boot.
    """
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return max(os.fstat(journal.fileno()).st_mtime, booted)


def _recover_journal(journal: str, entries: dict[str, JournalEntry], time_of_death: float) -> Recovered:
    """Restore the paths of one journal, and remove it with the originals that are no longer needed."""
    originals = Originals(sys.maxsize, os.path.dirname(journal))
    for path, entry in entries.items():
        _settle(path, entry, time_of_death)
    changed = [path for path, entry in entries.items() if is_changed(path, entry) and not entry.is_private]
    unsure = [path for path in changed if entries[path].is_unsure and direct_stamp(path).kind == FILE]
    set_aside = {path: originals.copy(path) for path in unsure}

    unrestored = restore(entries, entries)

    needed = {outcome.original for outcome in unrestored.values()}
    _discard_originals(originals, entries.values(), needed)
    os.unlink(journal)
    originals.discard_draft()
    remove_empty_folders(originals.folder)
    restored = [path for path in changed if path not in unrestored]
    return Recovered(restored, unrestored, set_aside)


def _settle(path: str, entry: JournalEntry, time_of_death: float) -> None:
    """Take a file that was open for the run's work, whatever it holds, unless it has been written to since."""
    with suppress(OSError):
        if os.lstat(path).st_ctime <= time_of_death:
            entry.settle(direct_stamp(path))
    entry.drop_wildcards()


def _discard_originals(originals: Originals, entries: Iterable[JournalEntry], needed: Collection[str]) -> None:
    for entry in entries:
        for kept_path in (entry.copy, entry.link):
            if kept_path and kept_path not in needed:
                originals.discard(kept_path)
        top_of_disk, folder_name, _ = entry.link.partition(f"/{originals.name_on_other_disks}")
        is_on_other_disk = bool(folder_name)
        if is_on_other_disk:
            remove_empty_folders(top_of_disk + folder_name)
