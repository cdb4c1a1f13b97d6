"""Compares two runs that were saved."""

from dataclasses import replace
from pathlib import Path

from detaudit.causes.origin import Symptom
from detaudit.causes.pattern import short
from detaudit.compare.round import Round
from detaudit.compare.traces import compare
from detaudit.diagnose.describe import describe
from detaudit.diagnose.diagnosis import Diagnosis
from detaudit.errors import UsageError
from detaudit.findings import coverage, figures
from detaudit.findings.coverage import device_type
from detaudit.findings.drafts import Draft, drafts_of
from detaudit.findings.gaps import why_no_pass
from detaudit.findings.suspects import guesses
from detaudit.gate.verdict import verdict_of
from detaudit.report.model import Change, Failure, Report
from detaudit.trace.notes import FirstSeeding, Notes
from detaudit.trace.plan import Depth, Plan, RecordRun, Setup, WorkloadKind
from detaudit.trace.reader import DAMAGE
from detaudit.trace.recording import Recording, open_recording


def diff(first: Path, second: Path) -> Report:
    recordings = open_recording(first), open_recording(second)
    if recordings[0].portable != recordings[1].portable:
        raise UsageError("only one of the recordings was made with --portable; record both with it, or neither")
    try:
        return _compare(*recordings)
    except DAMAGE:
        raise UsageError(f"a trace in {first} or {second} is damaged; record it again") from None


def _compare(first: Recording, second: Recording) -> Report:
    plan = Plan(setup=Setup(workload=WorkloadKind.SCRIPT), kind=RecordRun(), depth=Depth.OPS)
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
    notes = Notes()
    notes.add(round.notes(FirstSeeding))
    drafts = drafts_of(guesses(round.origins), notes, device_type(round), explained=False)
    diagnosis.drafts = [_reworded(draft, first, second) for draft in drafts]
    diagnosis.layers = figures.only_named_origins(diagnosis.layers, drafts)
    steps = [max((end.steps for end in round.main.ends((run,))), default=0) for run in (0, 1)]
    if 0 < min(steps) < max(steps):
        diagnosis.remarks.append(f"{first.folder} made {steps[0]} steps and {second.folder} made {steps[1]}")
        if diagnosis.first_step is not None and diagnosis.first_step >= min(steps):
            diagnosis = Diagnosis([], None, remarks=[f"{diagnosis.remarks[0]}; the steps that both made are identical"])
    unfinished = [f"{each.folder} is of a run that did not finish" for each in (first, second) if not each.finished]
    remarks = [f"{text}; it was compared as far as it goes" for text in unfinished]
    if first.folder.samefile(second.folder):
        remarks.append("both are the same recording, so they could not have differed")
    if round.differs:
        remarks.append(
            "saved runs cannot be repeated, so origins behind the first may be hidden; `detaudit script` finds them"
        )
    gap = why_no_pass(round) or (f"the runs agree as far as both go, but {unfinished[0]}" if unfinished else None)
    verdict = verdict_of(differs=round.differs, excused=False, complete=not gap)
    findings = [draft.finding for draft in diagnosis.drafts]
    return replace(
        describe(round, diagnosis, verdict, findings, fresh=True, remarks=remarks),
        name=f"{first.folder} and {second.folder}",
        changes=tuple(changes),
        failure=Failure(message=gap) if gap and not round.differs else None,
    )


def _reworded(draft: Draft, first: Recording, second: Recording) -> Draft:
    """Word a finding for two recordings, between which a change of the code is likelier than anything that varies."""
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
