"""Builds the parts of the recorder that need torch, connects them, and installs them for one run."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from types import FrameType
from typing import Protocol

import torch

from detaudit.features import CUDA, FEATURES, FORECAST, RECORDING, SIDES
from detaudit.record import internals
from detaudit.record.collectives.callbacks import Callbacks
from detaudit.record.collectives.recording import Collectives
from detaudit.record.compiled.calls import GraphCalls
from detaudit.record.compiled.inside import Inside
from detaudit.record.compiled.tuner_caches import HiddenTunerCaches
from detaudit.record.compiled.tuners import Tuners
from detaudit.record.device.streams import Streams
from detaudit.record.device.wait_calls import WaitCalls
from detaudit.record.finalizers import Finalizers
from detaudit.record.forecast.redirect import Patches, Redirect, cuda_on_cpu
from detaudit.record.frames import true_caller
from detaudit.record.intervene.arrays import fill_arrays
from detaudit.record.intervene.delays import Delays
from detaudit.record.intervene.pins import Pins
from detaudit.record.intervene.remedies import apply_remedies
from detaudit.record.intervene.set_order import hash_by_first_use
from detaudit.record.intervene.thread_saves import ThreadSaves
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.pace.depths import Depths
from detaudit.record.pace.stops import Stops
from detaudit.record.plain_paths import PlainPaths
from detaudit.record.process.process import Process
from detaudit.record.random.torch_generators import TorchGenerators
from detaudit.record.sides.parts import Part
from detaudit.record.sides.side import Side
from detaudit.record.store import Store
from detaudit.record.values.fingerprints import Fingerprints, digest, settled
from detaudit.record.values.host import same_bits
from detaudit.record.values.measurements import Measurements
from detaudit.record.values.reclaimed import is_reclaimed
from detaudit.record.watch import environment
from detaudit.record.watch.attribution import Attribution
from detaudit.record.watch.backward import Backward
from detaudit.record.watch.boundaries import Boundaries
from detaudit.record.watch.dispatch import MarkingMode, OpMode, approaching_frame
from detaudit.record.watch.functions import Functions
from detaudit.record.watch.graphs import Graphs
from detaudit.record.watch.loaders import Loaders
from detaudit.record.watch.modules import Modules
from detaudit.record.watch.names import Names
from detaudit.record.watch.ops import Ops
from detaudit.record.watch.placement import Placement
from detaudit.record.watch.races import Races
from detaudit.record.watch.reads import TensorReads
from detaudit.record.watch.results import Results
from detaudit.record.watch.steps import Steps
from detaudit.record.watch.unwritten_state import StateNames
from detaudit.tensors import contents
from detaudit.terms import Phase, Role
from detaudit.trace.notes import ChangedBits, End, Environment, Remark, SeveralStreams
from detaudit.trace.plan import ForecastRun, HoldKind, TrialRun
from detaudit.trace.sides import SideRun
from detaudit.trace.sites import Kind


class _Watch(Protocol):
    def install(self, undo: ExitStack) -> None: ...


class Recorder:
    """Records what torch does in one run.

    When detaudit runs a model in a loop of its own, that loop reports its steps and results here. The methods for that
    are described in `detaudit.workloads.child.watcher.Watcher`.
    """

    def __init__(self, process: Process) -> None:
        self._process = process
        log = self._log = process.log
        log.need(RECORDING)
        if log.plan.setup.forecast:
            log.need(FORECAST)
        if isinstance(log.plan.kind, SideRun):
            log.need(SIDES)
        log.frames.libraries += (torch.__path__[0] + "/",)
        store = Store(log.run.store)
        process.undo.callback(store.close)
        self._paths = PlainPaths()
        streams = self._streams = Streams(tracks=log.depth.records_ops)
        depths = self._depths = Depths(log, streams, self._mode)
        fingerprints = self._fingerprints = Fingerprints(log, streams)
        delays = Delays(log, streams, store, fingerprints)
        races = Races(log, streams, delays, fingerprints)
        self._measurements = Measurements(log, store, streams)
        pins = Pins(log, fingerprints, store, streams)
        results = self._results = Results(log, fingerprints, self._measurements, pins, streams, races)
        names = self._names = Names()
        boundaries, attribution = Boundaries(log, fingerprints, pins), Attribution(log, names)
        generators = TorchGenerators(log, process.seeds)
        reads = self._reads = TensorReads(log, fingerprints, attribution, pins, results, races)
        steps = self._steps = Steps(log, results, names, streams, generators, depths, Stops(log, process.finish))
        self._placement = Placement(log, attribution)
        collectives = self._collectives = Collectives(log, fingerprints, store, pins, streams, races)
        self._ops = Ops(
            log,
            fingerprints,
            store,
            pins,
            attribution,
            reads,
            generators,
            self._placement,
            streams,
            races,
            collectives.record,
        )
        self._modules = Modules(log, fingerprints, boundaries, self._measurements, results, names, self._after_forward)
        self._graphs = Graphs(log, streams, fingerprints, generators, races)
        inside = Inside(log, fingerprints, boundaries, names, streams, self._ops)
        state_names = StateNames(log, reads.unwritten)
        self._modules.before_model_call = state_names.before_call
        self._thread_saves = ThreadSaves(log, self._fingerprint)
        self._side: Side | None = None
        if isinstance(log.plan.kind, SideRun):
            self._side = Side(log, names, log.plan.kind, lambda: steps.has_optimizer)
            results.tell = self._side.result
            steps.listener = self._side.state
            self._modules.listener = self._side.calls.call
        self._parts: tuple[_Watch, ...] = (
            *filter(None, [self._side]),
            Finalizers(log),
            delays,
            steps,
            Loaders(log, depths, process.finish),
            reads,
            self._thread_saves,
            state_names,
            Callbacks(log, boundaries, collectives, self._mode),
            self._modules,
            Functions(log, boundaries, attribution, self._ops.opaque),
            GraphCalls(log, fingerprints, generators, streams, self._ops, inside),
            Tuners(log, store),
            HiddenTunerCaches(log),
            Backward(
                log,
                streams,
                fingerprints,
                boundaries,
                attribution,
                self._measurements,
                results,
                names,
                steps.after_backward,
                steps.optimized,
                self._paths,
            ),
            *([generators] if log.plan.follows_python or log.plan.holds else []),
        )
        self._spelling = environment.FlagSpelling()
        # These are the models that an audited function has called since the last `state_of`, by id.
        self._called: dict[int, torch.nn.Module] = {}
        self._facts: dict[str, str] = {}
        self._devices: list[torch.device] = []
        self._redirect: Redirect | None = None

    def install(self) -> None:
        undo, plan = self._process.undo, self._log.plan
        if plan.records_ops:
            self._streams.on_start.append(lambda backend: WaitCalls(self._streams, backend).install(undo))
        self._graphs.install(undo)
        self._collectives.install(undo)
        # This must come before calls for CUDA are redirected to the CPU.
        self._streams.install(undo)
        if plan.setup.forecast and not torch.cuda.is_available():
            self._redirect = undo.enter_context(cuda_on_cpu())
        if isinstance(plan.kind, ForecastRun):
            self._placement.install(undo.enter_context(Patches(self._redirect or Redirect())))
        if self._log.plan.has_hold(HoldKind.TENSOR_HASH):
            hash_by_first_use(undo, self._log)
        # A script's arrays are filled from its start, by `boot`, since it may never import torch.
        if not plan.is_script:
            fill_arrays(undo, self._log)
        if plan.provoke or plan.records_ops:
            self._paths.install(undo)
        for part in self._parts:
            part.install(undo)
        if plan.is_script:
            self._apply_remedies()
            self._modules.before_first_call = self._settle
        self._process.sum_up, self._process.on_fork = self._summed_up, self._forked
        self._process.saves.record, self._process.lines.digests.of_tensor = self._saving, self._fingerprint
        self._process.threads.watch = self._started
        self._process.signal_handlers.approaching_frame = approaching_frame
        self._depths.install(undo)

    @contextmanager
    def _started(self, thread: ThreadState) -> Iterator[None]:
        """Watch a thread that the program has started, for as long as it runs."""
        with (
            self._ops.attribution.marking(thread),
            nullcontext() if thread.depth.ignores_ops else self._mode(thread),
        ):
            yield

    @contextmanager
    def _mode(self, thread: ThreadState) -> Iterator[None]:
        """Keep a dispatch mode on for the calling thread."""
        mode = (MarkingMode if thread.marks else OpMode)(self._ops, thread, self._paths)
        internals.add_mode(mode)
        try:
            yield
        finally:
            internals.remove_mode(mode)

    def _forked(self) -> None:
        self._streams.forked()
        self._fingerprints.forked()
        self._results.forked()
        self._measurements.forked()
        self._collectives.forked()

    @contextmanager
    def _saving(self, value: object, thread: ThreadState, frame: FrameType, is_checkpoint: bool) -> Iterator[None]:
        """Record `value` as saved. The save itself runs inside this context."""
        # Pickling a tensor saves its whole storage; the tensor itself has been recorded.
        caller = true_caller(frame)
        if internals.compiling() or (caller and caller.f_code.co_filename == torch.storage.__file__):
            yield
            return
        with self._thread_saves.saving(value, thread, frame):
            self._results.of_saved(value, thread, frame, is_checkpoint)
            yield

    def _fingerprint(self, tensor: torch.Tensor) -> int:
        """Hash a tensor that a Python value holds, or return 0 while it may not be read."""
        if internals.compiling() or internals.faking() or internals.capturing() or is_reclaimed(tensor):
            return 0
        return digest(settled(self._fingerprints.in_order([tensor])))

    def _apply_remedies(self) -> None:
        if isinstance(trial := self._log.plan.kind, TrialRun):
            with self._log.thread().pause():
                apply_remedies(self._process.undo, trial.code)

    def _settle(self) -> None:
        """Apply a trial's remedies and note torch's flags. By its first forward pass, a script has set its own."""
        self._apply_remedies()
        self._log.note(Environment(environment=environment.describe(self._fingerprints.devices())))

    def _after_forward(self, model: torch.nn.Module) -> None:
        if self._log.plan.finds_models and not self._log.plan.is_script and not self._log.thread().pooled:
            self._called[id(model)] = model
        self._steps.after_forward(model)

    def state_of(self, models: Iterable[torch.nn.Module]) -> None:
        """Record as results the parameters and buffers of `models`, and of those that a function has just called."""
        whole = torch.nn.ModuleList([*models, *self._called.values()])
        self._called.clear()
        for role, named in ((Role.PARAMETER, whole.named_parameters()), (Role.BUFFER, whole.named_buffers())):
            with self._log.thread().pause():
                used = {
                    n: t
                    for n, t in named
                    if not torch.nn.parameter.is_lazy(t) and not self._reads.unwritten.has_fill(t)
                }
            self.result(role, used)

    def built_earlier(self, modules: Iterable[torch.nn.Module]) -> None:
        """Learn the parents of modules that were built before the run, and may be called in parts."""
        for module in modules:
            self._names.note_children(module)

    def loaded(self, device: torch.device) -> None:
        self._devices.append(device)
        self._process.on_loaded()

    def watch(self, model: torch.nn.Module, inputs: object, facts: Mapping[str, str]) -> None:
        self._facts.update(facts)
        self._names.name_model(model)
        self._names.inputs = {id(tensor): f"input{path}" for path, tensor in contents(inputs).tensors}
        self._apply_remedies()
        # The flags are read now, since the loop puts them back when it ends.
        self._facts = environment.describe(self._devices) | self._facts
        if self._side:
            self._side.begin()
        if self._log.depth.records_layers:
            thread = self._log.thread()
            state = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
            owners = tuple(name.rpartition(".")[0] for name, _ in state)
            with thread.pause():
                values = [self._fingerprints.of(tensor) for _, tensor in state]
            self._log.emit(self._log.site(Kind.STATE, "", Phase.SETUP, thread, None, names=owners), 0, values, [])

    def begin_step(self, step: int, last: bool) -> None:
        self._steps.begin(step)
        self._measurements.last_step = last
        self.set_phase(Phase.FORWARD)

    def wants_sample(self, part: Part) -> bool:
        return self._side is None or self._side.wants_sample(part)

    def note_unmatched_weights(self, weights: Iterable[str]) -> None:
        if self._side:
            self._side.record.unmatched_weights = tuple(weights)

    def set_phase(self, phase: Phase) -> None:
        self._log.thread().phase = phase

    def result(self, role: Role, value: object) -> None:
        self._results.of_value(role, value, self._log.thread(), None)

    def changed(self, role: Role, tensors: Iterable[tuple[str, torch.Tensor, torch.Tensor]]) -> None:
        tensors = list(tensors)
        with self._log.thread().pause(), self._streams.looking([now for _, now, _ in tensors]):
            named = [(name, now) for name, now, then in tensors if not same_bits(now, then)]
        self._results.record(role, named, self._log.thread(), None)

    def remark(self, text: str) -> None:
        self._log.note_once(Remark(text=text))
        if self._side:
            self._side.record.remarks.append(text)

    def _summed_up(self, end: End) -> End:
        """Write the last notes, and return `end` with all that is known of torch added."""
        end = self._depths.summed_up(end)
        if torch.cuda.is_initialized():
            self._log.needed += CUDA, FORECAST
        with self._log.thread().pause():
            lacks = [lack for feature in FEATURES if feature.always_named and (lack := feature.lack())]
        for text in (*lacks, *self._spelling.remarks()):
            self.remark(text)
        for op in sorted(self._paths.changed(site.op for site in self._log.sites if site.kind is Kind.OP)):
            self._log.note(ChangedBits(op=op))
        if self._redirect and self._redirect.count:
            self.remark("there is no GPU here, so the program's calls for CUDA were sent to the CPU")
        if self._streams.may_race and not (self._streams.tracks and end.in_depth is None):
            self._log.note(SeveralStreams())
        with self._log.thread().pause(), internals.syncs_allowed():
            self._streams.finish()
            self._measurements.catch_up()
            end = self._results.summed_up(end)
            if self._side:
                self._side.finish()
        started, devices = self._modules.first_call_at, self._fingerprints.devices()
        used = {"device": _names(devices)} if devices else {}
        return replace(
            end,
            environment=environment.describe(devices) | self._facts | used,
            inputs=tuple(name for name in self._names.inputs.values() if name in end.gradients),
            module_calls=self._modules.calls,
            repeats=self._ops.repeater.repeats,
            seconds=None if started is None else time.perf_counter() - started,
        )


def _names(devices: list[torch.device]) -> str:
    return ", ".join(sorted(map(str, devices)))
