"""Gives every run the same standard input, and takes from the real one only what a run has read.

A regular file is opened anew for each run. For a pipe or a socket, a thread first replays what earlier runs have read.
It then peeks at the real input, offers that to the run, and consumes only as much as the run took.
"""

import ctypes
import fcntl
import os
import select
import socket
import stat
import struct
import subprocess
import termios
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_STDIN = 0
# This is as much as a pipe holds.
_CHUNK = 1 << 16
_POLL_S = 0.005


class StandardInput:
    """The auditor's standard input. A terminal counts as empty, since nobody would see the program's prompts."""

    def __init__(self) -> None:
        self._taken = bytearray()
        try:
            self._kind = stat.S_IFMT(os.fstat(_STDIN).st_mode)
        except OSError:
            self._kind = 0

    @contextmanager
    def for_run(self) -> Iterator[int]:
        """Yield the descriptor that the run is to read."""
        if self._kind == stat.S_IFREG:
            with open(f"/proc/self/fd/{_STDIN}", "rb", buffering=0) as file:
                file.seek(os.lseek(_STDIN, 0, os.SEEK_CUR))
                yield file.fileno()
        elif self._kind in (stat.S_IFIFO, stat.S_IFSOCK):
            with self._fed() as descriptor:
                yield descriptor
        else:
            yield subprocess.DEVNULL

    @contextmanager
    def _fed(self) -> Iterator[int]:
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        ended = threading.Event()
        feeder = threading.Thread(target=self._feed, args=(writing, ended), daemon=True)
        feeder.start()
        try:
            yield reading
        finally:
            ended.set()
            feeder.join()
            os.close(reading)

    def _feed(self, pipe: int, ended: threading.Event) -> None:
        with ExitStack() as closing, suppress(OSError):
            closing.callback(os.close, pipe)
            given = 0
            while given < len(self._taken) and not ended.is_set():
                if select.select([], [pipe], [], _POLL_S)[1]:
                    given += os.write(pipe, self._taken[given : given + _CHUNK])
            while _wait_until_read(pipe, ended):
                chunk = self._peek(ended)
                if not chunk:
                    break
                size = os.write(pipe, chunk)
                _wait_until_read(pipe, ended)
                self._taken += os.read(_STDIN, size - _unread(pipe))

    def _peek(self, ended: threading.Event) -> bytes:
        """Return what comes next, without consuming it. It is empty at the end of the input, or of the run."""
        while not select.select([_STDIN], [], [], 10 * _POLL_S)[0]:
            if ended.is_set():
                return b""
        if self._kind == stat.S_IFSOCK:
            with socket.socket(fileno=os.dup(_STDIN)) as connection:
                return connection.recv(_CHUNK, socket.MSG_PEEK)
        reading, writing = os.pipe()
        with open(reading, "rb") as copy:
            ctypes.CDLL(None).tee(_STDIN, writing, ctypes.c_size_t(_CHUNK), os.SPLICE_F_NONBLOCK)
            os.close(writing)
            return copy.read()


def _wait_until_read(pipe: int, ended: threading.Event) -> bool:
    """Wait until the pipe is empty. Return False if the run has ended."""
    while _unread(pipe) and not ended.wait(_POLL_S):
        pass
    return not ended.is_set()


def _unread(pipe: int) -> int:
    (count,) = struct.unpack("i", fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))
    return int(count)
