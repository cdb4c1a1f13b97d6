"""Records what torch does in one run: a `Core`, and the plugins that the plan needs."""

import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace

import torch

from detaudit.features import RECORDING
from detaudit.record import internals
from detaudit.record.collectives.plugin import CollectivesPlugin
from detaudit.record.compiled.plugin import CompiledPlugin
from detaudit.record.core import Core
from detaudit.record.device.plugin import DevicePlugin
from detaudit.record.forecast.plugin import ForecastPlugin
from detaudit.record.intervene.plugin import HoldsPlugin
from detaudit.record.intervene.remedies import apply_remedies
from detaudit.record.plugins import CorePlugin, Plugins, ProcessPlugin
from detaudit.record.process.process import Process
from detaudit.record.random.plugin import TorchRandomPlugin
from detaudit.record.sides.parts import Part
from detaudit.record.sides.plugin import SidesPlugin
from detaudit.record.values.host import same_bits
from detaudit.record.watch import environment
from detaudit.record.watch.dispatch import approaching_frame
from detaudit.record.watch.plugin import PlainPathsPlugin, WatchPlugin
from detaudit.tensors import contents
from detaudit.terms import Phase, Role
from detaudit.trace.notes import End, Environment
from detaudit.trace.plan import TrialRun
from detaudit.trace.sites import Kind

# Plugins are installed in this order. Where two wrap one function, the later one's wrapper is the outer.
PLUGINS: tuple[type[CorePlugin], ...] = (
    CollectivesPlugin,
    # This must find the real `torch.cuda`, so it comes before the forecast redirects that to the CPU.
    DevicePlugin,
    ForecastPlugin,
    HoldsPlugin,
    PlainPathsPlugin,
    # The two sides meet inside the common hooks, where a backward pass has begun and its step has not yet ended.
    SidesPlugin,
    WatchPlugin,
    # This hides from Dynamo the modules and wrappers that exist by then, so it follows the plugins that make them.
    CompiledPlugin,
    TorchRandomPlugin,
)


