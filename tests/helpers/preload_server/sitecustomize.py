"""In a run of detaudit's, or a preloaded program: has the server run the command line, and ends as that run does."""

import os
import sys


def hand_over(address):
    import _signal
    import json
    import socket

    numbers = [int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")]
    own_paths = os.environ["PYTHONPATH"].split(os.pathsep)
    request = {
        "words": sys.orig_argv,
        "folder": os.getcwd(),
        "environment": dict(os.environ),
        "path": [*own_paths, *(path for path in sys.path if path not in own_paths)],
        "descriptors": numbers,
    }
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b" "], numbers)
        connection.sendall(json.dumps(request).encode() + b"\n")
        status = int(connection.makefile().read())
    if status < 0:
        if -status != _signal.SIGKILL:
            _signal.signal(-status, _signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


is_served = os.environ.pop("PRELOAD_PROGRAM", None) or "DETAUDIT_CHILD" in os.environ
if is_served and "PRELOAD_SOCKETS" in os.environ:
    import json

    # Taken out, so that the program's own children are new interpreters. So is a run whose hash seed has no server.
    if address := json.loads(os.environ.pop("PRELOAD_SOCKETS")).get(os.environ.get("PYTHONHASHSEED", "")):
        hand_over(address)
