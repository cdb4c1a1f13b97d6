"""`detaudit diff`: compares two runs that `detaudit record` has saved.

Saved runs cannot be repeated, so nothing is held fixed. The findings are guesses from one comparison, with no proof.
"""

import shlex
from dataclasses import replace
from pathlib import Path

from detaudit.causes.origin import Symptom
from detaudit.causes.pattern import short
from detaudit.compare.comparison import Comparison
from detaudit.compare.round import Round
from detaudit.compare.traces import Outside, compare
from detaudit.diagnose.describe import describe
from detaudit.diagnose.diagnosis import Diagnosis
from detaudit.errors import UsageError
from detaudit.files import shown_path
from detaudit.findings import coverage
from detaudit.findings.drafts import Draft
from detaudit.findings.gaps import why_no_pass
from detaudit.gate.verdict import decide
from detaudit.report.model import Change, Failure, Report
from detaudit.trace.plan import Depth, Plan, RecordRun, Setup, WorkloadKind
from detaudit.trace.reader import DAMAGE
from detaudit.trace.recording import Recording, open_recording
from detaudit.trace.sites import user_frame
from detaudit.written.record import Written
from detaudit.written.stored import load_pair

# This takes the place of a differing line's text, since a recording holds only its hash.
_HASHED = ""


def diff(first: Path, second: Path) -> Report:
    """Compare the recordings in two folders, and return the report."""
    recordings = open_recording(first), open_recording(second)
    if recordings[0].portable != recordings[1].portable:
        raise UsageError("only one of the recordings was made with --portable; record both with it, or neither")
    try:
        return _compare(*recordings)
    except DAMAGE:
        raise UsageError(f"a trace in {first} or {second} is damaged; record it again") from None


def _compare(first: Recording, second: Recording) -> Report:
    alike = _depth(first) == _depth(second)
    # Recordings of different depths are compared by their results alone.
    plan = Plan(
        setup=Setup(workload=WorkloadKind.SCRIPT), kind=RecordRun(), depth=first.depth if alike else Depth.STEPS
    )
    comparison = _with_output(first, second, plan)
    round = Round(plan, first.folder, [comparison], first_ends=comparison.ends((0,)))
    before, after = (
        {"command": " ".join(recording.command), "depth": _depth(recording), **coverage.environment(round, run)}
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

    diagnosis = Diagnosis.of(round)
    diagnosis.guess(round)
    diagnosis.drafts = [_reworded(draft, first, second) if draft.suspects else draft for draft in diagnosis.drafts]
    steps = [max((end.steps for end in round.main.ends((run,))), default=0) for run in (0, 1)]
    if 0 < min(steps) < max(steps):
        diagnosis.remarks.append(f"{first.folder} made {steps[0]} steps and {second.folder} made {steps[1]}")
        # If the runs differ only after the shorter one has ended, there is no origin to name.
        if diagnosis.first_step is not None and diagnosis.first_step >= min(steps):
            diagnosis = Diagnosis([], None, remarks=[f"{diagnosis.remarks[0]}; the steps that both made are identical"])
    unfinished = [f"{each.folder} is of a run that did not finish" for each in (first, second) if not each.finished]
    remarks = [f"{text}; it was compared as far as it goes" for text in unfinished]
    if comparison.is_unsettled:
        remarks.append(f"to tell times from results in the output, record again with `--clock-from {first.folder}`")
    if first.folder.samefile(second.folder):
        remarks.append("both are the same recording, so they could not have differed")
    if round.differs and not alike:
        remarks.append("the depths of the recordings differ, and recording ops changes how some of them round")
    # `blur` is the first differing value, if the ops that lead to it were not recorded.
    if round.blur and diagnosis.first_step is not None:
        remarks += [*_generator(round), _closer(first, diagnosis.first_step)]
    elif round.differs:
        remarks.append(
            "saved runs cannot be repeated, so origins behind the first may be hidden; `detaudit script` finds them"
        )
    gap = why_no_pass(round) or (f"the runs agree as far as both go, but {unfinished[0]}" if unfinished else None)
    if doubtful := round.is_doubtful and alike:
        gap = f"values differ at step {diagnosis.first_step}, but only their ops tell whether the program uses them"
    lack = Failure(message=gap) if gap else None
    verdict, failure = decide(differs=round.differs and not doubtful, excused=False, gap=lack, failure=None)
    findings = [draft.finding for draft in diagnosis.drafts]
    hidden = [replace(each, first=_HASHED, second=_HASHED) for each in comparison.mismatches]
    return replace(
        describe(round, diagnosis, verdict, findings, hidden, fresh=True, remarks=remarks),
        name=f"{first.folder} and {second.folder}",
        changes=tuple(changes),
        failure=failure,
    )


def _with_output(first: Recording, second: Recording, plan: Plan) -> Comparison:
    """Compare the traces, together with what the runs printed and wrote if both recordings have that.

    An audit tells a timestamp from a result by replaying the clock, which saved runs cannot do. So output counts for
    certain only if both runs had the same clock, or up to where either first read it. A later difference is marked as
    one that may only be a time.
    """
    if not (first.written and second.written and first.finished and second.finished):
        return compare(first.folder, second.folder, plan)
    runs = load_pair(first.written, second.written)
    limits = [run.lines_before_clock for run in runs if run.lines_before_clock is not None]
    if first.clock == second.clock or not limits:
        return compare(first.folder, second.folder, plan, outside=Outside(*runs))
    names = [name for name in runs[0].files if all(name in r.files and r.files[name].is_before_clock for r in runs)]
    early = [Written(lines=run.lines[: min(limits)], files={name: run.files[name] for name in names}) for run in runs]
    is_equal = _texts(early[0]) == _texts(early[1]) and early[0].files == early[1].files
    outside = None if is_equal else Outside(early[0], early[1])
    return compare(first.folder, second.folder, plan, outside=outside or Outside(*runs, may_hold_times=True))


def _texts(written: Written) -> list[str]:
    return sorted(line.text for line in written.lines)


def _depth(recording: Recording) -> str:
    return f"ops from step {recording.ops_from}" if recording.ops_from else recording.depth.value


def _generator(round: Round) -> list[str]:
    """Return a remark on torch's generator, if its state differed no later than the results did."""
    event, step = round.main.generator, round.main.differences.first_step
    if event is None or step is None or event.step > step or (seeding := event.site.seeding) is None:
        return []
    frame = user_frame(seeding.stack)
    seeded = f"was last seeded at {shown_path(frame.file)}:{frame.line}" if frame else "was not seen to be seeded"
    return [f"torch's generator is in another state after step {event.step}; it {seeded}"]


def _closer(first: Recording, step: int) -> str:
    """Return a remark with the commands that would record the ops of this step."""
    program = shlex.join(first.command)
    program = program if first.command[0].endswith(".py") or first.command[0] == "-m" else f"-- {program}"
    start = f" --ops-from {step - 1}" if step > 1 and first.ops_from is None else ""
    return (
        f"to look closer, audit with `detaudit script --steps {step + 2} {program}`; or, if the two setups differ, "
        f"record each with `detaudit record --steps {step + 2}{start}` and compare those"
    )


def _reworded(draft: Draft, first: Recording, second: Recording) -> Draft:
    """Reword a finding for two recordings, where a change of the code is likelier than anything that varies."""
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
