"""Finds and kills the processes of a run.

The auditor also starts this file as a guard process, which kills those processes if the auditor dies.
"""

import os
import sys
import time

# Each process of a run inherits this environment variable, whose value is a token that identifies the run.
MARKER = "DETAUDIT_CHILD"
# Importing `signal` for this number would double the guard's start-up time.
_SIGKILL = 9
# Killed processes are checked on this many times, at this interval, before the wait is given up.
_KILL_ATTEMPTS = 200
_KILL_INTERVAL_S = 0.01


def all_pids() -> list[int]:
    if not os.path.isdir("/proc"):
        return []
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def members(token: str) -> list[int]:
    """Return the pids of a run, found by their environment, since torchrun gives workers their own sessions."""
    return [pid for pid in all_pids() if is_member(pid, token)]


def is_member(pid: int, token: str) -> bool:
    return f"{MARKER}={token}".encode() in _read(f"/proc/{pid}/environ")


def is_running(pid: int) -> bool:
    """Return whether the process is alive. A zombie is not, though it still has its pid."""
    # The signal 0 only tests whether the process exists.
    if not _send_signal(pid, 0):
        return False
    # The state comes after the process's name, which is in parentheses and may itself hold any character.
    _, _, after_name = _read(f"/proc/{pid}/stat").rpartition(b") ")
    return not after_name.startswith(b"Z")


def kill_all(token: str, group: int | None) -> None:
    """Kill the processes of a run, and wait a little for them to be gone, since their files are looked at next."""
    remaining = set(members(token))
    if group:
        _send_signal(-group, _SIGKILL)
    for _ in range(_KILL_ATTEMPTS):
        for pid in remaining:
            _send_signal(pid, _SIGKILL)
        # A process may have started another just before it died. One that is dying has already lost its environment.
        remaining = set(members(token)) | {pid for pid in remaining if is_running(pid)}
        if not remaining:
            break
        time.sleep(_KILL_INTERVAL_S)


def _send_signal(pid: int, number: int) -> bool:
    """Send a signal, and return whether it reached a process."""
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _guard(token: str, journal: str) -> None:
    """Wait until the auditor has ended, and then kill what is left of its run."""
    # The auditor writes the process group to stdin and holds the pipe open, so the read returns when the auditor ends.
    group = int(sys.stdin.read() or 0)
    kill_all(token, group)
    # The journal lists the files that the audit has changed. The next audit takes whatever was written after the
    # journal's modification time for someone else's work.
    if os.path.exists(journal):
        os.utime(journal)


if __name__ == "__main__":
    _guard(token=sys.argv[1], journal=sys.argv[2])
