"""Runs a model or function that already exists in this process."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from detaudit.errors import MissingFeature, UsageError
from detaudit.record.recorder import Recorder
from detaudit.trace.plan import Depth, Plan, Run, Setup, WorkloadKind
from detaudit.trace.reader import raise_own_failure
from detaudit.workloads.child.job import perform_live
from detaudit.workloads.child.worker import record
from detaudit.workloads.failures import from_exception
from detaudit.workloads.snapshot import Snapshot
from detaudit.workloads.workload import IgnoresFiles


class LiveWorkload(IgnoresFiles):
    """A model or function in the caller's process. A snapshot restores its state after each run."""

    fresh = False
    leftover_state = (
        "the model, its inputs and the global generators were put back before each run; "
        "state kept anywhere else was not, so check whether the line depends on such state"
    )

    def __init__(
        self,
        target: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        spec: Mapping[str, Any],
        port: torch.nn.Module | None = None,
        **objective: Any,
    ) -> None:
        is_model = isinstance(target, torch.nn.Module)
        if not is_model and spec.get("loop"):
            raise UsageError("`loop` needs a torch.nn.Module; a function is called as it is")
        # A function is recorded op by op, since only its ops tell its own reads from those that a library makes.
        records_ops = not is_model and spec.get("depth") != "layers"
        kind = WorkloadKind.MODEL if is_model else WorkloadKind.FUNCTION
        depth = Depth.OPS if records_ops else Depth.LAYERS
        self.plan = Plan(setup=Setup(workload=kind, in_callers_process=True), depth=depth, provoke=records_ops)
        # This is the first exception that the audited code has raised.
        self.raised: BaseException | None = None
        self._target = target
        self._args = args
        self._kwargs = kwargs
        self._spec = spec
        self._objective = objective
        self._snapshot = Snapshot(target, tuple(args), tuple(kwargs.values()), tuple(objective.values()))
        self._port = port
        self._port_snapshot = Snapshot(port)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle without the snapshot, since another process takes one of its own."""
        return partial(LiveWorkload, **self._objective), (self._target, self._args, self._kwargs, self._spec)

    def run(self, run: Run, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Make one run. It occupies this thread, so `meanwhile` is never called."""
        try:
            record(run, partial(self.perform, run.plan))
        except MissingFeature:
            # This is no error of the audited code.
            raise
        except Exception as error:
            raise_own_failure(Path(run.folder))
            self.raised = self.raised or error
            raise from_exception(error) from None
        finally:
            self._port_snapshot.restore()
            self._snapshot.restore()

    def perform(self, plan: Plan, recorder: Recorder) -> None:
        """Call the target once. A function is run as the `step` of an empty model."""
        recorder.built_earlier(self._snapshot.modules)
        call = self._args, self._kwargs, self._spec
        if isinstance(self._target, torch.nn.Module):
            port = self._port if plan.setup.variant else None
            perform_live(self._target, *call, recorder, plan=plan, port=port, **self._objective)
            return

        def step(_: object, /, *args: Any, **kwargs: Any) -> object:
            returned = self._target(*args, **kwargs)
            recorder.state_of(self._snapshot.modules)
            return returned

        perform_live(torch.nn.Module(), *call, recorder, plan=plan, step=step)
