"""Looks among a run's processes for Python that the recorder has not reached, as when a shell sets PYTHONPATH anew."""

import os
from contextlib import suppress
from pathlib import Path

from detaudit.record.process.launches import avoids_recorder, note_unrecorded


class Lookout:
    """Finds a run's processes by parent and session, since one may have been given an empty environment."""

    def __init__(self, root: int, folder: str) -> None:
        self._root, self._folder = root, folder
        self._ours, self._others, self._noted = {root}, set[int](), set[int]()

    def look(self) -> None:
        running = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        self._others &= running
        for pid in sorted(running - self._ours - self._others):
            with suppress(OSError, ValueError):
                _, parent, _, session, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                (self._ours if int(parent) in self._ours or int(session) == self._root else self._others).add(pid)
        self._ours &= running
        for pid in self._ours - self._noted:
            with suppress(OSError):
                # Read twice, since a process may start another program, or end, between the two files.
                if avoids_recorder(*(launch := _launch(pid))) and launch == _launch(pid):
                    note_unrecorded(self._folder, launch[0])
                    self._noted.add(pid)


def _launch(pid: int) -> tuple[list[str], dict[str, str]]:
    words, variables = (
        os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes()).split("\0")[:-1] for name in ("cmdline", "environ")
    )
    return words, {name: value for name, _, value in (each.partition("=") for each in variables)}
