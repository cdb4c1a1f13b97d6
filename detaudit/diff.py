"""`detaudit diff`: compares two runs that `detaudit record` has saved.

Saved runs cannot be repeated, so nothing is held fixed. The findings are guesses from one comparison, with no proof.
"""

import shlex
from dataclasses import replace
from pathlib import Path

from detaudit.causes.origin import Symptom
from detaudit.causes.pattern import op_name
from detaudit.compare.comparison import Comparison
from detaudit.compare.round import Round
from detaudit.compare.traces import WrittenPair, compare
from detaudit.diagnose.describe import describe
from detaudit.diagnose.diagnosis import Diagnosis
from detaudit.errors import UsageError
from detaudit.files import shown_path
from detaudit.findings import coverage
from detaudit.findings.drafts import Draft
from detaudit.findings.gaps import why_no_pass
from detaudit.gate.verdict import decide
from detaudit.migrations.formats import DAMAGE
from detaudit.report.model import Change, Failure, Report
from detaudit.trace.plan import Depth, Plan, RecordRun, Setup, WorkloadKind
from detaudit.trace.recording import Recording, open_recording
from detaudit.trace.sites import user_frame
from detaudit.written.record import LeftFile, Written
from detaudit.written.stored import load_pair

# This takes the place of a differing line's text, since a recording holds only its hash.
_HASHED = ""


def diff(first: Path, second: Path) -> Report:
    """Compare the recordings in two folders, and return the report."""
    first_recording = open_recording(first)
    second_recording = open_recording(second)
    if first_recording.portable != second_recording.portable:
        raise UsageError("only one of the recordings was made with --portable; record both with it, or neither")
    try:
        return _compare(first_recording, second_recording)
    except DAMAGE:
        raise UsageError(f"a trace in {first} or {second} is damaged; record it again") from None


def _compare(first: Recording, second: Recording) -> Report:
    has_same_depth = _depth(first) == _depth(second)
    # Recordings of different depths are compared by their results alone.
    depth = first.depth if has_same_depth else Depth.STEPS
    plan = Plan(setup=Setup(workload=WorkloadKind.SCRIPT), kind=RecordRun(), depth=depth)
    comparison = _with_output(first, second, plan)
    round = Round(plan, first.folder, [comparison], first_ends=comparison.ends((0,)))
    changes = _changes(first, second, round)
    diagnosis = _diagnosis(first, second, round)
    remarks = _remarks(first, second, round, diagnosis.first_step)

    is_doubtful = round.is_doubtful and has_same_depth
    gap = why_no_pass(round)
    unfinished = _unfinished(first, second)
    if is_doubtful:
        gap = f"values differ at step {diagnosis.first_step}, but only their ops tell whether the program uses them"
    elif unfinished and not gap:
        gap = f"the runs agree as far as both go, but {unfinished[0]}"
    lack = Failure(message=gap) if gap else None
    verdict, failure = decide(differs=round.differs and not is_doubtful, excused=False, gap=lack, failure=None)

    findings = [draft.finding for draft in diagnosis.drafts]
    mismatches = [replace(mismatch, first=_HASHED, second=_HASHED) for mismatch in comparison.mismatches]
    report = describe(round, diagnosis, verdict, findings, mismatches, fresh=True, remarks=remarks)
    return replace(report, name=f"{first.folder} and {second.folder}", changes=changes, failure=failure)


def _changes(first: Recording, second: Recording, round: Round) -> tuple[Change, ...]:
    """Return what differs in the setups of the runs. Raises UsageError if that keeps them from being compared."""
    before = _setup(first, round, 0)
    after = _setup(second, round, 1)
    devices = [setup["device"] for setup in (before, after) if "device" in setup]
    is_one_on_cpu = len(devices) == 2 and devices.count("cpu") == 1
    if is_one_on_cpu and not first.portable:
        raise UsageError(
            f"{first.folder} ran on {before['device']} and {second.folder} on {after['device']}, "
            "whose fingerprints differ; record both with --portable"
        )
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    return tuple(Change(name=name, first=before.get(name), second=after.get(name)) for name in changed)


def _setup(recording: Recording, round: Round, run: int) -> dict[str, str]:
    return {"command": " ".join(recording.command), "depth": _depth(recording), **coverage.environment(round, run)}


def _diagnosis(first: Recording, second: Recording, round: Round) -> Diagnosis:
    """Guess the origins from the one comparison."""
    diagnosis = Diagnosis.of(round)
    diagnosis.guess(round)
    diagnosis.drafts = [_reworded(draft, first, second) for draft in diagnosis.drafts]
    steps = [_steps(round.main, run) for run in (0, 1)]
    if 0 < min(steps) < max(steps):
        diagnosis.remarks.append(f"{first.folder} made {steps[0]} steps and {second.folder} made {steps[1]}")
        # If the runs differ only after the shorter one has ended, there is no origin to name.
        if diagnosis.first_step is not None and diagnosis.first_step >= min(steps):
            return Diagnosis([], None, remarks=[f"{diagnosis.remarks[0]}; the steps that both made are identical"])
    return diagnosis


def _steps(comparison: Comparison, run: int) -> int:
    return max((end.steps for end in comparison.ends((run,))), default=0)


