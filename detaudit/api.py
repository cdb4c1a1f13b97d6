"""The Python API, which audits a model or a function in the caller's process, as in a notebook or a test."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from detaudit.diagnose.progress import Silent
from detaudit.diagnose.runner import Runner
from detaudit.errors import UsageError
from detaudit.new_interpreters import with_new_interpreters
from detaudit.report.model import Report, Verdict
from detaudit.report.terminal import as_text
from detaudit.report.wording import overall_verdict
from detaudit.scratch import scratch_folder
from detaudit.spec.load import live_specs
from detaudit.spec.rules import misfit
from detaudit.suite import audit_spec, deadline_of, name_of, options_of, runs_of
from detaudit.trace.sides import Variant
from detaudit.workloads.live import LiveWorkload
from detaudit.workloads.subjects import port_of, subjects_of


def run(target: Callable[..., Any], inputs: object = (), /, **options: Any) -> Report:
    """Audit a model or any callable in this process, and leave it as it was found.

    `inputs` is one input, a list or tuple of positional inputs, or a dict of keyword inputs.
    `options` are keys of the spec, such as `runs`, `loop`, `atol` or `allow`. `targets` may be a
    tensor, and `loss` a function. An exception from the audited code is raised again.
    If the target can be imported, it is also run in new interpreters; `fresh=False` leaves that out.
    `vary` may also be another module, a port. Of several variants, the worst report is returned.
    """
    if not callable(target):
        raise UsageError(f"expected a torch.nn.Module or a function, got {type(target).__name__}")
    fresh = options.pop("fresh", None)
    if fresh not in (None, True, False):
        raise UsageError(f"fresh: expected True or False, got {fresh!r}")
    objective = {
        "targets": options.pop("targets", None),
        "loss": options.pop("loss") if callable(options.get("loss")) else None,
    }
    # A port is a second implementation of the model, with which the first is compared.
    port = options["vary"] if isinstance(options.get("vary"), torch.nn.Module) else None
    if port is None and callable(options.get("vary")):
        raise UsageError("vary: a port must be a torch.nn.Module; wrap the function in one")
    specs = live_specs(options | {"vary": None} if port is not None else options)
    if port is not None:
        for key in options:
            if reason := misfit(key, options | {"vary": True}):
                raise UsageError(f"{key}: {reason}")
        specs = [specs[0].model_copy(update={"variant": Variant(text=f"model={type(port).__name__}", key="model")})]
    # The test is for the exact type, since a named tuple such as a PackedSequence is one input.
    positional: Any = inputs if type(inputs) in (list, tuple) else [inputs]
    args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (positional, {})
    name, started = getattr(getattr(target, "func", target), "__name__", type(target).__name__), time.monotonic()
    reports = []
    for spec in specs:
        for subject in subjects_of(target, args, kwargs, spec.variant):
            keys = spec.model_dump(mode="json") | ({"loop": subject.loop} if subject.loop and not spec.loop else {})
            other = port if port is not None else port_of(spec.variant, keys)
            workload = LiveWorkload(subject.target, subject.args, subject.kwargs, keys, other, **objective)
            settings = replace(options_of(spec, Path()), name=name_of(spec, name))
            with scratch_folder() as scratch:
                runner = Runner(workload, scratch, runs_of(spec), Silent(), deadline_of(spec, started))
                report = audit_spec(spec, runner, settings, scratch)
                if not spec.variant:
                    report = with_new_interpreters(report, workload, runner, settings, scratch, wanted=fresh)
                reports.append(report)
            if reports[-1].verdict is Verdict.INCONCLUSIVE and workload.raised and not spec.variant:
                raise workload.raised
    return next(report for report in reports if report.verdict is overall_verdict(reports))


def assert_identical(target: Callable[..., Any], inputs: object = (), /, **options: Any) -> Report:
    """As `run`, but raise AssertionError, with the findings as its message, unless the audit passes."""
    __tracebackhide__ = True
    report = run(target, inputs, **options)
    if report.verdict.exit_status:
        raise AssertionError(as_text(report))
    return report
