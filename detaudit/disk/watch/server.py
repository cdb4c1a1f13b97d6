"""The auditor's end of the socket on which the Python processes of a run send messages. See disk/protocol.py."""

import json
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from detaudit.disk.protocol import MAX_MESSAGE_BYTES, Topic, short_address

# A handler gets the topic, the fields and the descriptors of a message, and says whether the sender may go on.
Handler = Callable[[Topic, list[Any], list[int]], bool]


class MessageServer:
    """Accepts messages on a Unix socket. A sender waits until its connection is closed."""

    def __init__(self, address: str, handle: Handler) -> None:
        self._handle = handle
        # The connections of refused changes stay open, so that their senders wait until they are killed.
        self._refused: list[socket.socket] = []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with short_address(address) as short:
            self._socket.bind(short)
        self._socket.listen(socket.SOMAXCONN)
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        for connection in (self._socket, *self._refused):
            connection.close()

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._socket.accept()
            except OSError:
                return
            # Each connection gets a thread, since a sender may be interrupted before it sends, by a signal handler that
            # sends a message of its own.
            threading.Thread(target=self._answer, args=[connection], daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        with suppress(ConnectionError):
            message, descriptors, _, _ = socket.recv_fds(connection, MAX_MESSAGE_BYTES, 1)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            if message:
                topic, *fields = json.loads(message)
                if not self._handle(Topic(topic), fields, descriptors):
                    self._refused.append(connection)
                    return
        connection.close()