def _unfinished(*recordings: Recording) -> list[str]:
    """Return a sentence for each recording whose run did not finish."""
    folders = [recording.folder for recording in recordings if not recording.finished]
    return [f"{folder} is of a run that did not finish" for folder in folders]


def _remarks(first: Recording, second: Recording, round: Round, first_step: int | None) -> list[str]:
    """Return the remarks on what a comparison of these recordings cannot tell."""
    remarks = [f"{sentence}; it was compared as far as it goes" for sentence in _unfinished(first, second)]
    if round.main.is_unsettled:
        remarks.append(f"to tell times from results in the output, record again with `--clock-from {first.folder}`")
    if first.folder.samefile(second.folder):
        remarks.append("both are the same recording, so they could not have differed")
    if round.differs and _depth(first) != _depth(second):
        remarks.append("the depths of the recordings differ, and recording ops changes how some of them round")
    if round.first_unlocated and first_step is not None:
        remarks += _generator_remarks(round.main)
        remarks.append(_how_to_look_closer(first, first_step))
    elif round.differs:
        remarks.append(
            "saved runs cannot be repeated, so origins behind the first may be hidden; `detaudit script` finds them"
        )
    return remarks


def _with_output(first: Recording, second: Recording, plan: Plan) -> Comparison:
    """Compare the traces, together with what the runs printed and wrote if both recordings have that.

    An audit tells a timestamp from a result by replaying the clock, which saved runs cannot do. So output counts for
    certain only if both runs had the same clock, or up to where either first read it. A later difference is marked as
    one that may only be a time.
    """
    if not all(recording.written and recording.finished for recording in (first, second)):
        return compare(first.folder, second.folder, plan)
    written = WrittenPair(*load_pair(first.written, second.written))
    if first.clock != second.clock:
        written = _without_a_common_clock(written.first, written.second)
    return compare(first.folder, second.folder, plan, written=written)


def _without_a_common_clock(first: Written, second: Written) -> WrittenPair:
    """Return the output from before the clock was read if that differs, and else all of it."""
    limits = [run.lines_before_clock for run in (first, second) if run.lines_before_clock is not None]
    if not limits:
        return WrittenPair(first, second)
    second_names = _files_before_clock(second)
    names = [name for name in _files_before_clock(first) if name in second_names]
    first_part = _part_of(first, min(limits), names)
    second_part = _part_of(second, min(limits), names)
    if _texts(first_part) == _texts(second_part) and first_part.files == second_part.files:
        return WrittenPair(first, second, may_hold_times=True)
    return WrittenPair(first_part, second_part)


def _files_before_clock(written: Written) -> dict[str, LeftFile]:
    return {name: file for name, file in written.files.items() if file.is_before_clock}


def _part_of(written: Written, line_count: int, file_names: list[str]) -> Written:
    return Written(lines=written.lines[:line_count], files={name: written.files[name] for name in file_names})


def _texts(written: Written) -> list[str]:
    return sorted(line.text for line in written.lines)


def _depth(recording: Recording) -> str:
    if recording.ops_from:
        return f"ops from step {recording.ops_from}"
    return recording.depth.value


def _generator_remarks(comparison: Comparison) -> list[str]:
    """Return a remark on torch's generator, if its state differed no later than the results did."""
    event = comparison.generator
    first_step = comparison.differences.first_step
    if event is None or event.site.seeding is None:
        return []
    if first_step is None or event.step > first_step:
        return []
    if frame := user_frame(event.site.seeding.stack):
        seeded = f"was last seeded at {shown_path(frame.file)}:{frame.line}"
    else:
        seeded = "was not seen to be seeded"
    return [f"torch's generator is in another state after step {event.step}; it {seeded}"]


def _how_to_look_closer(first: Recording, step: int) -> str:
    """Return a remark with the commands that would record the ops of this step."""
    program = shlex.join(first.command)
    is_python = first.command[0].endswith(".py") or first.command[0] == "-m"
    if not is_python:
        program = f"-- {program}"
    start = ""
    if step > 1 and first.ops_from is None:
        start = f" --ops-from {step - 1}"
    return (
        f"to look closer, audit with `detaudit script --steps {step + 2} {program}`; or, if the two setups differ, "
        f"record each with `detaudit record --steps {step + 2}{start}` and compare those"
    )


def _reworded(draft: Draft, first: Recording, second: Recording) -> Draft:
    """Reword a finding for two recordings, where a change of the code is likelier than anything that varies."""
    if not draft.suspects:
        return draft
    finding = draft.finding
    origin = draft.suspects[0].origin
    if origin.only_in_first is not None:
        has = first if origin.only_in_first else second
        lacks = second if origin.only_in_first else first
        op = op_name(origin.site.op)
        headline = f"`{op}` on this line, as it is written here, ran in {has.folder} but not in {lacks.folder}"
        finding = replace(finding, headline=headline)
    if origin.symptom in (Symptom.PARTING, Symptom.RESEEDED, Symptom.CONSTANT, Symptom.ENTRY):
        why = "The code or its arguments changed, or this follows something that varies."
        finding = replace(finding, why=why, fix=None)
    return replace(draft, finding=finding)
