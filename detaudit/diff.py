"""Saves one run of a program, and compares runs that were saved."""

import secrets
import sys
from dataclasses import replace
from pathlib import Path

from detaudit.audit import describe
from detaudit.causes.origin import Symptom
from detaudit.causes.wording import short
from detaudit.compare.comparison import compare
from detaudit.diagnose.diagnosis import Diagnosis, device_type
from detaudit.diagnose.runner import Round
from detaudit.diagnose.search import guesses
from detaudit.errors import RunError, UsageError
from detaudit.findings import coverage, figures
from detaudit.findings.drafts import Draft, drafts
from detaudit.gate.verdict import why_no_pass
from detaudit.report.model import Change, Failure, Report, Verdict
from detaudit.scratch import scratch_folder
from detaudit.spec.model import Spec
from detaudit.trace.plan import Depth, Plan
from detaudit.trace.reader import DAMAGE, open_run
from detaudit.trace.recording import Recorded, Recording, open_recording
from detaudit.workloads.script import ScriptWorkload


def record(spec: Spec, folder: Path, *, node: str | None, portable: bool, overwrite: bool) -> None:
    """If the program fails, what was recorded up to there stays in `folder`."""
    recorded = Recorded(folder, spec.script or (), node, portable)
    with scratch_folder() as scratch:
        workload = ScriptWorkload(spec, scratch, node, _notice)
        recorded.begin(overwrite)
        plan = replace(workload.plan, folder=str(folder.absolute()), store=str(scratch), portable=portable)
        try:
            # Two recordings must fill unwritten memory differently, or a read of it would not show.
            workload.run(replace(plan, filler=1 + secrets.randbelow(2**31)))
        finally:
            for remark in workload.footprint.remarks():
                _notice(remark)
    if not any(trace.has_events() for trace in open_run(folder).values()):
        raise RunError(
            "nothing was recorded: the program ran no torch code, or its Python was started with -I, -E or -S"
        )
    recorded.finish()


def _notice(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def diff(first: Path, second: Path) -> Report:
    recordings = open_recording(first), open_recording(second)
    if recordings[0].portable != recordings[1].portable:
        raise UsageError("only one of the recordings was made with --portable; record both with it, or neither")
    try:
        return _compare(*recordings)
    except DAMAGE:
        raise UsageError(f"a trace in {first} or {second} is damaged; record it again") from None


def _compare(first: Recording, second: Recording) -> Report:
    plan = Plan(depth=Depth.OPS, script=True)
    round = Round(plan, first.folder, [compare(first.folder, second.folder, plan)])
    before, after = (
        {"command": recording.command, **coverage.environment(round, run)}
        for run, recording in enumerate((first, second))
    )
    on_cpu = {environment["device"] == "cpu" for environment in (before, after) if "device" in environment}
    if len(on_cpu) > 1 and not first.portable:
        raise UsageError(
            f"{first.folder} ran on {before['device']} and {second.folder} on {after['device']}, "
            "whose fingerprints differ; record both with --portable"
        )
    changes = [
        Change(name=n, first=before.get(n), second=after.get(n))
        for n in before | after
        if before.get(n) != after.get(n)
    ]

    diagnosis = Diagnosis(*figures.layer_table(round))
    diagnosis.drafts = drafts(guesses(round.origins), list(round.notes("seeded")), device_type(round), explained=False)
    diagnosis.drafts = [_reworded(draft, first, second) for draft in diagnosis.drafts]
    steps = [max((end.get("steps", 0) for end in coverage.summaries(round, run)), default=0) for run in (0, 1)]
    if 0 < min(steps) < max(steps):
        diagnosis.remarks.append(f"{first.folder} made {steps[0]} steps and {second.folder} made {steps[1]}")
        if diagnosis.first_step is not None and diagnosis.first_step >= min(steps):
            diagnosis = Diagnosis([], None, remarks=[f"{diagnosis.remarks[0]}; the steps that both made are identical"])
    unfinished = [f"{each.folder} is of a run that did not finish" for each in (first, second) if not each.finished]
    remarks = [f"{text}; it was compared as far as it goes" for text in unfinished]
    if round.differs:
        remarks.append(
            "saved runs cannot be repeated, so origins behind the first may be hidden; `detaudit script` finds them"
        )
    report = replace(
        describe(round, diagnosis, fresh=True, remarks=remarks),
        name=f"{first.folder} and {second.folder}",
        changes=tuple(changes),
    )
    reason = why_no_pass(round) or (unfinished and f"the runs agree as far as both go, but {unfinished[0]}")
    if reason and not round.differs:
        return replace(report, verdict=Verdict.INCONCLUSIVE, failure=Failure(message=reason))
    return report


def _reworded(draft: Draft, first: Recording, second: Recording) -> Draft:
    """Between recordings the code itself may have changed, which is likelier than anything that varies."""
    finding, origin = draft.finding, draft.suspects[0].origin
    if origin.only_in_first is not None:
        has, lacks = (first, second) if origin.only_in_first else (second, first)
        finding = replace(
            finding, headline=f"`{short(origin.site.op)}` on this line ran in {has.folder}, but not in {lacks.folder}"
        )
    if origin.symptom in (Symptom.PARTING, Symptom.RESEEDED, Symptom.CONSTANT, Symptom.ENTRY):
        finding = replace(
            finding, why="The code or its arguments changed, or this follows something that varies.", fix=None
        )
    return replace(draft, finding=finding)
