"""The Python API, which audits a model or a function in the caller's process, as in a notebook or a test."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from detaudit.diagnose.progress import Silent
from detaudit.diagnose.runner import Runner
from detaudit.errors import UsageError
from detaudit.new_interpreters import with_new_interpreters
from detaudit.report import model
from detaudit.report.model import Verdict
from detaudit.report.public import Report, public_report
from detaudit.report.wording import overall_verdict
from detaudit.scratch import scratch_folder
from detaudit.spec.load import live_specs
from detaudit.spec.model import Spec
from detaudit.spec.rules import misfit
from detaudit.suite import audit_spec, deadline_of, name_of, options_of, runs_of
from detaudit.trace.sides import Variant
from detaudit.workloads.live import LiveWorkload
from detaudit.workloads.subjects import Subject, port_of, subjects_of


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
    # A spec holds only plain data, so live objects are taken out of the options.
    objective = {"targets": options.pop("targets", None), "loss": None}
    if callable(options.get("loss")):
        objective["loss"] = options.pop("loss")
    port = _port_in(options)
    specs = live_specs(options) if port is None else [_spec_for_port(port, options)]
    args, kwargs = _arguments_of(inputs)
    function = getattr(target, "func", target)
    name = getattr(function, "__name__", type(target).__name__)

    started = time.monotonic()
    reports = []
    for spec in specs:
        for subject in subjects_of(target, args, kwargs, spec.variant):
            workload = _workload(subject, spec, port, objective)
            reports.append(_audit_live(workload, spec, name, deadline_of(spec, started), fresh=fresh))
    worst = overall_verdict(reports)
    return public_report(next(report for report in reports if report.verdict is worst))


def assert_identical(target: Callable[..., Any], inputs: object = (), /, **options: Any) -> Report:
    """As `run`, but raise AssertionError, with the findings as its message, unless the audit passes."""
    __tracebackhide__ = True
    report = run(target, inputs, **options)
    if report.verdict.exit_status:
        raise AssertionError(str(report))
    return report


def _port_in(options: Mapping[str, Any]) -> torch.nn.Module | None:
    """Return the port, if `vary` is one. A port is a second implementation of the model, to compare with the first."""
    vary = options.get("vary")
    if isinstance(vary, torch.nn.Module):
        return vary
    if callable(vary):
        raise UsageError("vary: a port must be a torch.nn.Module; wrap the function in one")
    return None


def _spec_for_port(port: torch.nn.Module, options: dict[str, Any]) -> Spec:
    spec = live_specs(options | {"vary": None})[0]
    for key in options:
        if reason := misfit(key, options | {"vary": True}):
            raise UsageError(f"{key}: {reason}")
    return spec.model_copy(update={"variant": Variant(text=f"model={type(port).__name__}", key="model")})


def _arguments_of(inputs: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Return the positional and the keyword arguments that `inputs` stands for."""
    if isinstance(inputs, Mapping):
        return (), inputs
    # The test is for the exact type, since a named tuple such as a PackedSequence is one input.
    if type(inputs) in (list, tuple):
        return inputs, {}
    return [inputs], {}


def _workload(subject: Subject, spec: Spec, port: torch.nn.Module | None, objective: dict[str, Any]) -> LiveWorkload:
    keys = spec.model_dump(mode="json")
    if subject.loop and not spec.loop:
        keys["loop"] = subject.loop
    if port is None:
        port = port_of(spec.variant, keys)
    return LiveWorkload(subject.target, subject.args, subject.kwargs, keys, port, **objective)


def _audit_live(workload: LiveWorkload, spec: Spec, name: str, deadline: float, *, fresh: bool | None) -> model.Report:
    options = replace(options_of(spec, Path()), name=name_of(spec, name))
    with scratch_folder() as scratch:
        runner = Runner(workload, scratch, runs_of(spec), Silent(), deadline)
        report = audit_spec(spec, runner, options)
        if spec.variant:
            return report
        report = with_new_interpreters(report, workload, runner, options, scratch, wanted=fresh)
    if report.verdict is Verdict.INCONCLUSIVE and workload.raised:
        raise workload.raised
    return report
