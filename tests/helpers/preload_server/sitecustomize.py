"""Has a server run this interpreter's command line, if there is one for it, and ends as that run does.

It imports as little as it can, since that is most of what a preloaded launch costs.
"""

import os
import sys

LOWEST_CHOSEN_SEED = 2**16  # as in detaudit.workloads.hash_seeds


def hand_over(address):
    import _signal
    import _socket
    import marshal

    numbers = [int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")]
    own_paths = os.environ["PYTHONPATH"].split(os.pathsep)
    request = {
        "words": sys.orig_argv,
        "folder": os.getcwd(),
        "environment": dict(os.environ),
        "path": [*own_paths, *(path for path in sys.path if path not in own_paths)],
        "descriptors": numbers,
    }
    descriptors = b"".join(number.to_bytes(4, sys.byteorder) for number in numbers)
    connection = _socket.socket(_socket.AF_UNIX)
    connection.connect(address)
    connection.sendmsg([b" "], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
    connection.sendall(marshal.dumps(request))
    status = int(connection.recv(16))
    if status < 0:
        if -status != _signal.SIGKILL:
            _signal.signal(-status, _signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def names_torch(words):
    """Is this `python FILE` or `python -c CODE`, and is it likely to import torch?"""
    if words[:1] == ["-c"]:
        return "torch" in words[1] or "detaudit" in words[1]
    if not words or not os.path.isfile(words[0]):
        return False
    with open(words[0], "rb") as source:
        return b"torch" in source.read()


def in_turn(addresses, chosen_seed):
    """Gives the runs in one folder each of the servers in turn. A chosen seed always gets the same one."""
    folder = os.stat(".").st_ino % 2**40
    seed = 2**40 + chosen_seed
    turns = os.open(os.environ.pop("PRELOAD_TURNS"), os.O_RDWR)
    turn = int.from_bytes(os.pread(turns, 1, folder), "big") % len(addresses)
    if chosen_seed:
        earlier = int.from_bytes(os.pread(turns, 1, seed), "big")
        turn = earlier - 1 if earlier else turn
        os.pwrite(turns, bytes([turn + 1]), seed)
    os.pwrite(turns, bytes([turn + 1]), folder)
    os.close(turns)
    return addresses[turn]


def find_server():
    """Each variable is taken out as it is used, so that the program's own children are new interpreters."""
    if address := os.environ.pop("PRELOAD_PROGRAM", None):
        return address
    if "DETAUDIT_CHILD" not in os.environ:
        return None
    servers = [each.partition("=") for each in os.environ.pop("PRELOAD_SOCKETS", "").splitlines()]
    wanted = os.environ.get("PYTHONHASHSEED", "")
    chosen_seed = 0
    if wanted.isdigit() and int(wanted) >= LOWEST_CHOSEN_SEED:  # it stands for a random one
        chosen_seed = int(wanted)
        wanted = ""
    addresses = [address for seed, _, address in servers if seed == wanted]
    if addresses and names_torch(sys.orig_argv[1:]):
        return in_turn(addresses, chosen_seed)
    return None


if address := find_server():
    hand_over(address)
