"""Finds and kills the processes of a run.

The auditor also starts this file as a watchdog program, which kills those processes if the auditor dies.
"""

import os
import sys
import time

# Each process of a run inherits this environment variable, whose value is a token that identifies the run.
MARKER = "DETAUDIT_CHILD"
# Importing `signal` for this number would double the watchdog's start-up time.
_SIGKILL = 9


def members(token: str) -> list[int]:
    """Return the pids of a run, found by their environment, since torchrun gives workers their own sessions."""
    names = os.listdir("/proc") if os.path.isdir("/proc") else []
    return [int(name) for name in names if name.isdigit() and is_member(int(name), token)]


def is_member(pid: int, token: str) -> bool:
    return f"{MARKER}={token}".encode() in _read(f"/proc/{pid}/environ")


def is_running(pid: int) -> bool:
    """Return whether the process is alive. A zombie is not, though it still has its pid."""
    return _send(pid, 0) and not _read(f"/proc/{pid}/stat").rpartition(b") ")[2].startswith(b"Z")


def kill_all(token: str, group: int | None) -> None:
    """Kill the processes of a run, and wait a little for them to be gone, since their files are looked at next."""
    dying = members(token)
    if group:
        _send(-group, _SIGKILL)
    for _ in range(200):
        for pid in dying:
            _send(pid, _SIGKILL)
        if not (dying := list({*members(token), *filter(is_running, dying)})):
            break
        time.sleep(0.01)


def _send(pid: int, number: int) -> bool:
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


if __name__ == "__main__":
    # The auditor writes the process group to stdin and holds the pipe open, so the read returns when the auditor ends.
    kill_all(sys.argv[1], int(sys.stdin.read() or 0))
    # The journal lists the files that the audit has changed. The next audit takes whatever was written after the
    # journal's modification time for someone else's work.
    if os.path.exists(journal := sys.argv[2]):
        os.utime(journal)
