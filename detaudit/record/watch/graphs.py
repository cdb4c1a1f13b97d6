"""Records CUDA graphs.

Nothing runs during a capture. The hash kernels are captured along with the program's ops, and the events are kept in a
`Capture`. Each replay then writes all those events, with the hashes that the replay has computed.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.device.backend import Backend
from detaudit.record.device.capture import Capture, CapturedEvent
from detaudit.record.device.streams import Streams
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.patching import wrap
from detaudit.record.random.torch_generators import States, TorchGenerators
from detaudit.record.values.fingerprints import Fingerprints
from detaudit.record.watch.races import Races
from detaudit.terms import GRAPH
from detaudit.trace.notes import NotCompared
from detaudit.trace.sites import Kind

REPLAY = "CUDAGraph.replay"
# Under this attribute, a graph keeps its `Capture` alive.
_KEPT = "_detaudit_capture"


class Graphs:
    def __init__(
        self, log: EventLog, streams: Streams, fingerprints: Fingerprints, generators: TorchGenerators, races: Races
    ) -> None:
        self._log, self._streams, self._fingerprints = log, streams, fingerprints
        self._generators, self._races = generators, races
        # This token tells runs apart. A graph may outlive the run that captured it, and its sites then mean nothing.
        self._run = object()

    def install(self, undo: ExitStack) -> None:
        def watch(backend: Backend) -> None:
            for name, around in (("capture_begin", self._begin), ("capture_end", self._end), ("replay", self._replay)):
                wrap(undo, torch.cuda.CUDAGraph, name, around)

        self._streams.on_start.append(watch)

    def _begin(self, original: Callable[..., None], graph: Any, /, *args: Any, **kwargs: Any) -> None:
        """Start a capture. One that compiled code makes is left as it is, since that is recorded as a whole."""
        streams, thread = self._streams, self._log.thread()
        capture = None
        if streams.backend and not (thread.paused or internals.compiling() or streams.captures):
            capture = Capture(streams.current().device)
            with thread.pause():
                self._fingerprints.prepare(capture.device)
        # Another thread may be flushing the trace, which reads the device.
        with self._log.writer.lock:
            original(graph, *args, **kwargs)
            streams.captures += 1
        setattr(graph, _KEPT, (self._run, capture))
        if capture:
            streams.capture, self._log.put_off, streams.has_captured = capture, capture.takes, True

    def _end(self, original: Callable[..., None], graph: Any, /) -> None:
        streams = self._streams
        try:
            if streams.backend and streams.capture and streams.capturing() is self._capture_of(graph):
                streams.capture = self._log.put_off = None
                current = streams.current()
                # Hashes may have been queued on other streams after the program's last wait for them.
                for other in streams.same_side(current):
                    streams.backend.wait(other, current)
            original(graph)
        finally:
            if streams.capture is self._capture_of(graph):
                streams.capture = self._log.put_off = None
            streams.captures = max(0, streams.captures - 1)

    def _capture_of(self, graph: Any) -> Capture | None:
        run, capture = getattr(graph, _KEPT, (None, None))
        return capture if run is self._run else None

    def _replay(self, original: Callable[..., None], graph: Any, /) -> None:
        thread, capture = self._log.thread(), self._capture_of(graph)
        if thread.paused:
            original(graph)
        elif capture is None:
            self._log.note_once(NotCompared(text="ops inside a CUDA graph that was captured before the run"))
            original(graph)
        else:
            with thread.pause():
                self._record(lambda: original(graph), capture, thread, sys._getframe())

    def _record(self, replay: Callable[[], None], capture: Capture, thread: ThreadState, frame: FrameType) -> None:
        """Replay the graph, and write the events that were captured with it."""
        capture.replays += 1
        for action in capture.before:
            action()
        if self._streams.tracks:
            site = self._log.site(Kind.OP, REPLAY, thread.phase, thread, frame)
            self._races.replay(site, self._streams.current(capture.device), capture.uses)
        # Each generator moves once for the whole graph.
        users = _users_of_generators(capture)
        draws = [
            self._generators.before(sites[0], (), {"device": capture.device, "generator": generator})
            for generator, sites in users
        ]
        replay()
        states = [self._generators.after(draw, thread) if draw else None for draw in draws]
        places = {site: place for place, (_, sites) in enumerate(users) for site in sites}
        replayed = self._fingerprints.of_replay(capture)
        for entry in capture.script:
            if callable(entry):
                entry(replayed)
                continue
            event = entry[0], entry[1], replayed(entry[2]), replayed(entry[3])
            place = places.get(entry[0])
            if place is not None and (moved := states[place]):
                event = self._drawn(event, moved)
                states[place] = moved._replace(before=moved.after)
            self._log.emit(self._log.replayed(event[0]), *event[1:])

    def _drawn(self, event: CapturedEvent, states: States) -> CapturedEvent:
        """Return the event with the generator's state before and after added to its values."""
        site, constants, inputs, outputs = event
        site = self._log.vary(site, random=True) if states.before is states.after else states.site
        return site, constants, [*inputs, states.before], [*outputs, states.after]


def _users_of_generators(capture: Capture) -> list[tuple[torch.Generator | None, list[LoggedSite]]]:
    """Return each generator that the graph draws from, with the sites that do. None stands for the default one."""
    # Whether a custom op draws cannot be seen.
    draws = [draw for draw in capture.draws if draw[0].op.startswith(("aten.", GRAPH))] or capture.draws
    users: dict[int, tuple[torch.Generator | None, list[LoggedSite]]] = {}
    for site, generator in draws:
        key = internals.generator_id(generator) if generator else 0
        users.setdefault(key, (generator, []))[1].append(site)
    return list(users.values())
