"""Runs the audits that specs describe, each in a temporary folder of its own, and updates their baselines."""

import contextlib
import math
import shlex
import time
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from detaudit.audit import Options, audit
from detaudit.diagnose.progress import Progress
from detaudit.diagnose.runner import Runner
from detaudit.disk.supervisor import FilterInTheWay
from detaudit.errors import CannotReload, DetauditError, UsageError
from detaudit.files import check_path, shown_path
from detaudit.gate.baseline import check_update, read_baseline, write_baseline
from detaudit.gate.excuse import is_excused
from detaudit.gate.policy import Policy
from detaudit.gate.verdict import decide, no_answer
from detaudit.one_setup import OneSetup
from detaudit.report.model import Failure, Report, Unfinished, Verdict
from detaudit.scratch import scratch_folder
from detaudit.spec.model import Spec
from detaudit.terms import MODEL_RUNS, SCRIPT_RUNS, SIDE_RUNS, Tolerance
from detaudit.vary.two_setups import TwoSetups
from detaudit.workloads.audit_files import FilePolicy
from detaudit.workloads.model import ModelWorkload
from detaudit.workloads.script import ScriptWorkload
from detaudit.workloads.uploads import Uploads


def audit_all(
    specs: Sequence[Spec], progress: Progress, *, folder: Path, repro: Path | None, update_baseline: bool
) -> list[Report]:
    """Run each audit and return the reports, having checked all that can be checked before the first run.

    `folder` is that of the config file. File patterns in the allow list are relative to it.
    """
    _check_flags(specs, repro=repro, update_baseline=update_baseline)
    baselines_to_write = []
    if update_baseline:
        baselines_to_write = list(dict.fromkeys(spec.baseline for spec in specs if spec.baseline))
    for path in baselines_to_write:
        check_update(path)
    specs = _with_own_output_folders(specs)
    all_options = [options_of(spec, folder, repro, with_baseline=not update_baseline) for spec in specs]

    started = time.monotonic()
    reports: list[Report] = []
    for spec, options in zip(specs, all_options, strict=True):
        if any(report.unfinished is Unfinished.INTERRUPTED for report in reports):
            failure = Failure(message="it was not started, since an earlier audit was interrupted")
            reports.append(replace(no_answer(failure, name=options.name), unfinished=Unfinished.INTERRUPTED))
        else:
            options = replace(options, reports_on_interrupt=True)
            reports.append(_audit_for_command(spec, options, progress, deadline_of(spec, started)))
    for path in baselines_to_write:
        _update_baseline(path, specs, reports, progress)
    return reports


def _check_flags(specs: Sequence[Spec], *, repro: Path | None, update_baseline: bool) -> None:
    if update_baseline and not any(spec.baseline for spec in specs):
        raise UsageError("--update-baseline needs --baseline FILE, or `baseline` in the spec")
    if any(spec.quick for spec in specs) and (update_baseline or repro):
        flag = "--update-baseline" if update_baseline else "--repro"
        raise UsageError(f"{flag} needs origins that were proved, and --quick proves none; leave out one of them")
    if repro and any(spec.variant for spec in specs):
        raise UsageError("--repro is for a kernel that varies within one setup, and does not go with --vary")


def _with_own_output_folders(specs: Sequence[Spec]) -> list[Spec]:
    """Check the folders of `keep_outputs`. Audits that were given the same one get a numbered folder inside it."""
    folders = [spec.keep_outputs for spec in specs if spec.keep_outputs]
    for folder in folders:
        if folder.is_dir() and any(folder.iterdir()):
            raise UsageError(f"--keep-outputs {shown_path(str(folder))}: it is not empty; empty it, or choose another")
        check_path(folder / "run-1", "--keep-outputs")
    separated = []
    for number, spec in enumerate(specs, start=1):
        if spec.keep_outputs and folders.count(spec.keep_outputs) > 1:
            spec = spec.model_copy(update={"keep_outputs": spec.keep_outputs / f"audit-{number}"})
        separated.append(spec)
    return separated


def options_of(spec: Spec, folder: Path, repro: Path | None = None, *, with_baseline: bool = True) -> Options:
    """Return the audit's options. `with_baseline` is false when the baseline is to be rewritten, and not applied."""
    target = shown_path(spec.model) if spec.model else shlex.join(map(shown_path, spec.script or ()))
    name = name_of(spec, target)
    policy = Policy(allow=spec.allow, folder=folder, audit_name=name)
    if spec.baseline and with_baseline:
        policy = replace(policy, baseline=read_baseline(spec.baseline))
    elif spec.baseline:
        policy = replace(policy, updating=True)
    return Options(
        name=name,
        policy=policy,
        tolerance=_tolerance_of(spec),
        depth=spec.depth,
        max_rounds=spec.max_rounds,
        quick=spec.quick,
        forecast=spec.forecast,
        fix=spec.fix,
        repro=repro,
    )


def _tolerance_of(spec: Spec) -> Tolerance | None:
    if spec.atol is None and spec.rtol is None and spec.max_fraction is None:
        return None
    return Tolerance(atol=spec.atol or 0.0, rtol=spec.rtol or 0.0, max_fraction=spec.max_fraction or 0.0)


