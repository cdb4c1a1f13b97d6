"""`detaudit record`: saves the traces of one run of a program, for `detaudit diff`."""

import secrets
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from detaudit.errors import RunError, UsageError
from detaudit.scratch import scratch_folder
from detaudit.spec.model import Spec
from detaudit.trace.notes import ChangedBits
from detaudit.trace.plan import Depth, RecordRun, Run, Zoom
from detaudit.trace.reader import closing_notes, final_notes, open_run, own_failure_first
from detaudit.trace.recording import CLOCK, Manifest, open_recording
from detaudit.workloads.audit_files import FilePolicy
from detaudit.workloads.script import ScriptWorkload
from detaudit.written.appends import EarlierEnds
from detaudit.written.output import OutputReader
from detaudit.written.record import Written
from detaudit.written.stored import spans_in, store


def record(
    spec: Spec,
    folder: Path,
    *,
    node: str | None,
    portable: bool,
    overwrite: bool,
    ops_from: int | None,
    clock_from: Path | None,
) -> None:
    """Record the spec's program into `folder`. If it fails, what was recorded up to there stays."""
    depth = _depth(spec, ops_from)
    clock = _clock_id(folder, clock_from)
    zoom = Zoom(first=False, since=ops_from) if ops_from else None
    # Uploads are allowed because this is the one run that the user asked for, and no repeat.
    spec = spec.model_copy(update={"allow_uploads": True})
    # A run that `--steps` cuts short would put a half-trained checkpoint in the place of a real one, so the original
    # files are kept in that case.
    files = FilePolicy(restores=False, is_recording=True, keeps_originals=bool(spec.steps), limit=spec.keep_limit)
    with scratch_folder() as scratch, closing(ScriptWorkload(spec, scratch, files, node, _notice)) as workload:
        kind = RecordRun(portable=portable, salt=1 + secrets.randbelow(2**31))
        plan = replace(workload.plan, kind=kind, depth=depth, zoom=zoom, provoke=depth.records_ops)
        manifest = Manifest(folder, spec.script or (), node, plan, clock)
        manifest.begin(overwrite)
        show_output = _echo(workload.log) if depth.is_shallow else lambda: None
        earlier_readings = str(clock_from.absolute() / CLOCK) if clock_from else ""
        run = Run(
            plan=plan,
            folder=str(folder.absolute()),
            store=str(scratch),
            clock_to=str(folder.absolute() / CLOCK),
            clock_from=earlier_readings,
        )
        ends = EarlierEnds(workload.audit_files.files_in_folder())
        try:
            with own_failure_first(folder):
                workload.run(run, show_output)
        finally:
            show_output()
            for remark in workload.audit_files.remarks():
                _notice(remark)
        written = workload.written
        assert written is not None
        if clock_from:
            written.spans += spans_in(open_recording(clock_from).written)
        store(written, ends, manifest.written)
    _check_recorded(folder, written)
    manifest.finish()
    for sentence in dict.fromkeys(note.sentence for note in final_notes(folder, ChangedBits)):
        _notice(sentence)


def _depth(spec: Spec, ops_from: int | None) -> Depth:
    """Return the depth to record at. Raises UsageError if `--ops-from` does not fit it."""
    depth = Depth.OPS if spec.depth == "auto" else Depth(spec.depth)
    if ops_from is not None and (ops_from < 0 or not depth.records_ops):
        raise UsageError("--ops-from takes a step from 0 on, and no --depth other than ops")
    return depth


def _clock_id(folder: Path, clock_from: Path | None) -> str:
    """Return an id that recordings share if they have the same clock readings, which is how `diff` can tell."""
    if clock_from is None:
        return secrets.token_hex(8)
    clock = open_recording(clock_from).clock
    if not clock or clock_from.resolve() == folder.resolve():
        raise UsageError(f"--clock-from {clock_from}: give another recording, made with this version or a later one")
    return clock


def _check_recorded(folder: Path, written: Written) -> None:
    """Raise if the run has left nothing to compare, or if a process needed something that its torch lacks."""
    closing_notes(folder)
    has_events = any(trace.has_events() for trace in open_run(folder).values())
    if not (has_events or written.lines or written.files):
        raise RunError("nothing was recorded: the program printed nothing, left no file and ran no torch code")


def _echo(log: Path) -> Callable[[], None]:
    """Return a function that prints the program's new output, so that real training can be watched as it goes."""
    reader = OutputReader(log)

    def show() -> None:
        with suppress(OSError):
            sys.stdout.buffer.write(reader.news())
            sys.stdout.flush()

    return show


def _notice(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
