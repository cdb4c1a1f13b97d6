"""Preloading: the command, and each run of its audit, is forked from an interpreter that has made the slow imports.

A new interpreter takes two seconds to import torch, and an audit of a fault launches at least 4. With preloading the
command, the recorder, torch and whatever processes the program starts are all real, and each run is a process of its
own with unseeded generators. But:

- torch is imported before the recorder starts, and not after;
- the runs take turns between two interpreters, so they have only two hash seeds and two sets of addresses;
- the interpreter is not torn down at the end, though its exit handlers run;
- the run is not the command's own child, so signals and the search for leftover processes do not reach it.

A test of any of those four needs new interpreters. `pytest --no-preload` gives them to all tests, and a program whose
file does not name torch always gets them.

The interpreters never start CUDA, so each run starts its own, and may fork its ranks before it does.
"""

import atexit
import functools
import importlib.metadata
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
    kind = "dynamo" if dynamo else "torch"
    held = _server(kind, _settings(environment | {"PYTHONHASHSEED": "0"}))
    servers = [("0", held)]
    seed = environment.get("PYTHONHASHSEED", "")
    if not held_only:
        servers.append((seed, _server(kind, _settings(environment))))
    # A hash seed that varies is one way to a false alarm, so a run must not have that of the run before it.
    if not held_only and not seed:
        servers.append((seed, held))
    sockets = "\n".join(f"{hash_seed}={address}" for hash_seed, address in servers)
    return _with_client(environment) | {"PRELOAD_SOCKETS": sockets, "PRELOAD_TURNS": _turns()}


def with_preloaded_program(environment, *, dynamo=False):
    """The environment, changed so that `python FILE`, `python -c CODE` or `python -m PACKAGE` is itself preloaded."""
    if not enabled:
        return environment
    server = _server("dynamo" if dynamo else "torch", _settings(environment))
    return _with_client(environment) | {"PRELOAD_PROGRAM": server}


def with_plain_preload(environment):
    """As `with_preloaded_program`, from an interpreter that has imported nothing of detaudit's."""
    if not enabled:
        return environment
    return _with_client(environment) | {"PRELOAD_PROGRAM": _server("plain", _settings(environment))}


def with_preloaded_command(environment):
    """The environment, changed so that `python -m detaudit` is itself preloaded. Signals then do not reach it."""
    if not enabled:
        return environment
    return _with_client(environment) | {"PRELOAD_PROGRAM": _server("command", ())}


def lasting_file():
    """The path of a new file in memory. It has no name on a disk, so no audit puts it back."""
    return Path(f"/proc/{os.getpid()}/fd/{os.memfd_create('lasting')}")


@functools.cache
def _turns():
    """It has a byte for each folder, which tells whose turn it is, and one for each chosen hash seed."""
    return str(lasting_file())


def _with_client(environment):
    others = [folder for folder in environment["PYTHONPATH"].split(os.pathsep) if folder != str(STARTUP)]
    return environment | {"PYTHONPATH": os.pathsep.join([str(STARTUP), *others])}


def _settings(environment):
    """The variables that a server must be started with. Each other set of them costs a server."""
    names = [name for name in READ_AT_IMPORT if name in environment]
    if _lacks_cuda():
        names = [name for name in names if "CUDA" not in name]
    return tuple((name, environment[name]) for name in names)


@functools.cache
def _lacks_cuda():
    return importlib.metadata.version("torch").endswith("+cpu")


@functools.cache
def _server(kind, settings):
    folder = tempfile.mkdtemp(prefix="preload-")
    address, program = os.path.join(folder, "socket"), os.path.join(folder, "server.pyc")
    # The recorder leaves frozen code out of its stacks, so under this name they are those of a new interpreter.
    py_compile.compile(STARTUP / "server.py", program, "<frozen preload>", doraise=True)
    variables = {name: value for name, value in os.environ.items() if name not in READ_AT_IMPORT} | dict(settings)
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    server = subprocess.Popen(
        [sys.executable, program, address, kind],
        cwd=folder,
        env=variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    atexit.register(shutil.rmtree, folder)
    atexit.register(server.communicate)
    assert server.stdout.readline() == b"ready\n"
    return address
