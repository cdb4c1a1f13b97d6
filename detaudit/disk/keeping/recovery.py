"""Finishes the job of an audit that was killed, or whose machine lost power."""

import fcntl
import glob
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, NamedTuple

from detaudit.disk.keeping.journal import FORMAT, JOURNAL, JournalEntry, read_journal
from detaudit.disk.keeping.originals import Originals, originals_root, remove_empty_folders
from detaudit.disk.keeping.restoring import Stayed, is_changed, restore
from detaudit.disk.stamps import FILE, direct_stamp


class Recovered(NamedTuple):
    restored: list[str]
    stayed: dict[str, Stayed]
    # If someone else may have written a path, this says where the content that it had is kept.
    set_aside: dict[str, str]


def recover(working_folder: str) -> Iterator[Recovered]:
    """Restore from each abandoned journal of this machine, and from those for this folder from any machine."""
    for path in sorted(glob.glob(os.path.join(glob.escape(originals_root()), "*", JOURNAL)), reverse=True):
        with suppress(OSError, ValueError), open(path, "r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                # Its audit is alive, and has just replaced the journal.
                continue
            header, entries = read_journal(file)
            is_near = header["host"] == os.uname().nodename or header["folder"] == working_folder
            # With its folder gone, or on a disk that is not mounted, there is nowhere to put anything back.
            if header["format"] == FORMAT and is_near and os.path.isdir(header["folder"]):
                yield _finish(path, entries, _time_of_death(file))


def _time_of_death(journal: IO[str]) -> float:
    """Return a time by which the audit's runs were dead.

    A run's guard process touches the journal once it has killed the run. After a power cut, no run outlived the boot.
    """
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return max(os.fstat(journal.fileno()).st_mtime, booted)


def _finish(journal: str, entries: dict[str, JournalEntry], died: float) -> Recovered:
    """Restore the paths of one journal, and remove it with the originals that are no longer needed."""
    for path, entry in entries.items():
        with suppress(OSError):
            # A file that was open may hold anything, but only if it has not been written to since.
            if os.lstat(path).st_ctime <= died:
                entry.settle(direct_stamp(path))
        entry.states = [state for state in entry.states if not state.is_open]
    changed = [path for path, entry in entries.items() if is_changed(path, entry) and not entry.is_private]
    folder = os.path.dirname(journal)
    unsure = [path for path in changed if entries[path].is_unsure and direct_stamp(path).kind == FILE]
    set_aside = {path: Originals(sys.maxsize, folder).copy(path) for path in unsure}
    stayed = restore(entries, entries)
    needed = {each.original for each in stayed.values()}
    for entry in entries.values():
        for place in {entry.copy, entry.link} - needed - {""}:
            with suppress(OSError):
                os.unlink(place)
        hidden = f"/.detaudit-{os.path.basename(folder)}"
        if hidden in entry.link:
            remove_empty_folders(entry.link.partition(hidden)[0] + hidden)
    os.unlink(journal)
    with suppress(OSError):
        os.unlink(os.path.join(folder, "unfinished"))
    remove_empty_folders(folder)
    return Recovered([path for path in changed if path not in stayed], stayed, set_aside)
