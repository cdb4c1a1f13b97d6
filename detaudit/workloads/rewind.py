"""Puts back what an audit changed, and leaves alone whatever someone else has changed since."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress

from detaudit.record.disk import originals
from detaudit.record.disk.ledger import FILE, FOLDER, LINK, Ledger, LedgerEntry, Settings, stamp
from detaudit.record.disk.paths import is_within


def rewind(ledger: Ledger, settings: Settings, only_working_folder: bool) -> Iterator[tuple[str, str]]:
    """Yield each path that stays as it is, with the reason. No audited process may be running."""
    changed = sorted((path, entry) for path, entry in ledger.entries.items() if entry.after != entry.before)
    changed = [(path, entry) for path, entry in changed if not entry.cache]
    if only_working_folder:
        roots = _working_roots(settings.working_folder)
        # What was removed elsewhere may have been moved here, and would be left in neither place.
        changed = [(p, entry) for p, entry in changed if not entry.after or any(is_within(p, root) for root in roots)]
    problems: dict[str, str] = {}
    # Inner paths go first and come back last. A file may have taken the place of a folder, or a link that of either.
    for step, order in ((_clear, changed[::-1]), (_restore, changed)):
        for path, entry in order:
            if path not in problems and _found(path) == entry.after != entry.before:
                try:
                    step(path, entry, ledger, settings)
                except (OSError, originals.CannotKeep) as error:
                    problems[path] = getattr(error, "strerror", None) or "it cannot be copied first"
    for path, entry in changed:
        if _found(path) != entry.before:
            yield path, problems.get(path, "it holds a change that the audit did not see its program make")


def _working_roots(folder: str) -> list[str]:
    """The working folder, and where its links lead: `checkpoints` is often a link to a larger disk."""
    with suppress(OSError):
        return [folder, *(os.path.realpath(each) for each in os.scandir(folder) if each.is_symlink())]
    return [folder]


def _found(path: str) -> list[object]:
    return stamp(path) if _is_direct(path) else []


def _is_direct(path: str) -> bool:
    """Has the path no link in it? Where one has replaced a folder, the path names someone else's file."""
    return os.path.realpath(os.path.dirname(path)) == os.path.dirname(path)


def _clear(path: str, entry: LedgerEntry, ledger: Ledger, settings: Settings) -> None:
    if entry.copy and not os.path.lexists(entry.copy):
        raise FileNotFoundError(0, "its kept original is gone")
    if entry.unsure and entry.after[:1] == [FILE]:
        originals.keep(ledger, settings, path)
    entry.unsure = False
    if entry.after == [FOLDER]:
        if os.listdir(path) == ["__pycache__"]:
            shutil.rmtree(os.path.join(path, "__pycache__"))
        os.rmdir(path)
    elif entry.after[:2] == entry.before[:2] and entry.after[0] == FILE:
        return  # it is written back in place, which keeps its owner and its other hard links
    elif entry.after:
        os.unlink(path)
    entry.after = []


def _restore(path: str, entry: LedgerEntry, *_: object) -> None:
    if not entry.before or not _is_direct(path):
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        if entry.before == [FOLDER]:
            os.mkdir(path)
            os.chmod(path, entry.mode)
        elif entry.before[0] == LINK:
            os.symlink(entry.before[1], path)
        else:
            shutil.copy2(entry.copy, path)
    finally:
        entry.after = stamp(path)
    entry.before = entry.after
