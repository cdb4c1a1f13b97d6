"""Starts the audited processes, and makes sure that none outlives its run."""

import contextlib
import os
import secrets
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from detaudit.record.plan import HoldKind, Plan

TAIL_LINES = 40
_MARKER = "DETAUDIT_CHILD"


class Child:
    """A process and all that it starts. Their output goes to a log."""

    def __init__(
        self,
        command: Sequence[str],
        log: Path,
        variables: Mapping[str, str],
        folder: Path | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        self._log, self._token = log, secrets.token_hex(8)
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, **variables, _MARKER: self._token},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                pass_fds=descriptors,
                start_new_session=True,
            )

    def tail(self) -> str:
        with self._log.open("rb") as file:
            file.seek(max(0, self._log.stat().st_size - 16_000))
            lines = file.read().decode(errors="replace").split("\n")
        # A progress bar redraws its line; only the last drawing is worth showing.
        return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines[-TAIL_LINES:]).strip("\n")

    def end(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        # Launchers such as torchrun put their workers in sessions of their own, but pass the environment on.
        for _ in range(10):
            if not (strays := self._strays()):
                break
            for pid in strays:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
        self.process.wait()

    def _strays(self) -> list[int]:
        marker, found = f"{_MARKER}={self._token}".encode(), []
        for file in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if marker in file.read_bytes():
                    found.append(int(file.parent.name))
        return found


def hash_seed(plan: Plan) -> dict[str, str]:
    """The variable that holds the hash seed, if the plan does."""
    seeds = [hold.number for hold in plan.holds if hold.kind is HoldKind.HASH_SEED]
    return {"PYTHONHASHSEED": str(seeds[0])} if seeds else {}


def how_it_ended(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = signal.Signals(-status).name if -status in list(signal.Signals) else f"signal {-status}"
    hints = {"SIGKILL": " (out of memory?)", "SIGSEGV": " (a segmentation fault)"}
    return f"was killed by {name}{hints.get(name, '')}"
