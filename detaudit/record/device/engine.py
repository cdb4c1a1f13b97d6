"""Works out the waits that autograd's engine makes.

The engine runs each node on the stream of its forward op. That stream first waits for the nodes that send it
gradients, or for the caller's stream if it is a root. At the end, the caller's streams wait for all of them.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from detaudit.record import internals
from detaudit.record.device.backend import Stream
from detaudit.record.device.streams import Milestone, Streams


class EngineWaits:
    """Tells `Streams` of the waits that the engine makes in one backward pass."""

    def __init__(self, streams: Streams, starts: Sequence[Any]) -> None:
        assert streams.backend is not None
        self._streams = streams
        self._backend = streams.backend
        self._nodes = internals.nodes_behind(starts)
        # For each node that has yet to begin, this is the work that its stream will wait for.
        self._awaited: dict[Any, list[Milestone]] = defaultdict(list)
        self._finished: set[Any] = set()
        self._used: set[Stream] = set()
        callers = [streams.milestone(self._backend.current(device)) for device in streams.devices()]
        for node in starts:
            self._awaited[node] = list(callers)

    def install(self, undo: ExitStack) -> None:
        for node in self._nodes:
            undo.callback(node.register_hook(self._finish).remove)
        self._streams.passes.append(self._catch_up)
        undo.callback(self._streams.passes.remove, self._catch_up)

    def _catch_up(self) -> None:
        """Report the waits that the engine has made for the running node.

        No hook tells when a node begins, so `Streams` calls this whenever it is asked about a stream.
        """
        node = internals.current_node()
        if node in self._finished:
            # The engine adds a gradient to those that a later node already has, on the stream of that node.
            milestones = [milestone for target, _ in node.next_functions for milestone in self._awaited.get(target, ())]
        else:
            milestones = self._awaited.pop(node, [])
        if not milestones:
            return
        stream = self._backend.current()
        if not self._used:
            internals.after_backward(self._join)
        self._used.add(stream)
        for milestone in milestones:
            self._streams.waits_for(milestone, stream)

    def _finish(self, *gradients: object) -> None:
        """Note, in a hook that runs after each node, that the nodes which get its gradients will wait for it."""
        node = internals.current_node()
        milestone = self._streams.milestone(self._backend.current())
        for target, _ in node.next_functions:
            if target is not None:
                self._awaited[target].append(milestone)
        self._finished.add(node)

    def _join(self) -> None:
        for stream in list(self._used):
            self._streams.follows(stream, self._backend.current(stream.device))
