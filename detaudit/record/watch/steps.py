"""Works out the steps and phases of a program that does not announce them.

By default, a script's step ends with an optimizer's update, or with a backward pass if it has built no optimizer.
"""

import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from detaudit.record.device.streams import Streams
from detaudit.record.disk.watch import DiskWatch
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.pace.depths import Depths
from detaudit.record.pace.stops import Stops
from detaudit.record.patching import guarded, pass_on, transparent, wrap
from detaudit.record.random.torch_generators import TorchGenerators
from detaudit.record.watch.names import Names
from detaudit.record.watch.results import Results
from detaudit.terms import Phase, Role

_OPTIMIZER_FILE = sys.modules[torch.optim.Optimizer.__module__].__file__


class UpdateListener(Protocol):
    """Is told of each update of an optimizer, unless that is nested in another update."""

    def before_update(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """Return other arguments for `step`, or None to keep these."""

    def after_update(self, optimizer: torch.optim.Optimizer) -> None: ...

    def is_skipped(self, optimizer: torch.optim.Optimizer) -> bool:
        """Return whether the update does nothing, and so ends no step."""


class Steps:
    """Ends steps, and records the parameters as results after each update."""

    def __init__(
        self,
        log: EventLog,
        results: Results,
        names: Names,
        streams: Streams,
        generators: TorchGenerators,
        depths: Depths,
        stops: Stops,
    ) -> None:
        self._log = log
        self._results = results
        self._names = names
        self._streams = streams
        self._generators = generators
        self._depths = depths
        self._stops = stops
        self._infers_steps = log.plan.infers_steps
        self.has_optimizer = False
        self._has_called_model_with_parameters = False
        self.listener: UpdateListener | None = None
        # These optimizers of a script, by id, have made an update.
        self._optimizers: dict[int, weakref.ref[torch.optim.Optimizer]] = {}

    def install(self, undo: ExitStack) -> None:
        undo.callback(register_optimizer_step_pre_hook(guarded(self._before_update)).remove)
        undo.callback(register_optimizer_step_post_hook(guarded(self._after_update)).remove)
        wrap(undo, torch.optim.Optimizer, "__init__", self._optimizer_built)

    def after_forward(self, model: torch.nn.Module) -> None:
        _forget_failed_updates(self._log.thread())
        if not self._ends_step("forward"):
            return
        # A loss or a transform is a module too, but no step of the model.
        has_parameters = next(model.parameters(), None) is not None
        if has_parameters:
            self._has_called_model_with_parameters = True
        if has_parameters or not self._has_called_model_with_parameters:
            self._end_step()

    def after_backward(self) -> None:
        _forget_failed_updates(self._log.thread())
        if self._ends_step("backward"):
            self._end_step()

    def optimized(self) -> list[torch.Tensor]:
        """Return the parameters of a script's optimizers that have made an update, and may make more."""
        parameters = []
        for reference in list(self._optimizers.values()):
            if optimizer := reference():
                parameters += _parameters_of(optimizer)
        return parameters

    def _ends_step(self, event: str) -> bool:
        """Return whether a step ends after this event, which is one of the choices of `step_on`."""
        default = "optimizer" if self.has_optimizer else "backward"
        last_event = self._log.plan.setup.step_on or default
        return self._infers_steps and event == last_event

    @transparent
    def _optimizer_built(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self.has_optimizer = True
        pass_on(original, args, kwargs)

    def _before_update(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if torch.compiler.is_dynamo_compiling():
            return None
        thread = self._log.thread()
        thread.optimizing += 1
        thread.phase = Phase.OPTIMIZER
        if self.listener and thread.optimizing == 1:
            return self.listener.before_update(optimizer, args, kwargs)
        return None

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        thread = self._log.thread()
        if thread.optimizing > 1:
            _forget_failed_updates(thread)
        if self.listener and thread.optimizing == 1:
            self.listener.after_update(optimizer)
        thread.optimizing = max(0, thread.optimizing - 1)
        # An optimizer may be stepped by another optimizer, or by a hook of a backward pass.
        is_nested = thread.optimizing or thread.backward
        if is_nested or not self._log.plan.finds_models:
            return
        updated = [parameter for parameter in _parameters_of(optimizer) if parameter.grad is not None]
        named = self._names.by_leaf(updated, updated)
        thread.phase = Phase.OPTIMIZER
        self._results.record(Role.PARAMETER, named, thread, sys._getframe())
        if self._infers_steps:
            thread.phase = Phase.DATA
            self._optimizers[id(optimizer)] = weakref.ref(optimizer)
        if self._ends_step("optimizer") and not (self.listener and self.listener.is_skipped(optimizer)):
            self._end_step()

    def _end_replayed_step(self, _: object) -> None:
        thread = self._log.thread()
        # Inside a module call or a backward pass, the graph is only a part of a step.
        if not (thread.modules or thread.backward):
            self._end_step()

    def _end_step(self) -> None:
        log = self._log
        if not log.open:
            return
        if capture := self._streams.capturing():
            capture.script.append(self._end_replayed_step)
            return
        self.begin(log.step + 1)

    def begin(self, step: int) -> None:
        """Go on to this step, unless the run is to end here."""
        if step == 0:
            self._log.set_step(step)
            return
        thread = self._log.thread()
        if thread.depth.is_shallow and self._streams.may_wait():
            self._generators.after_shallow_step(thread)
        self._log.set_step(step)
        if step == 1 and self._log.plan.owns_process and DiskWatch.current:
            DiskWatch.current.ending.first_step_ended()
        self._stops.after(step)
        self._depths.begin_step()


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    parameters = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


def _forget_failed_updates(thread: ThreadState) -> None:
    """Count the updates in progress again, from the stack: torch calls no hook after a `step()` that raised."""
    if not thread.optimizing:
        return
    updates = 0
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_filename == _OPTIMIZER_FILE and "wrapper" in frame.f_code.co_name:
            updates += 1
        frame = frame.f_back
    thread.optimizing = min(thread.optimizing, updates)
