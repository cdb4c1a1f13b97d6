"""Starts the audited processes, and makes sure that none outlives its run."""

import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from detaudit import processes
from detaudit.interrupts import uninterrupted
from detaudit.trace.names import HASH_SEED_VARIABLE
from detaudit.trace.plan import HoldKind, Plan
from detaudit.trace.printout import LOG_VARIABLE, printout_of
from detaudit.written.output import OutputReader

TAIL_LINES = 40
Launch = Callable[[], "subprocess.Popen[bytes]"]


class Following(NamedTuple):
    """What a `Child` needs so that its changes to files are followed."""

    # This calls a launcher so that the process it starts is supervised.
    start: Callable[[Launch], "subprocess.Popen[bytes]"]
    # This is the path of the journal of changed files.
    journal: str
    # This is the lock on the working folder. The guard holds it too, so the next audit waits until this run is dead.
    turn: int | None


class Child:
    """A process and all that it starts. Their output goes to a log."""

    def __init__(
        self,
        command: Sequence[str],
        log: Path,
        variables: Mapping[str, str],
        folder: Path | None,
        descriptors: Sequence[int],
        watch: Following,
        stdin: int,
    ) -> None:
        self._log = log
        # Every process of the run has this in its environment, and is found by it.
        self.token = secrets.token_hex(8)
        self._guard = _start_guard(self.token, watch)
        # Setting a group avoids vfork, during which an older Python lets no thread of ours answer the kernel's filter.
        group = os.getgid() if sys.version_info < (3, 11, 5) else None

        def launch() -> "subprocess.Popen[bytes]":
            log.write_bytes(b"")
            printout_of(log).write_bytes(b"")
            with log.open("ab") as output:
                return subprocess.Popen(
                    command,
                    cwd=folder,
                    env={**os.environ, **variables, processes.MARKER: self.token, LOG_VARIABLE: str(log)},
                    stdin=stdin,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    pass_fds=descriptors,
                    start_new_session=True,
                    group=group,
                )

        try:
            with uninterrupted():
                self.process = watch.start(launch)
                assert self._guard.stdin
                self._guard.stdin.write(str(self.process.pid).encode())
        except BaseException:
            self._guard.communicate()
            raise

    def tail(self) -> str:
        """Return the last lines of the output."""
        lines = OutputReader(self._log).news()[-16_000:].decode(errors="replace").split("\n")
        # A progress bar redraws its line; only the last drawing is worth showing.
        return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines[-TAIL_LINES:]).strip("\n")

    def end(self) -> None:
        """Kill the process and all that it has started."""
        processes.kill_all(self.token, self.process.pid)
        self._guard.kill()
        self._guard.communicate()
        self.process.wait()
        self.collect_orphans()

    def collect_orphans(self) -> None:
        """Reap the orphans of a run, which the auditor adopts. One that has ended would seem alive until then."""
        with suppress(ChildProcessError, ProcessLookupError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                is_orphan = ended.si_pid not in (self.process.pid, self._guard.pid)
                if not is_orphan or os.getsid(ended.si_pid) == os.getsid(0):
                    return
                os.waitpid(ended.si_pid, 0)


def _start_guard(token: str, watch: Following) -> "subprocess.Popen[bytes]":
    """Start a small process that outlives even a SIGKILL of this process or its group, and then does `Child.end`."""
    descriptors = [] if watch.turn is None else [watch.turn]
    return subprocess.Popen(
        [sys.executable, "-I", "-S", processes.__file__, token, watch.journal],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=True,
    )


def hash_seed(plan: Plan) -> dict[str, str]:
    """Return the environment variable for the hash seed, if the plan holds one or has chosen one."""
    for hold in plan.holds:
        if hold.kind is HoldKind.HASH_SEED:
            return {HASH_SEED_VARIABLE: str(hold.number)}
    if plan.chosen_seed:
        return {HASH_SEED_VARIABLE: str(plan.chosen_seed.number)}
    return {}


def how_it_ended(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    hints = {"SIGKILL": " (out of memory?)", "SIGSEGV": " (a segmentation fault)"}
    return f"was killed by {name}{hints.get(name, '')}"
