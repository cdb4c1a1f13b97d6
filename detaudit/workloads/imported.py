"""Runs a live model or function in new interpreters, which import its code and are handed its data as a pickle."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
import types
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import detaudit
from detaudit import processes
from detaudit.errors import RunError
from detaudit.record.recorder import Recorder
from detaudit.trace.plan import Run
from detaudit.workloads.child.flags import read_settings, write_settings
from detaudit.workloads.child.job import seed_everything
from detaudit.workloads.child.worker import record
from detaudit.workloads.children import hash_seed, how_it_ended
from detaudit.workloads.live import LiveWorkload
from detaudit.workloads.workload import IgnoresFiles

# Setting this to 0 keeps audits through the Python API in the caller's process.
FRESH_VARIABLE = "DETAUDIT_FRESH"
POLL_S = 0.05
_PROGRAM = """\
import sys; sys.path[:] = {path!r}
from detaudit.interrupts import quick_imports
with quick_imports():
    from detaudit.workloads.imported import serve
serve({request_file!r})
"""


class RunRequest(NamedTuple):
    """What a new interpreter is to do."""

    run: Run
    # This file has the pickle of a `LiveWorkload`.
    target: Path
    # These are torch's settings in the caller's process.
    settings: dict[str, object]
    # This many runs are made first. If it is None, the imports are recorded as part of the run.
    earlier_runs: int | None


class _ByName(pickle.Pickler):
    """A pickler that refuses what is defined in `__main__`, since a new interpreter could not import it."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__":
            raise pickle.PicklingError(f"`{value.__name__}` is defined in the main program")
        return NotImplemented


def pack(live: LiveWorkload, folder: Path) -> Path:
    """Write the pickle that new interpreters load. This raises whatever pickling does."""
    path = folder / "target.pickle"
    with path.open("wb") as file:
        _ByName(file).dump(live)
    return path


class ImportedWorkload(IgnoresFiles):
    """A live workload that is run in a new interpreter each time.

    With `carries_state`, the nth run is also the nth in its interpreter, as it was in the caller's process.
    """

    fresh = True
    leftover_state = ""

    def __init__(self, live: LiveWorkload, target: Path, timeout: float, *, carries_state: bool = False) -> None:
        self.plan = replace(live.plan, setup=replace(live.plan.setup, in_callers_process=False))
        self._target = target
        self._timeout = timeout
        self._carries_state = carries_state

    def run(self, run: Run, meanwhile: Callable[[], None] = lambda: None) -> None:
        request_file = self._target.with_name("request.pickle")
        log = self._target.with_name("output.log")
        earlier_runs = run.number if self._carries_state else None
        request_file.write_bytes(pickle.dumps(RunRequest(run, self._target, read_settings(), earlier_runs)))
        path = [*map(str, sys.path), os.path.dirname(detaudit.__path__[0])]
        token = os.urandom(8).hex()
        # A module that audits something as it is imported must not start interpreters in its turn.
        variables = {**os.environ, **hash_seed(run.plan), FRESH_VARIABLE: "0", processes.MARKER: token}
        with log.open("wb") as output:
            child = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM.format(path=path, request_file=str(request_file))],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            self._wait(child, meanwhile)
        finally:
            processes.kill_all(token, child.pid)
            child.wait()
        if child.returncode:
            details = log.read_bytes()[-4000:].decode(errors="replace").strip()
            raise RunError(f"a new interpreter {how_it_ended(child.returncode)}", details)

    def _wait(self, child: "subprocess.Popen[bytes]", meanwhile: Callable[[], None]) -> None:
        deadline = time.monotonic() + self._timeout
        while child.poll() is None:
            if time.monotonic() > deadline:
                raise RunError(f"a new interpreter took over {self._timeout:.0f} s")
            meanwhile()
            with suppress(subprocess.TimeoutExpired):
                child.wait(POLL_S)


def serve(path: str) -> None:
    """Make the run that the `RunRequest` in this file describes, and exit. This is a new interpreter's entry point."""
    request: RunRequest = pickle.loads(Path(path).read_bytes())
    run = request.run

    def load() -> LiveWorkload:
        # The global generators count as given, as they do in the caller's process.
        seed_everything(0)
        with request.target.open("rb") as file:
            live: LiveWorkload = pickle.load(file)
        write_settings(request.settings)
        seed_everything(0)
        return live

    def load_and_perform(recorder: Recorder) -> None:
        load().perform(run.plan, recorder)

    if request.earlier_runs is None:
        record(run, load_and_perform)
    else:
        live = load()
        for _ in range(request.earlier_runs):
            folder = tempfile.mkdtemp(dir=request.target.parent)
            live.run(Run(plan=run.plan, folder=folder, store=folder))
        live.run(run)
    # A thread that the target has left running must not keep the audit waiting.
    os._exit(0)
