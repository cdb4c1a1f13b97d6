"""Names a full disk."""

import errno
import os
from contextlib import suppress

FULL = (errno.ENOSPC, errno.EDQUOT)
SCRATCH_PREFIX = "detaudit-"
_CRUMBS = 1 << 16  # a write that failed may leave a few blocks free


def is_full(folder: str) -> bool:
    with suppress(OSError):
        disk = os.statvfs(folder)
        # File systems that count no blocks or inodes give zero for both the total and what is free.
        no_blocks = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < _CRUMBS
        return no_blocks or (disk.f_files > 0 and not disk.f_favail)
    return False


def full_disk(folder: str) -> str:
    """Say that a folder's disk is full. An audit's temporary folder will be gone, so the one around it is named."""
    root = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
    if folder == root or folder.startswith(os.path.join(root, SCRATCH_PREFIX)):
        return f"the disk that holds the temporary folder {root} is full; free some space, or set TMPDIR to another"
    return f"the disk that holds {folder} is full"


def why_unwritten(what: str, folder: str, error: Exception) -> str:
    """Say why something could not be written. torch's errors have no number, so the disk is looked at too."""
    if getattr(error, "errno", None) in FULL or is_full(folder):
        return f"cannot write {what}: {full_disk(folder)}"
    return f"cannot write {what} in {folder}: {getattr(error, 'strerror', None) or error}"
