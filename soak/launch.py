"""Runs a command in a scratch folder of its own, and leaves none of its processes behind."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from soak.program import FILE, Program

ROOT = Path(__file__).resolve().parent.parent
OWN_FOLDERS = {
    "TMPDIR": "tmp",
    "XDG_STATE_HOME": "state",
    "XDG_DATA_HOME": "data",
    "XDG_CACHE_HOME": "cache",
    "XDG_CONFIG_HOME": "config",
}
GRACE_SECONDS = 10

# Ctrl-C does not reach a command in a session of its own, so whoever catches it sets this.
interrupted = threading.Event()


@dataclass(frozen=True)
class Exit:
    status: int | None  # None: it timed out
    out: str
    err: str


def prepare(scratch: Path, program: Program) -> Path:
    """Makes a working folder in `scratch` that holds only the program."""
    for name in ("work", *OWN_FOLDERS.values()):
        (scratch / name).mkdir(parents=True)
    (scratch / "work" / FILE).write_text(program.source)
    return scratch / "work"


def environment(scratch: Path, *, late: bool = False) -> dict[str, str]:
    env = {key: value for key, value in os.environ.items() if key not in ("PYTHONHASHSEED", "PYTHONDONTWRITEBYTECODE")}
    env |= {key: str(scratch / name) for key, name in OWN_FOLDERS.items()}
    env["CUDASIM_LATE"] = str(int(late))  # only the simulated CUDA runtime reads it
    # PYTHONPATH makes it this checkout that is audited, whichever one is installed.
    return env | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}


def launch(command: list[str], scratch: Path, env: dict[str, str], timeout: float, log: str = "run") -> Exit:
    out, err = scratch / f"{log}.out", scratch / f"{log}.err"
    with out.open("w") as stdout, err.open("w") as stderr:
        process = subprocess.Popen(
            command,
            cwd=scratch / "work",
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    deadline = time.monotonic() + timeout
    try:
        while process.poll() is None and time.monotonic() < deadline:
            if interrupted.wait(0.05):
                raise KeyboardInterrupt
        status = process.returncode
    finally:
        stop(process)
    # Reading them as text would turn each carriage return of a progress bar into a line.
    return Exit(status, out.read_bytes().decode(errors="replace"), err.read_bytes().decode(errors="replace"))


def stop(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        process.send_signal(signal.SIGINT)  # lets an audit end the sessions that it started
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
