"""The parts of the recorder that need torch, and that several plugins share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from detaudit.record import internals
from detaudit.record.device.streams import Streams
from detaudit.record.intervene.delays import Delays
from detaudit.record.intervene.pins import Pins
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.pace.depths import Depths
from detaudit.record.pace.stops import Stops
from detaudit.record.plain_paths import PlainPaths
from detaudit.record.process.process import Process
from detaudit.record.random.torch_generators import TorchGenerators
from detaudit.record.store import Store
from detaudit.record.values.fingerprints import Fingerprints, digest, settled
from detaudit.record.values.measurements import Measurements
from detaudit.record.values.reclaimed import is_reclaimed
from detaudit.record.watch.attribution import Attribution
from detaudit.record.watch.boundaries import Boundaries
from detaudit.record.watch.dispatch import MarkingMode, OpMode
from detaudit.record.watch.graphs import Graphs
from detaudit.record.watch.modules import Modules
from detaudit.record.watch.names import Names
from detaudit.record.watch.ops import Ops
from detaudit.record.watch.placement import Placement
from detaudit.record.watch.races import Races
from detaudit.record.watch.reads import TensorReads
from detaudit.record.watch.results import Results
from detaudit.record.watch.steps import Steps
from detaudit.trace.notes import End, Remark


class Core:
    """Builds the shared parts and connects them. It hooks nothing: each part is installed by its subject's plugin."""

    def __init__(self, process: Process) -> None:
        log = process.log
        self.process = process
        self.log = log

        # These parts say what a tensor holds, and when it may be read.
        self.store = Store(log.run.store)
        process.undo.callback(self.store.close)
        self.streams = Streams(tracks=log.depth.records_ops)
        self.fingerprints = Fingerprints(log, self.streams)
        self.delays = Delays(log, self.streams, self.store, self.fingerprints)
        self.races = Races(log, self.streams, self.delays, self.fingerprints)
        self.measurements = Measurements(log, self.store, self.streams)
        self.pins = Pins(log, self.fingerprints, self.store, self.streams)

        # These say where the program is.
        self.names = Names()
        self.boundaries = Boundaries(log, self.fingerprints, self.pins)
        self.attribution = Attribution(log, self.names)
        self.placement = Placement(log, self.attribution)
        self.paths = PlainPaths()
        self.depths = Depths(log, self.streams, self.dispatch_mode)

        # These write the events.
        self.results = Results(log, self.fingerprints, self.measurements, self.pins, self.streams, self.races)
        self.generators = TorchGenerators(log, process.seeds)
        self.reads = TensorReads(log, self.fingerprints, self.attribution, self.pins, self.results, self.races)
        stops = Stops(log, process.finish)
        self.steps = Steps(log, self.results, self.names, self.streams, self.generators, self.depths, stops)
        self.ops = Ops(
            log,
            self.fingerprints,
            self.store,
            self.pins,
            self.attribution,
            self.reads,
            self.generators,
            self.placement,
            self.streams,
            self.races,
            self.measurements.differing,
        )
        if shadows := self.ops.shadows:
            self.results.listener = lambda site, named, _: shadows.result(site, [tensor for _, tensor in named])
        self.modules = Modules(
            log, self.fingerprints, self.boundaries, self.measurements, self.results, self.names, self._after_forward
        )
        self.graphs = Graphs(log, self.streams, self.fingerprints, self.generators, self.races)

        self.on_remark: Callable[[str], None] = lambda text: None
        # These are the models that an audited function has called since their state was last recorded, by id.
        self.called_models: dict[int, torch.nn.Module] = {}

    @contextmanager
    def dispatch_mode(self, thread: ThreadState) -> Iterator[None]:
        """Keep a dispatch mode on for the calling thread."""
        mode_class = MarkingMode if thread.marks else OpMode
        mode = mode_class(self.ops, thread, self.paths)
        internals.add_mode(mode)
        try:
            yield
        finally:
            internals.remove_mode(mode)

    @contextmanager
    def watching_thread(self, thread: ThreadState) -> Iterator[None]:
        """Watch a thread that the program has started, for as long as it runs."""
        mode = nullcontext() if thread.depth.ignores_ops else self.dispatch_mode(thread)
        with self.attribution.marking(thread), mode:
            yield

    def fingerprint_now(self, tensor: torch.Tensor) -> int:
        """Hash a tensor that a Python value holds, or return 0 while it may not be read."""
        if internals.compiling() or internals.faking() or internals.capturing() or is_reclaimed(tensor):
            return 0
        return digest(settled(self.fingerprints.in_order([tensor])))

    def remark(self, text: str) -> None:
        self.log.note_once(Remark(text=text))
        self.on_remark(text)

    def forked(self) -> None:
        self.streams.forked()
        self.fingerprints.forked()
        self.results.forked()
        self.measurements.forked()
        if self.ops.shadows:
            self.ops.shadows.forked()

    def finish(self, end: End) -> End:
        """Wait for the device, and record the values that were waiting for it."""
        self.streams.finish()
        self.measurements.finish()
        return self.results.summed_up(end)

    def _after_forward(self, model: torch.nn.Module) -> None:
        if self.log.plan.calls_function and not self.log.thread().pooled:
            self.called_models[id(model)] = model
        self.steps.after_forward(model)
