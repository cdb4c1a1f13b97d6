"""Audits from Python, for notebooks and tests."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from detaudit.audit import audit
from detaudit.diagnose.progress import Silent
from detaudit.diagnose.runner import Runner
from detaudit.errors import UsageError
from detaudit.report.model import Report, Verdict
from detaudit.report.terminal import as_text
from detaudit.scratch import scratch_folder
from detaudit.spec.load import live_spec
from detaudit.suite import MODEL_RUNS, deadline_of, options_of
from detaudit.workloads.live import LiveWorkload


def run(target: Callable[..., Any], inputs: object = (), /, **options: Any) -> Report:
    """Audit a model or any callable in this process, and leave it as it was found.

    `inputs` is one input, a list or tuple of positional inputs, or a dict of keyword inputs.
    `options` are keys of the spec, such as `runs`, `loop`, `atol` or `allow`. `targets` may be a
    tensor, and `loss` a function. An exception from the audited code is raised again.
    """
    if not callable(target):
        raise UsageError(f"expected a torch.nn.Module or a function, got {type(target).__name__}")
    objective = {
        "targets": options.pop("targets", None),
        "loss": options.pop("loss") if callable(options.get("loss")) else None,
    }
    spec = live_spec(options)
    positional: Any = inputs if type(inputs) in (list, tuple) else [inputs]  # a PackedSequence is one input
    args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (positional, {})
    workload = LiveWorkload(target, args, kwargs, spec.model_dump(mode="json"), **objective)
    name = getattr(getattr(target, "func", target), "__name__", type(target).__name__)
    settings = replace(options_of(spec, Path()), name=spec.name or name)
    with scratch_folder() as scratch:
        runner = Runner(workload, scratch, spec.runs or MODEL_RUNS, Silent(), deadline_of(spec, time.monotonic()))
        report = audit(runner, settings)
    if report.verdict is Verdict.INCONCLUSIVE and workload.raised:
        raise workload.raised
    return report


def assert_identical(target: Callable[..., Any], inputs: object = (), /, **options: Any) -> Report:
    """As `run`, but raise AssertionError, with the findings as its message, unless the audit passes."""
    __tracebackhide__ = True
    report = run(target, inputs, **options)
    if report.verdict.exit_status:
        raise AssertionError(as_text(report))
    return report
