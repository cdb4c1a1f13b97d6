"""The temporary folder of an audit. It is locked while in use, so that the next audit can clear one that was left."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from detaudit.errors import RunError
from detaudit.space import FULL, SCRATCH_PREFIX, full_disk


@contextmanager
def scratch_folder() -> Iterator[Path]:
    root = Path(tempfile.gettempdir())
    _clear_abandoned(root)
    try:
        with (
            tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=root, ignore_cleanup_errors=True) as name,
            open(Path(name, "unlocked"), "wb") as lock,
        ):
            # It gets its name only once it is locked, or another audit could take this folder for an abandoned one.
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.rename(lock.name, _lock_of(Path(name)))
            yield Path(name)
    except OSError as error:
        if error.errno not in FULL:
            raise
        raise RunError(full_disk(os.path.dirname(error.filename) if error.filename else str(root))) from None


def _lock_of(folder: Path) -> Path:
    """The lock of a folder, named for it and this machine: a copy, or another machine's, is never cleared."""
    return folder / f"{folder.name}@{os.uname().nodename}.lock"


def _clear_abandoned(root: Path) -> None:
    for folder in root.glob(f"{SCRATCH_PREFIX}*"):
        with suppress(OSError), open(_lock_of(folder), "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if folder.lstat().st_uid == os.getuid():
                shutil.rmtree(folder, ignore_errors=True)
