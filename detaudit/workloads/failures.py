"""Words the failure of a run for the person whose code it is."""

import traceback

from detaudit.errors import DetauditError, RunError
from detaudit.ops.cuda_errors import needs_cuda
from detaudit.record.frames import is_own


def from_exception(error: BaseException) -> DetauditError:
    """Show the user's frames and leave ours out, unless the fault is ours."""
    if isinstance(error, DetauditError):
        return error
    report = traceback.TracebackException.from_exception(error)
    summary = "".join(report.format_exception_only()).strip().splitlines()
    summary_line = next((line for line in summary if not line.startswith(" ")), type(error).__name__)[:300]
    if (
        report.stack
        and "record" in report.stack[-1].filename
        and is_own(report.stack[-1].filename)
        and _is_ours(report)
    ):
        return RunError(f"detaudit itself failed ({summary_line}); please report this", "".join(report.format()))
    _drop_own_frames(report, set())
    details = "".join(report.format()).rstrip()
    if isinstance(error, SystemExit):
        return RunError(
            f"the code called sys.exit({error.code!r}); to audit a whole program, use `detaudit script`", details
        )
    return with_advice(RunError(f"the model's code raised {summary_line}", details))


def with_advice(error: RunError) -> RunError:
    if needs_cuda(error.details):
        advice = "it asks for CUDA, and there is none here. `--forecast cuda` runs it on the CPU and predicts the rest"
    elif "OutOfMemoryError" in error.details or "CUDA error: out of memory" in error.details:
        advice = "the device ran out of memory. Try a smaller batch, or a device that nothing else is using"
    else:
        return error
    return RunError(f"{error}; {advice}", error.details)


def _is_ours(report: traceback.TracebackException) -> bool:
    """An op or function that the recorder only passed on has no frame of its own."""
    line = report.stack[-1].line or ""
    return not any(call in line for call in ("op.call(", "op.split(", "original(", "_op_dk(", ".apply("))


def _drop_own_frames(report: traceback.TracebackException | None, seen: set[int]) -> None:
    if report is not None and id(report) not in seen:
        seen.add(id(report))
        report.stack[:] = [f for f in report.stack if not is_own(f.filename) and not f.filename.startswith("<frozen")]
        _drop_own_frames(report.__cause__, seen)
        _drop_own_frames(report.__context__, seen)
