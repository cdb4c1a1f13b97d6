"""Works out the waits that autograd's engine makes.

The engine runs each node on the stream of its forward op. That stream first waits for the nodes that send it
gradients, or for the caller's stream if it is a root. At the end, the caller's streams wait for all of them.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from detaudit.record import autograd_engine, internals
from detaudit.record.device.backend import Stream
from detaudit.record.device.streams import StreamPosition, Streams


class EngineWaits:
    """Tells `Streams` of the waits that the engine makes in one backward pass."""

    def __init__(self, streams: Streams, roots: Sequence[Any]) -> None:
        assert streams.backend is not None
        self._streams = streams
        self._backend = streams.backend
        self._nodes = autograd_engine.nodes_behind(roots)
        # For each node that has yet to begin, this is the work that its stream will wait for.
        self._awaited: dict[Any, list[StreamPosition]] = defaultdict(list)
        self._finished_nodes: set[Any] = set()
        self._used_streams: set[Stream] = set()
        callers_work = [streams.position(self._backend.current(device)) for device in streams.devices()]
        for node in roots:
            self._awaited[node] = list(callers_work)

    def install(self, undo: ExitStack) -> None:
        for node in self._nodes:
            undo.callback(node.register_hook(self._after_node).remove)
        self._streams.engine_reporters.append(self._report_waits)
        undo.callback(self._streams.engine_reporters.remove, self._report_waits)

    def _report_waits(self) -> None:
        """Report the waits that the engine has made for the running node.

        No hook tells when a node begins, so `Streams` calls this whenever it is asked about a stream.
        """
        node = internals.current_node()
        if node in self._finished_nodes:
            # The engine adds a gradient to those that a later node already has, on the stream of that node.
            positions: list[StreamPosition] = []
            for target, _ in node.next_functions:
                positions += self._awaited.get(target, ())
        else:
            positions = self._awaited.pop(node, [])
        if not positions:
            return
        stream = self._backend.current()
        if not self._used_streams:
            autograd_engine.after_backward(self._after_pass)
        self._used_streams.add(stream)
        for position in positions:
            self._streams.waits_for(position, stream)

    def _after_node(self, *gradients: object) -> None:
        """Note, in a hook that runs after each node, that the nodes which get its gradients will wait for it."""
        node = internals.current_node()
        position = self._streams.position(self._backend.current())
        for target, _ in node.next_functions:
            if target is not None:
                self._awaited[target].append(position)
        self._finished_nodes.add(node)

    def _after_pass(self) -> None:
        """Note, at the end of the pass, that the caller's streams wait for each stream that the pass has used."""
        for stream in list(self._used_streams):
            self._streams.follows(stream, self._backend.current(stream.device))
