"""Works out the steps and phases of a program that does not announce them.

By default, a script's step ends with an optimizer's update, or with a backward pass if it has built no optimizer.
"""

import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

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

_OPTIMIZERS = sys.modules[torch.optim.Optimizer.__module__].__file__


class Steps:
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
        self._log, self._results, self._names = log, results, names
        self._generators, self._depths, self._stops = generators, depths, stops
        self._script, self._streams = log.plan.is_script, streams
        self.has_optimizer = self._has_parameters = False
        # An update for which this returns true ends no step. Under `--vary`, it spots those that a GradScaler skips.
        self.is_skipped: Callable[[torch.optim.Optimizer], bool] = lambda _: False
        self._updating: dict[int, weakref.ref[torch.optim.Optimizer]] = {}

    def install(self, undo: ExitStack) -> None:
        undo.callback(register_optimizer_step_pre_hook(guarded(self._before_update)).remove)
        undo.callback(register_optimizer_step_post_hook(guarded(self._after_update)).remove)
        wrap(undo, torch.optim.Optimizer, "__init__", self._optimizer_built)

    def after_forward(self, model: torch.nn.Module) -> None:
        _forget_failed_updates(self._log.thread())
        if self._ends_step("forward"):
            # A loss or a transform is a module too, but no step of the model.
            has_parameters = next(model.parameters(), None) is not None
            self._has_parameters |= has_parameters
            if has_parameters or not self._has_parameters:
                self._end_step()

    def after_backward(self) -> None:
        _forget_failed_updates(self._log.thread())
        if self._ends_step("backward"):
            self._end_step()

    def optimized(self) -> list[torch.Tensor]:
        """Return the parameters of a script's optimizers that have made an update, and may make more."""
        optimizers = filter(None, (each() for each in list(self._updating.values())))
        return [p for each in optimizers for group in each.param_groups for p in group["params"]]

    def _ends_step(self, event: str) -> bool:
        default = "optimizer" if self.has_optimizer else "backward"
        return self._script and (self._log.plan.setup.step_on or default) == event

    @transparent
    def _optimizer_built(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self.has_optimizer = True
        pass_on(original, args, kwargs)

    def _before_update(self, *_: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            thread = self._log.thread()
            thread.optimizing += 1
            thread.phase = Phase.OPTIMIZER

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        thread = self._log.thread()
        if thread.optimizing > 1:
            _forget_failed_updates(thread)
        thread.optimizing = max(0, thread.optimizing - 1)
        if self._log.plan.finds_models and not thread.optimizing and not thread.backward:
            updated = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
            named = self._names.by_leaf([(parameter, parameter) for parameter in updated])
            thread.phase = Phase.OPTIMIZER
            self._results.record(Role.PARAMETER, named, thread, sys._getframe())
            if self._script:
                thread.phase, self._updating[id(optimizer)] = Phase.DATA, weakref.ref(optimizer)
            if self._ends_step("optimizer") and not self.is_skipped(optimizer):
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
        log, thread = self._log, self._log.thread()
        if step and thread.depth.is_shallow and self._streams.may_wait():
            self._generators.after_shallow_step(thread)
        log.set_step(step)
        if step == 1 and self._script and DiskWatch.current:
            DiskWatch.current.ending.first_step_ended()
        if step:
            self._stops.after(step)
            self._depths.begin_step()


def _forget_failed_updates(thread: ThreadState) -> None:
    """Count the updates in progress again, from the stack: torch calls no hook after a `step()` that raised."""
    if thread.optimizing:
        frame: FrameType | None = sys._getframe(1)
        depth = 0
        while frame is not None:
            depth += frame.f_code.co_filename == _OPTIMIZERS and "wrapper" in frame.f_code.co_name
            frame = frame.f_back
        thread.optimizing = min(thread.optimizing, depth)
