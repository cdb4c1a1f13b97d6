"""Looks among a run's processes for those that run torch without the recorder, as when a shell sets PYTHONPATH anew.

It polls /proc. A recorded process has mapped the file `SIGN` into its memory, and one that runs torch has mapped
torch's library. A process without torch has no results but what it prints and writes, and those are compared from
outside. So polling misses nothing that matters: a process that loads torch lives through many polls.
"""

import os
import shlex
from contextlib import suppress
from pathlib import Path

from detaudit.record.process.launches import SIGN, note_unrecorded

_TORCH = b"/libtorch_python.so"
_SIGN = os.fsencode(os.path.realpath(SIGN))
# These are positions among the fields of /proc/PID/stat that follow the name.
_PARENT = 1
_SESSION = 3
_STACK = 25
# A program is known by its command and the address of its stack, which change when a process executes another.
_Program = tuple[bytes, bytes]


class UnrecordedFinder:
    """Finds a run's processes by parent and session, since one may have been given an empty environment."""

    def __init__(self, root: int, folder: str) -> None:
        self._root = root
        self._folder = folder
        self._ours = {root}
        self._others: set[int] = set()
        # For each process, this is the program that was seen to have the recorder.
        self._recorded: dict[int, _Program] = {}
        self._notes: dict[tuple[int, _Program], Path] = {}

    def look(self) -> None:
        running = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        self._others &= running
        for pid in sorted(running - self._ours - self._others):
            with suppress(OSError, IndexError):
                if self._is_ours(pid):
                    self._ours.add(pid)
                else:
                    self._others.add(pid)
        self._ours &= running
        for pid in self._ours:
            with suppress(OSError, IndexError):
                self._judge(pid)

    def _is_ours(self, pid: int) -> bool:
        status = _status(pid)
        parent = int(status[_PARENT])
        session = int(status[_SESSION])
        # A daemon leaves its session and loses its parent, and the auditor adopts it.
        is_adopted = parent == os.getpid() and session != os.getsid(0)
        return parent in self._ours or session == self._root or is_adopted

    def _judge(self, pid: int) -> None:
        """Leave a note in the run's folder if the process runs torch without the recorder."""
        command = _read(pid, "cmdline")
        program = command, _status(pid)[_STACK]
        if self._recorded.get(pid) == program:
            return
        mapped = _read(pid, "maps")
        if _SIGN in mapped:
            self._recorded[pid] = program
            if note := self._notes.pop((pid, program), None):
                # A start-up file of the user's imported torch before the recorder came.
                note.unlink()
        # The list of mappings is cut short if the process ends while it is read, so it is read again.
        elif (pid, program) not in self._notes and _lacks_recorder(mapped) and _lacks_recorder(_read(pid, "maps")):
            words = os.fsdecode(command).rstrip("\0").split("\0")
            name = shlex.join([os.path.basename(words[0]), *words[1:]])
            self._notes[pid, program] = note_unrecorded(self._folder, name[:200])


def _lacks_recorder(mapped: bytes) -> bool:
    return _TORCH in mapped and _SIGN not in mapped


def _status(pid: int) -> list[bytes]:
    return _read(pid, "stat").rpartition(b")")[2].split()


def _read(pid: int, name: str) -> bytes:
    return Path(f"/proc/{pid}/{name}").read_bytes()
