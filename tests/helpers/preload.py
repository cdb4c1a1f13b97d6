"""Preloading: each run of an audit is forked from an interpreter that has already imported torch and detaudit.

A launch takes two seconds, nearly all of it that import, and the audit of one fault makes up to 14. With preloading the
command, the recorder, torch and whatever processes the program starts are all real, and each run is a process of its
own with unseeded generators. But:

- torch is imported before the recorder starts, and not after;
- the runs share their hash seed and the addresses of what torch made;
- the interpreter is not torn down at the end, though its exit handlers run;
- the run is not the command's own child, so signals and the search for leftover processes do not reach it.

That interpreter never starts CUDA, so each run starts its own, and may fork its ranks before it does.

A test of any of those four needs new interpreters. So does a program's clean twin, since a varying hash seed is one way
to a false alarm. `pytest --no-preload` switches it off.
"""

import atexit
import functools
import json
import os
import py_compile
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
STARTUP = Path(__file__).with_name("preload_server")
READ_AT_IMPORT = (
    "PYTHONHASHSEED",
    "OMP_NUM_THREADS",
    "CUDA_VISIBLE_DEVICES",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "TRITON_INTERPRET",
)
enabled = True


def with_preload(environment, *, dynamo=False, held_only=False):
    """The environment, changed so that the runs of a command that has it are preloaded.

    `dynamo` imports that too, as building an optimizer would in each run. With `held_only`, only the runs whose hash
    seed the search holds are preloaded, so that a test of hash order has new interpreters where they matter.
    """
    if not enabled:
        return environment
    served = [environment | {"PYTHONHASHSEED": "0"}, *([] if held_only else [environment])]
    return _with_servers(environment, served, dynamo)


def with_preloaded_program(environment, *, dynamo=False):
    """The environment, changed so that `python FILE` is itself preloaded."""
    if not enabled:
        return environment
    return _with_servers(environment, [environment], dynamo) | {"PRELOAD_PROGRAM": "1"}


def _with_servers(environment, served, dynamo):
    sockets = {
        each.get("PYTHONHASHSEED", ""): _server(tuple((n, each[n]) for n in READ_AT_IMPORT if n in each), dynamo)
        for each in served
    }
    return {
        **environment,
        "PYTHONPATH": os.pathsep.join([str(STARTUP), environment["PYTHONPATH"]]),
        "PRELOAD_SOCKETS": json.dumps(sockets),
    }


@functools.cache
def _server(settings, dynamo):
    folder = tempfile.mkdtemp(prefix="preload-")
    address, program = os.path.join(folder, "socket"), os.path.join(folder, "server.pyc")
    # The recorder leaves frozen code out of its stacks, so under this name they are those of a new interpreter.
    py_compile.compile(STARTUP / "server.py", program, "<frozen preload>", doraise=True)
    variables = {name: value for name, value in os.environ.items() if name not in READ_AT_IMPORT} | dict(settings)
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    server = subprocess.Popen(
        [sys.executable, program, address, *["torch._dynamo"] * dynamo],
        cwd=folder,
        env=variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    atexit.register(shutil.rmtree, folder)
    atexit.register(server.communicate)
    assert server.stdout.readline() == b"ready\n"
    return address
