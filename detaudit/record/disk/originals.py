"""Copies a file to the folder of originals, before the audit changes it."""

import itertools
import os
import shutil
from contextlib import suppress

from detaudit.errors import DetauditError
from detaudit.record.disk.ledger import FOLDER, Ledger, Settings, size_of, stamp
from detaudit.space import FULL

ORIGINALS_VARIABLE = "DETAUDIT_ORIGINALS"
_UNITS = ("B", "kB", "MB", "GB", "TB")


class CannotKeep(DetauditError):
    """The original cannot be kept, so it must not be changed."""


def in_units(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, len(_UNITS) - 1)
    return f"{size / 1000**power:.4g} {_UNITS[power]}"


def check_room(ledger: Ledger, settings: Settings, path: str, size: int) -> None:
    if size and ledger.kept_bytes + size > settings.limit:
        raise CannotKeep(
            f"stopped before the program changed {path} ({in_units(size)}): a copy of it would take the kept originals "
            f"past the limit of {in_units(settings.limit)}. Raise --keep-limit, or have the program write elsewhere"
        )


def keep(ledger: Ledger, settings: Settings, path: str) -> str:
    """Return the path of the copy. A later version of one path goes into a folder with a higher number."""
    size = size_of(stamp(path))
    check_room(ledger, settings, path, size)
    draft = os.path.join(settings.originals, "unfinished")
    try:
        os.makedirs(settings.originals, mode=0o700, exist_ok=True)
        with suppress(FileNotFoundError):
            os.unlink(draft)
        shutil.copy2(path, draft, follow_symlinks=False)
        if not os.path.islink(draft):
            with open(draft, "rb") as file:
                os.fsync(file.fileno())
        copy = next(place for n in itertools.count(1) if _is_free(place := f"{settings.originals}/{n}{path}"))
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        os.rename(draft, copy)
    except OSError as error:
        with suppress(OSError):
            os.unlink(draft)
        reason = "that disk is full" if error.errno in FULL else error.strerror or error
        raise CannotKeep(
            f"stopped before the program changed {path}, since it cannot be copied to {settings.originals}: "
            f"{reason}. {ORIGINALS_VARIABLE} names another folder for kept originals"
        ) from None
    ledger.add("kept", path, copy, size)
    return copy


def _is_free(place: str) -> bool:
    """Nothing is there, and only real folders lead to it: a kept link must never be written through."""
    while not (found := stamp(parent := os.path.dirname(place))):
        place = parent
    return not stamp(place) and found == [FOLDER] and os.path.realpath(parent) == parent
