"""Makes the slow imports, then forks a process for each command line that it is sent. Ends when its input does.

python server.py SOCKET command|torch|dynamo|plain
"""

import atexit
import contextlib
import fcntl
import gc
import importlib.util
import marshal
import os
import select
import signal
import socket
import sys
import tempfile
import threading
import traceback
import types
import weakref


def load_command():
    """Imports what the commands import when they run. They never import torch."""
    for name in ("cli.main", "cli.auditing", "cli.output", "cli.progress", "suite", "diff", "recording"):
        importlib.import_module(f"detaudit.{name}")
    assert "torch" not in sys.modules


def load_torch():
    import numpy.random  # noqa: F401
    import torch

    import detaudit.record.boot
    import detaudit.record.recorder  # noqa: F401
    from detaudit import features
    from detaudit.record import plain_paths
    from detaudit.record.compiled.hiding import hide_from_dynamo

    # Each run still does these, but finds the slow parts cached.
    hide_from_dynamo()
    if not features.PLAIN_PATHS.missing():
        plain_paths.claim_spare_key()
    for feature in features.FEATURES:
        for expression in " ".join(feature.names.values()).split():
            features._compiled(expression)
    if torch.backends.cuda.is_built():
        # Before its first kernel Triton hashes its files, which takes half a second. Not every release has this name.
        with contextlib.suppress(ImportError):
            from triton.runtime.cache import triton_key

            triton_key()
    assert not torch.cuda.is_initialized(), "CUDA cannot be used in a fork of a process that has started it"


def load_plain():
    """Imports torch with its compiler, and nothing of detaudit's."""
    import numpy.random  # noqa: F401
    import torch._dynamo
    import torch.distributed.nn

    # An older torch writes into a temporary folder as this loads, which all runs would share.
    if folder := getattr(torch.distributed.nn.jit.instantiator, "_TEMP_DIR", None):
        folder.cleanup()


def load_dynamo():
    load_plain()
    load_torch()


def forget_tqdm():
    """Torch imports it, and it keeps `time.time` for itself. In a new interpreter, that is already the recorder's."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "tqdm"]:
        del sys.modules[name]


def keep_at_exit():
    """Torch would unregister its own kernels as each run ends, which takes as long as a short run."""
    for each in gc.get_objects():
        if type(each) is weakref.finalize:
            each.atexit = False


def collect_ended():
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def accept(address):
    """Returns only in a forked process, with the connection that it is to serve."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        gc.freeze()
        gc.enable()
        print("ready", flush=True)
        while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
            connection, _ = listener.accept()
            if not os.fork():
                return connection
            connection.close()
            collect_ended()
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)


def supervise(connection):
    """Returns only in the run's process. The run and its children end when it does, or when the client does."""
    os.setsid()
    _, descriptors, _, _ = socket.recv_fds(connection, 1, 64)
    with connection.makefile("rb") as stream:
        request = marshal.load(stream)
    if not (child := os.fork()):
        connection.close()
        return request, descriptors

    def end_with_client():
        connection.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)

    threading.Thread(target=end_with_client).start()
    try:
        connection.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    finally:
        os.killpg(0, signal.SIGKILL)


def take_over(request, descriptors):
    """Give this process the files, folder and variables of the client, and generators that nobody has seeded."""
    aside = [fcntl.fcntl(each, fcntl.F_DUPFD, max(request["descriptors"]) + 1) for each in descriptors]
    for each in descriptors:
        os.close(each)
    for each, number in zip(aside, request["descriptors"], strict=True):
        os.dup2(each, number)
        os.close(each)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.path[:], sys.orig_argv, tempfile.tempdir = request["path"], request["words"], None
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()  # those of CUDA seed themselves when it starts
        sys.modules["numpy"].random.seed()


def start_up(words):
    """Do as Python does for `FILE ...`, `-c CODE ...` and `-m PACKAGE ...`. Returns the code and its globals."""
    sys.argv = [words[0], *words[2:]] if words[0] in ("-c", "-m") else words
    sys.modules.pop("sitecustomize", None)
    importlib.import_module("sitecustomize")
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if words[0] == "-c":
        return compile(words[1], "<string>", "exec"), vars(main)
    if words[0] == "-m":
        sys.path.insert(0, os.getcwd())
        main.__file__ = sys.argv[0] = importlib.util.find_spec(f"{words[1]}.__main__").origin
    else:
        main.__file__ = os.path.abspath(words[0])
        sys.path.insert(0, os.path.dirname(main.__file__))
    with open(main.__file__, "rb") as source:
        return compile(source.read(), main.__file__, "exec"), vars(main)


def run(code, variables):
    """Ends as Python does, but without taking torch apart, which costs more than most runs."""
    status = 0
    try:
        exec(code, variables)
    except SystemExit as ending:
        status = ending.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    variables.clear()  # closes the files that the program left open
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


gc.disable()  # the imports make many objects and no garbage
{"command": load_command, "torch": load_torch, "dynamo": load_dynamo, "plain": load_plain}[sys.argv[2]]()
forget_tqdm()
keep_at_exit()
take_over(*supervise(accept(sys.argv[1])))
run(*start_up(sys.orig_argv[1:]))