class Recorder(ProcessPlugin):
    """Everything that needs torch. It joins the plugins of its process once torch is imported.

    When detaudit runs a model in a loop of its own, that loop reports its steps and results here. The methods for that
    are described in `detaudit.workloads.child.watcher.Watcher`.
    """

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self._log = process.log
        self._log.need(RECORDING)
        self._log.frames.libraries += (torch.__path__[0] + "/",)
        self._core = Core(process)
        self._plugins = Plugins(PLUGINS, self._core, self._log.plan)
        sides = self._plugins.find(SidesPlugin)
        self._side = sides.side if sides else None
        self._flag_spelling = environment.FlagSpelling()
        self._facts: dict[str, str] = {}
        self._devices: list[torch.device] = []

    def install(self, undo: ExitStack) -> None:
        core = self._core
        process = self.host
        self._plugins.install(undo)
        if self._log.plan.owns_process:
            self._apply_remedies()
            core.modules.before_first_call = self._before_first_forward
        process.plugins.add(self)
        process.digests.of_tensor = core.fingerprint_now
        process.threads.watch = core.watching_thread
        process.signal_handlers.approaching_frame = approaching_frame
        # The dispatch mode goes on last, so that it sees no op of the setting up.
        core.depths.install(undo)

    def forked(self) -> None:
        self._core.forked()
        self._plugins.forked()

    def finish(self, end: End) -> End:
        if self._log.loads_data or self.host.is_fork_server:
            return end
        core = self._core
        end = core.depths.summed_up(end)
        with self._log.thread().pause():
            lacks = environment.lacking_features()
        for text in (*lacks, *self._flag_spelling.remarks()):
            core.remark(text)
        self._plugins.write_notes(end)
        with self._log.thread().pause(), internals.syncs_allowed():
            end = core.finish(end)
            end = self._plugins.finish(end)
        return self._with_facts(end)

    def _with_facts(self, end: End) -> End:
        """Return `end` with the run's environment, counts and time."""
        core = self._core
        devices = core.fingerprints.devices()
        facts = environment.describe(devices) | self._facts
        if devices:
            facts["device"] = ", ".join(sorted(map(str, devices)))
        seconds = None
        if core.modules.first_call_at is not None:
            seconds = time.perf_counter() - core.modules.first_call_at
        return replace(
            end,
            environment=facts,
            inputs=tuple(name for name in core.names.inputs.values() if name in end.gradients),
            module_calls=core.modules.calls,
            repeats=core.ops.repeater.repeats,
            seconds=seconds,
        )

    def _apply_remedies(self) -> None:
        kind = self._log.plan.kind
        if isinstance(kind, TrialRun):
            with self._log.thread().pause():
                apply_remedies(self.host.undo, kind.code)

    def _before_first_forward(self) -> None:
        """Apply a trial's remedies again, and note torch's flags. By now a script has set its own."""
        self._apply_remedies()
        self._log.note(Environment(environment=environment.describe(self._core.fingerprints.devices())))

    # The methods from here on are called by detaudit's own loops.

    def built_earlier(self, modules: Iterable[torch.nn.Module]) -> None:
        """Learn the parents of modules that were built before the run, and may be called in parts."""
        for module in modules:
            self._core.names.note_children(module)

    def loaded(self, device: torch.device) -> None:
        self._devices.append(device)
        self.host.on_loaded()

    def watch(self, model: torch.nn.Module, inputs: object, facts: Mapping[str, str]) -> None:
        self._facts.update(facts)
        names = self._core.names
        names.name_model(model)
        names.inputs = {id(tensor): f"input{path}" for path, tensor in contents(inputs).tensors}
        self._apply_remedies()
        # The flags are read now, since the loop puts them back when it ends.
        self._facts = environment.describe(self._devices) | self._facts
        if self._side:
            self._side.begin()
        if self._log.depth.records_layers:
            self._record_first_state(model)

    def _record_first_state(self, model: torch.nn.Module) -> None:
        thread = self._log.thread()
        state = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        owners = tuple(name.rpartition(".")[0] for name, _ in state)
        with thread.pause():
            values = [self._core.fingerprints.of(tensor) for _, tensor in state]
        site = self._log.site(Kind.STATE, "", Phase.SETUP, thread, None, names=owners)
        self._log.emit(site, 0, values, [])

    def begin_step(self, step: int, last: bool) -> None:
        self._core.steps.begin(step)
        self._core.measurements.last_step = last
        self.set_phase(Phase.FORWARD)

    def wants_sample(self, part: Part) -> bool:
        return self._side is None or self._side.wants_sample(part)

    def note_unmatched_weights(self, weights: Iterable[str]) -> None:
        if self._side:
            self._side.record.unmatched_weights = tuple(weights)

    def set_phase(self, phase: Phase) -> None:
        self._log.thread().phase = phase

    def result(self, role: Role, value: object) -> None:
        self._core.results.of_value(role, value, self._log.thread(), None)

    def state_of(self, models: Iterable[torch.nn.Module]) -> None:
        """Record as results the parameters and buffers of `models`, and of those that a function has just called."""
        whole = torch.nn.ModuleList([*models, *self._core.called_models.values()])
        self._core.called_models.clear()
        for role, named in ((Role.PARAMETER, whole.named_parameters()), (Role.BUFFER, whole.named_buffers())):
            with self._log.thread().pause():
                written = {name: tensor for name, tensor in named if self._has_values(tensor)}
            self.result(role, written)

    def _has_values(self, tensor: torch.Tensor) -> bool:
        return not torch.nn.parameter.is_lazy(tensor) and not self._core.reads.unwritten.has_fill(tensor)

    def changed(self, role: Role, tensors: Iterable[tuple[str, torch.Tensor, torch.Tensor]]) -> None:
        tensors = list(tensors)
        with self._log.thread().pause(), self._core.streams.looking([now for _, now, _ in tensors]):
            named = [(name, now) for name, now, then in tensors if not same_bits(now, then)]
        self._core.results.record(role, named, self._log.thread(), None)

    def remark(self, text: str) -> None:
        self._core.remark(text)
