"""Measures the time and memory of a whole command. Linux only."""

import compileall
import functools
import importlib.util
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

DETAUDIT = [sys.executable, "-m", "detaudit"]


class Cost(NamedTuple):
    seconds: float
    mib: float  # the peak of the largest process, plus the command's own if that is another
    own_mib: float


@functools.cache
def _compile_detaudit():
    """Give a source tree the bytecode that an installation has. Python may have been told not to write any."""
    (package,) = importlib.util.find_spec("detaudit").submodule_search_locations
    compileall.compile_dir(package, quiet=1)


def cost(folder, *command, status=0):
    _compile_detaudit()
    variables = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": f"{Path(__file__).parent}:{os.environ.get('PYTHONPATH', '')}",
    }
    # Unbuffered output would make the plain run of a program that prints slower than it is for its user.
    variables.pop("PYTHONUNBUFFERED", None)
    started, own = time.perf_counter(), 0.0
    with open(folder / "log", "w+") as log:
        process = subprocess.Popen(list(map(str, command)), cwd=folder, env=variables, stdout=log, stderr=log)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if peak := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                own = int(peak[1]) / 1024
            time.sleep(0.005)
        seconds, largest = time.perf_counter() - started, ended[2].ru_maxrss / 1024
        process.returncode = os.waitstatus_to_exitcode(ended[1])
        log.seek(0)
        assert process.returncode == status, log.read()[-5000:]
    return Cost(seconds, largest + (own if largest > own * 1.2 else 0), own)
