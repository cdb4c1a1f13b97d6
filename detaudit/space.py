"""Recognises a full disk, and words the error for it."""

import errno
import os

FULL = (errno.ENOSPC, errno.EDQUOT)
SCRATCH_PREFIX = "detaudit-"
# A disk with fewer free bytes than this counts as full, since a failed write may leave a few blocks free.
_MIN_FREE_BYTES = 1 << 16


def is_full(folder: str) -> bool:
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False
    # File systems that count no blocks or inodes give zero for both the total and what is free.
    lacks_blocks = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < _MIN_FREE_BYTES
    lacks_inodes = disk.f_files > 0 and disk.f_favail == 0
    return lacks_blocks or lacks_inodes


def full_disk(folder: str) -> str:
    """Return the message for a full disk. An audit's temporary folder will be gone, so its parent is named instead."""
    root = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
    is_temporary = folder == root or folder.startswith(os.path.join(root, SCRATCH_PREFIX))
    if is_temporary:
        return f"the disk that holds the temporary folder {root} is full; free some space, or set TMPDIR to another"
    return f"the disk that holds {folder} is full"


def why_unwritten(what: str, folder: str, error: Exception) -> str:
    """Return the message for a failed write. Torch's errors have no errno, so the disk itself is checked too."""
    if getattr(error, "errno", None) in FULL or is_full(folder):
        return f"cannot write {what}: {full_disk(folder)}"
    reason = getattr(error, "strerror", None) or error
    return f"cannot write {what} in {folder}: {reason}"
