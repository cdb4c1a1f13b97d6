"""Records CUDA graphs.

Nothing runs during a capture. The hash kernels are captured along with the program's ops, and the events are kept in a
`Capture`. Each replay then writes all those events, with the hashes that the replay has computed.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple

import torch

from detaudit.record import internals
from detaudit.record.device.backend import Backend
from detaudit.record.device.capture import Capture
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
_CAPTURE_ATTRIBUTE = "_detaudit_capture"


class _GeneratorUse(NamedTuple):
    """A generator that a graph draws from, and the captured ops that do. None stands for the default generator."""

    generator: torch.Generator | None
    sites: list[LoggedSite]


class Graphs:
    """Wraps the capture and the replay of `torch.cuda.CUDAGraph`."""

    def __init__(
        self, log: EventLog, streams: Streams, fingerprints: Fingerprints, generators: TorchGenerators, races: Races
    ) -> None:
        self._log = log
        self._streams = streams
        self._fingerprints = fingerprints
        self._generators = generators
        self._races = races
        # This token tells runs apart. A graph may outlive the run that captured it, and its sites then mean nothing.
        self._run_token = object()

    def install(self, undo: ExitStack) -> None:
        def wrap_graphs(backend: Backend) -> None:
            wrap(undo, torch.cuda.CUDAGraph, "capture_begin", self._begin)
            wrap(undo, torch.cuda.CUDAGraph, "capture_end", self._end)
            wrap(undo, torch.cuda.CUDAGraph, "replay", self._replay)

        self._streams.on_start.append(wrap_graphs)

    def _begin(self, original: Callable[..., None], graph: Any, /, *args: Any, **kwargs: Any) -> None:
        streams = self._streams
        capture = self._new_capture()
        # Another thread may be flushing the trace, which reads the device.
        with self._log.writer.lock:
            original(graph, *args, **kwargs)
            streams.captures += 1
        setattr(graph, _CAPTURE_ATTRIBUTE, (self._run_token, capture))
        if capture:
            streams.capture = capture
            self._log.put_off = capture.keep_for_replays
            streams.has_captured = True

    def _new_capture(self) -> Capture | None:
        """Prepare for a capture that is about to begin, or return None if it is not to be recorded."""
        streams = self._streams
        thread = self._log.thread()
        # A capture that compiled code makes is left as it is, since that code is recorded as a whole.
        if thread.paused or internals.compiling():
            return None
        if streams.backend is None or streams.captures:
            return None
        capture = Capture(streams.current().device)
        with thread.pause():
            self._fingerprints.prepare(capture.device)
        return capture

    def _end(self, original: Callable[..., None], graph: Any, /) -> None:
        streams = self._streams
        capture = self._capture_of(graph)
        try:
            if streams.backend and streams.capture and streams.capturing() is capture:
                self._stop_recording_capture()
                current = streams.current()
                # Hashes may have been queued on other streams after the program's last wait for them.
                for other in streams.waitable_streams(current):
                    streams.backend.wait(other, current)
            original(graph)
        finally:
            if streams.capture is capture:
                self._stop_recording_capture()
            streams.captures = max(0, streams.captures - 1)

    def _stop_recording_capture(self) -> None:
        self._streams.capture = None
        self._log.put_off = None

    def _capture_of(self, graph: Any) -> Capture | None:
        run_token, capture = getattr(graph, _CAPTURE_ATTRIBUTE, (None, None))
        return capture if run_token is self._run_token else None

    def _replay(self, original: Callable[..., None], graph: Any, /) -> None:
        thread = self._log.thread()
        capture = self._capture_of(graph)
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
        for action in capture.before_replay:
            action()
        if self._streams.tracks:
            site = self._log.site(Kind.OP, REPLAY, thread.phase, thread, frame)
            self._races.replay(site, self._streams.current(capture.device), capture.uses)
        # Each generator moves once for the whole graph.
        generator_uses = _generator_uses(capture)
        draws = []
        for generator, sites in generator_uses:
            arguments = {"device": capture.device, "generator": generator}
            draws.append(self._generators.before(sites[0], (), arguments))
        replay()
        states: list[States | None] = []
        for draw in draws:
            if draw is None:
                states.append(None)
            else:
                states.append(self._generators.after(draw, thread))
        self._write_events(capture, generator_uses, states)

    def _write_events(self, capture: Capture, generator_uses: list[_GeneratorUse], states: list[States | None]) -> None:
        """Write the events of one replay. `states` says how each of the generators has moved."""
        generator_of_site = {}
        for index, use in enumerate(generator_uses):
            generator_of_site.update(dict.fromkeys(use.sites, index))
        values_of_replay = self._fingerprints.of_replay(capture)
        for entry in capture.script:
            if callable(entry):
                entry(values_of_replay)
                continue
            site, constants, inputs, outputs = entry
            inputs = values_of_replay(inputs)
            outputs = values_of_replay(outputs)
            moved = None
            if site in generator_of_site:
                moved = states[generator_of_site[site]]
            if moved:
                # The first op that draws gets the whole move, and later ones see the generator stand still.
                states[generator_of_site[site]] = moved._replace(before=moved.after)
                site = self._site_of_draw(site, moved)
                inputs = [*inputs, moved.before]
                outputs = [*outputs, moved.after]
            self._log.emit(self._log.replayed(site), constants, inputs, outputs)

    def _site_of_draw(self, site: LoggedSite, states: States) -> LoggedSite:
        """Return the site of a captured op that draws. Only that of a generator's first draw says how it was seeded."""
        is_first_draw = states.before is not states.after
        return states.site if is_first_draw else self._log.vary(site, random=True)


def _generator_uses(capture: Capture) -> list[_GeneratorUse]:
    """Return each generator that the graph draws from."""
    # Whether a custom op draws cannot be seen, so those count only if nothing else draws.
    certain_draws = [(site, generator) for site, generator in capture.draws if site.op.startswith(("aten.", GRAPH))]
    uses: dict[int, _GeneratorUse] = {}
    for site, generator in certain_draws or capture.draws:
        key = internals.generator_id(generator) if generator else 0
        if key not in uses:
            uses[key] = _GeneratorUse(generator, [])
        uses[key].sites.append(site)
    return list(uses.values())
