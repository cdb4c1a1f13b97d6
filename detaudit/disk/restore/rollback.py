"""Undoes the changes of the runs so far, and clears away the entries and originals that are then not needed."""

import os
from collections.abc import Collection

from detaudit.disk.locations import is_bytecode
from detaudit.disk.paths import folders_around
from detaudit.disk.restore.changed_paths import ChangedPaths
from detaudit.disk.restore.folder_copy import FolderCopy
from detaudit.disk.restore.keeper import FileKeeper
from detaudit.disk.restore.restoring import restore


def roll_back_for_next_run(keeper: FileKeeper, folder_copy: FolderCopy | None, keep: Collection[str]) -> None:
    """Put back all but the created paths in `keep`. No process of a run may be left."""
    # Compiling the user's modules anew for each run would only cost time.
    bytecode = [path for path in keeper.paths.entries if is_bytecode(path)]
    _restore_all_but(keeper, [*keep, *bytecode])
    keeper.originals.tidy(_needed_originals(keeper.paths, folder_copy), keeps_copies=True)


def roll_back_for_good(keeper: FileKeeper, folder_copy: FolderCopy | None) -> None:
    """Put everything back at the end of the audit. No process of a run may be left."""
    _restore_all_but(keeper, ())
    if folder_copy:
        folder_copy.audit_ended()
    keeper.originals.tidy(_needed_originals(keeper.paths, folder_copy), keeps_copies=False)


def _restore_all_but(keeper: FileKeeper, keep: Collection[str]) -> None:
    paths = keeper.paths
    to_restore = _paths_to_restore(paths, keep)
    unrestored = restore(paths.entries, to_restore, lambda path: paths.journal.write([path]))
    for path in to_restore:
        entry = paths.entries.pop(path)
        if path not in unrestored or entry.is_private:
            continue
        # A new folder that holds a library's cache is meant to stay, so it needs no remark.
        if not paths.scope.holds_filled_cache(path):
            paths.note_unrestored(path, unrestored[path])
    keeper.release_if_all_restored()
    paths.journal.compact()


def _paths_to_restore(paths: ChangedPaths, keep: Collection[str]) -> list[str]:
    """Return the paths in the journal, except the new ones that are in `keep` or hold something that is."""
    kept = set(keep)
    for folder in set(map(os.path.dirname, keep)):
        kept.update([folder, *folders_around(folder)])
    return [path for path, entry in paths.entries.items() if path not in kept or not entry.is_new]


def _needed_originals(paths: ChangedPaths, folder_copy: FolderCopy | None) -> list[str]:
    """Return the kept files that the user may still want: what was not put back, and what was set aside."""
    needed = [unrestored.original for unrestored in paths.unrestored.values()]
    if folder_copy:
        for versions in folder_copy.set_aside.values():
            needed += versions
    return needed
