"""Makes and removes the temporary folder of an audit.

The folder holds a locked file while it is in use, so that a later audit can tell an abandoned one and clear it.
"""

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
    """Yield a new temporary folder, and remove it afterwards. A full disk inside the block becomes a RunError."""
    root = Path(tempfile.gettempdir())
    _clear_abandoned(root)
    try:
        with (
            tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=root, ignore_cleanup_errors=True) as name,
            open(Path(name, "unlocked"), "wb") as lock,
        ):
            # The lock file gets its real name only once it is locked, or another audit could take the folder for
            # abandoned.
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.rename(lock.name, _lock_of(Path(name)))
            yield Path(name)
    except OSError as error:
        if error.errno not in FULL:
            raise
        full_folder = os.path.dirname(error.filename) if error.filename else str(root)
        raise RunError(full_disk(full_folder)) from None


def _lock_of(folder: Path) -> Path:
    """Return the path of a folder's lock file.

    Its name includes the folder's and the machine's, so that a copy, or another machine's folder, is never cleared.
    """
    return folder / f"{folder.name}@{os.uname().nodename}.lock"


def _clear_abandoned(root: Path) -> None:
    """Remove this user's temporary folders whose lock no process holds."""
    for folder in root.glob(f"{SCRATCH_PREFIX}*"):
        with suppress(OSError), open(_lock_of(folder), "r+b") as lock:
            # This raises if the folder's audit is alive.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if folder.lstat().st_uid == os.getuid():
                shutil.rmtree(folder, ignore_errors=True)
