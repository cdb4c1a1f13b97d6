"""Works out the steps and phases of a program that does not announce them."""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from detaudit.record.disk.watch import Watch
from detaudit.record.journal import Journal, Lane
from detaudit.record.names import Names
from detaudit.record.patching import transparent, wrap
from detaudit.record.results import Results
from detaudit.report.model import Phase
from detaudit.trace.events import STOPPED

WAIT_FOR_RANKS_S = 20.0
_OPTIMIZERS = sys.modules[torch.optim.Optimizer.__module__].__file__


class Steps:
    def __init__(
        self,
        journal: Journal,
        results: Results,
        names: Names,
        finish: Callable[..., None],
    ) -> None:
        self._journal, self._results, self._names, self._finish = journal, results, names, finish
        self._script = journal.plan.script
        self._has_optimizer = self._has_parameters = False

    def install(self, undo: ExitStack) -> None:
        undo.callback(register_optimizer_step_pre_hook(self._before_update).remove)
        undo.callback(register_optimizer_step_post_hook(self._after_update).remove)
        wrap(undo, torch.optim.Optimizer, "__init__", self._optimizer_built)

    def after_forward(self, model: torch.nn.Module) -> None:
        _forget_failed_updates(self._journal.lane())
        if self._ends_step("forward"):
            # A loss or a transform is a module too, but no step of the model.
            has_parameters = next(model.parameters(), None) is not None
            self._has_parameters |= has_parameters
            if has_parameters or not self._has_parameters:
                self._end_step()

    def after_backward(self) -> None:
        _forget_failed_updates(self._journal.lane())
        if self._ends_step("backward"):
            self._end_step()

    def _ends_step(self, event: str) -> bool:
        default = "optimizer" if self._has_optimizer else "backward"
        return self._script and (self._journal.plan.step_on or default) == event

    @transparent
    def _optimizer_built(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._has_optimizer = True
        original(*args, **kwargs)

    def _before_update(self, *_: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            lane = self._journal.lane()
            lane.optimizing += 1
            lane.phase = Phase.OPTIMIZER

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        lane = self._journal.lane()
        if lane.optimizing > 1:
            _forget_failed_updates(lane)
        lane.optimizing = max(0, lane.optimizing - 1)
        if self._journal.plan.find_models and not lane.optimizing and not lane.backward:
            updated = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
            named = self._names.by_leaf([(parameter, parameter) for parameter in updated])
            lane.phase = Phase.OPTIMIZER
            self._results.record("parameter", named, lane, sys._getframe())
            if self._script:
                lane.phase = Phase.DATA
            if self._ends_step("optimizer"):
                self._end_step()

    def _end_step(self) -> None:
        journal = self._journal
        if not journal.open:
            return
        journal.set_step(journal.step + 1)
        if journal.step == 1 and Watch.current:
            Watch.current.first_step_ended()
        if journal.plan.steps is not None and journal.step >= journal.plan.steps:
            self._finish(stopped=True)
            self._wait_for_other_ranks()
            if Watch.current:
                Watch.current.stop()
            raise SystemExit(0)

    def _wait_for_other_ranks(self) -> None:
        """Leaving early would break the last collective of a slower rank."""
        folder = Path(self._journal.plan.folder)
        (folder / f"{self._journal.process}{STOPPED}").touch()
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        ranks = torch.distributed.get_world_size() if distributed else 1
        deadline = time.monotonic() + WAIT_FOR_RANKS_S
        while len(list(folder.glob(f"*{STOPPED}"))) < ranks and time.monotonic() < deadline:
            time.sleep(0.02)


def _forget_failed_updates(lane: Lane) -> None:
    """torch calls no hook after a `step()` that raised, so the stack tells how many are still in progress."""
    if lane.optimizing:
        frame: FrameType | None = sys._getframe(1)
        depth = 0
        while frame is not None:
            depth += frame.f_code.co_filename == _OPTIMIZERS and "wrapper" in frame.f_code.co_name
            frame = frame.f_back
        lane.optimizing = min(lane.optimizing, depth)
