"""The auditor's end of the process that runs a model."""

import os
import re
import signal
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Pipe
from pathlib import Path

import detaudit
from detaudit.errors import RunError
from detaudit.record.frames import Frames
from detaudit.trace.messages import Reply, Request, Stage
from detaudit.workloads.audit_files import AuditFiles
from detaudit.workloads.children import how_it_ended
from detaudit.workloads.failures import from_log

SLOW_LOAD_S = 30.0
POLL_S = 0.2
_SCRIPT_HINT = "If the file is a training program, use `detaudit script --steps K`"
# The working folder is taken off the path, so that a torch.py there does not stand in for torch. `DiskWatch` starts
# first, before any library takes its own reference to a function of `os`.
_PROGRAM = """\
import sys; sys.path[:] = [*filter(None, sys.path), {root!r}]
from detaudit.interrupts import quick_imports
with quick_imports():
    from detaudit.record.disk.watch import DiskWatch; DiskWatch()
    from detaudit.workloads.child.worker import serve
serve({descriptor}, {stacks!r})
"""


class ModelProcess:
    """A child process that runs a model on request. Its other end is child/worker.py."""

    def __init__(
        self, folder: Path, variables: Mapping[str, str], notice: Callable[[str], None], audit_files: AuditFiles
    ) -> None:
        self._stacks = folder / "stack.txt"
        self._notice = notice
        self._audit_files = audit_files
        self._connection, childs_end = Pipe()
        with childs_end:
            root = os.path.dirname(detaudit.__path__[0])
            program = _PROGRAM.format(root=root, descriptor=childs_end.fileno(), stacks=str(self._stacks))
            command = [sys.executable, "-c", program]
            self._child = audit_files.start(
                command, folder / "output.log", variables, descriptors=[childs_end.fileno()]
            )
        self._ready = False
        self._meanwhile: Callable[[], None] = lambda: None

    def run(self, request: Request, meanwhile: Callable[[], None]) -> None:
        """Return once the run is done, or raise what the process has replied."""
        self._meanwhile = meanwhile
        if not self._ready:
            self._await(Stage.READY, "starting torch", None)
            self._ready = True
        # If the process has died, the wait that follows says how it ended.
        with suppress(ConnectionError):
            self._connection.send(request)
        self._await(Stage.LOADED, "loading", request.spec.get("timeout"))
        self._await(Stage.DONE, f"run {request.run.number + 1}", request.spec.get("timeout"))

    def close(self) -> None:
        self._child.end()
        self._connection.close()

    def _await(self, stage: Stage, activity: str, timeout: float | None) -> None:
        started = time.monotonic()
        may_be_script = stage is Stage.LOADED
        reply = self._receive(activity)
        while reply is None:
            self._meanwhile()
            waited = time.monotonic() - started
            if timeout is not None and waited > timeout:
                hint = f". {_SCRIPT_HINT}" if stage is Stage.LOADED else ""
                raise RunError(f"{activity} took over {timeout:g} s{self._whereabouts()}{hint}", self._child.tail())
            if may_be_script and waited > SLOW_LOAD_S:
                may_be_script = False
                self._notice(f"still loading after {SLOW_LOAD_S:g} s{self._whereabouts()}. {_SCRIPT_HINT}")
            reply = self._receive(activity)
        if not isinstance(reply, Stage):
            raise reply

    def _receive(self, activity: str) -> Reply | None:
        """Return the next reply, or None if there is none after a short wait."""
        self._audit_files.poll()
        self._audit_files.check()
        with suppress(EOFError, ConnectionError):
            if self._connection.poll(POLL_S):
                reply: Reply = self._connection.recv()
                return reply
            # The connection may stay open after a crash, in a process that the model forked.
            if self._child.process.poll() is None:
                return None
        ending = how_it_ended(self._child.process.wait())
        raise from_log(f"the model's process {ending} during {activity}", self._child.tail())

    def _whereabouts(self) -> str:
        """Ask the worker for its stack, and name the user's innermost line."""
        before = self._stacks.stat().st_size
        self._child.process.send_signal(signal.SIGUSR1)
        time.sleep(POLL_S)
        text = self._stacks.read_bytes()[before:].decode("unicode_escape")
        frames = Frames()
        for file, line in re.findall(r'File "(.*)", line (\d+)', text):
            if frames.is_user(file):
                return f", at {file}:{line}"
        return ""
