"""Finds and kills the processes of a run. As a program of its own, it does so when the auditor dies."""

import os
import sys
import time

MARKER = "DETAUDIT_CHILD"
_SIGKILL = 9  # importing `signal` would double the time that this takes to start


def members(token: str) -> list[int]:
    """The processes of a run, found by their environment: torchrun puts its workers in sessions of their own."""
    names = os.listdir("/proc") if os.path.isdir("/proc") else []
    return [int(name) for name in names if name.isdigit() and is_member(int(name), token)]


def is_member(pid: int, token: str) -> bool:
    return f"{MARKER}={token}".encode() in _read(f"/proc/{pid}/environ")


def is_running(pid: int) -> bool:
    """Is the process alive? An orphan that nobody has collected is not, though it still has its number."""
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
    # The auditor writes the process group and holds the pipe open, so it ends only if the auditor does.
    kill_all(sys.argv[1], int(sys.stdin.read() or 0))
    # The next audit takes whatever was written after this moment for someone else's.
    if os.path.exists(journal := sys.argv[2]):
        os.utime(journal)