def runs_of(spec: Spec) -> int:
    if spec.runs:
        return spec.runs
    if spec.variant:
        return SIDE_RUNS
    return SCRIPT_RUNS if spec.script else MODEL_RUNS


def name_of(spec: Spec, target: str) -> str:
    """Return the audit's name. It includes the variant, so that a baseline keeps the audits of one spec apart."""
    name = spec.name or target
    if spec.variant:
        return f"{name} --vary {shlex.quote(spec.variant.text)}"
    return name


def deadline_of(spec: Spec, started: float) -> float:
    return started + (spec.budget or math.inf)


def audit_spec(spec: Spec, runner: Runner, options: Options) -> Report:
    """Run the kind of audit that the spec asks for: two setups against each other, or repeats of one."""
    if spec.variant:
        return audit(TwoSetups(runner, options, spec.variant, spec.script or ()))
    return audit(OneSetup(runner, options))


def _audit_for_command(
    spec: Spec, options: Options, progress: Progress, deadline: float, why_no_filter: str = ""
) -> Report:
    """Run one audit from the command line. Any error but a usage error becomes an inconclusive report.

    `why_no_filter`, if given, says why the kernel's system call filter must not be used to follow the program's files.
    """
    runs = runs_of(spec)
    files = FilePolicy(
        restores=spec.restore_files, limit=spec.keep_limit, outputs=spec.keep_outputs, why_no_filter=why_no_filter
    )
    workload = None
    try:
        with scratch_folder() as scratch:
            workload = _workload(spec, scratch, files, progress)
            with contextlib.closing(workload):
                runner = Runner(workload, scratch, runs, progress, deadline)
                report = _audit_afresh_if_needed(spec, workload, runner, options)
            report = _with_uploads(report, workload.uploads)
    except FilterInTheWay as reason:
        # The program does not work under the filter, so the audit starts again without it.
        return _audit_for_command(spec, options, progress, deadline, why_no_filter=str(reason))
    except BaseException as error:
        if isinstance(error, UsageError) or not isinstance(error, Exception):
            # These errors leave no report, so the remarks about the user's files are printed now.
            for remark in _remarks_on_files(workload):
                progress.notice(remark)
            raise
        report = no_answer(_failure(error), runs=runs, name=options.name)
    return _with_remarks(report, _remarks_on_files(workload))


def _workload(spec: Spec, scratch: Path, files: FilePolicy, progress: Progress) -> ModelWorkload | ScriptWorkload:
    if spec.script:
        return ScriptWorkload(spec, scratch, files, notice=progress.notice)
    return ModelWorkload(spec.model_dump(mode="json"), scratch, files, progress.notice, fresh=spec.fresh)


def _audit_afresh_if_needed(
    spec: Spec, workload: ModelWorkload | ScriptWorkload, runner: Runner, options: Options
) -> Report:
    """Run the audit, and start again with an interpreter for each run if the model's file cannot be reloaded."""
    try:
        return audit_spec(spec, runner, options)
    except CannotReload as reason:
        workload.fresh = True
        return _with_remarks(audit_spec(spec, runner, options), [f"each run had its own interpreter, since {reason}"])


def _with_uploads(report: Report, uploads: Uploads) -> Report:
    """Add the remarks on uploads. An upload that was stopped, in whichever run, makes the audit inconclusive."""
    if refusal := uploads.refusal():
        report = no_answer(Failure(message=refusal), runs=report.runs, name=report.name)
    return _with_remarks(report, uploads.remarks())


def _remarks_on_files(workload: ModelWorkload | ScriptWorkload | None) -> list[str]:
    return workload.audit_files.remarks() if workload else []


def _with_remarks(report: Report, remarks: Sequence[str]) -> Report:
    return replace(report, remarks=(*report.remarks, *remarks))


def _failure(error: Exception) -> Failure:
    if isinstance(error, DetauditError | OSError):
        return Failure(message=str(error))
    return Failure(message="detaudit itself failed; please report this", details=traceback.format_exc())


def _update_baseline(path: Path, specs: Sequence[Spec], reports: list[Report], progress: Progress) -> None:
    """Write a baseline from the reports of the specs that name it, and replace those reports by newly judged ones."""
    indices = [index for index, spec in enumerate(specs) if spec.baseline == path]
    own_reports = [reports[index] for index in indices]
    if any(report.verdict is Verdict.INCONCLUSIVE or report.unfinished for report in own_reports):
        progress.notice(f"{path} was left as it is, since an audit gave no answer")
        return
    write_baseline(path, own_reports)
    for index in indices:
        reports[index] = _judged_again(reports[index], path)


def _judged_again(report: Report, path: Path) -> Report:
    """Judge the report against the baseline that has just been written from it."""
    findings, _ = Policy(baseline=read_baseline(path), audit_name=report.name).apply(report.findings)
    remarks = [f"today's findings were written to {shown_path(str(path))}"]
    excused = is_excused(findings, tolerated=report.verdict is not Verdict.DIVERGED, explained=report.explained)
    if not excused:
        remarks.append("the audit will go on failing, since it was not shown that nothing else differs")
    differs = report.verdict in (Verdict.DIVERGED, Verdict.TOLERATED) or bool(report.results)
    verdict, _ = decide(differs=differs, excused=excused, gap=None, failure=report.failure, findings=findings)
    return _with_remarks(replace(report, verdict=verdict, findings=findings), remarks)
