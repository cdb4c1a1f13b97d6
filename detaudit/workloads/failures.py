"""Turns the failure of a run into a message for the person whose code it is."""

import os
import re
import traceback

from detaudit.errors import DetauditError, RunError
from detaudit.ops.cuda_errors import needs_cuda
from detaudit.record.frames import is_own
from detaudit.record.patching import pass_on

_OUR_FAULT = "detaudit itself failed; please report this"
_WORKLOADS = os.path.dirname(__file__) + os.sep
# A launcher may put a tag, such as the rank, before each line.
_FRAME = re.compile(
    r'^(?P<tag>.*?) {2}File "(?P<file>.*)", line .*?(?:, in (?P<function>.*))?\n(?:(?P=tag) {4}.*\n)*', re.MULTILINE
)


class CodeRaised(RunError):
    """The code of the audited model or function has raised an exception."""


def from_exception(error: BaseException) -> DetauditError:
    """Turn an exception into an error that shows the user's frames. Ours are left out, unless the fault is ours."""
    if isinstance(error, DetauditError):
        return error
    report = traceback.TracebackException.from_exception(error)
    summary = "".join(report.format_exception_only()).splitlines()
    summary_line = next((line for line in summary if not line.startswith(" ")), type(error).__name__)[:300]
    if report.stack and _is_ours(report.stack[-1].filename, report.stack[-1].name, summary_line):
        return RunError(f"{_OUR_FAULT} ({summary_line})", "".join(report.format()))
    _drop_own_frames(report, set())
    details = "".join(report.format()).rstrip()
    if isinstance(error, SystemExit):
        return RunError(
            f"the code called sys.exit({error.code!r}); to audit a whole program, use `detaudit script`", details
        )
    return CodeRaised(_with_advice(f"the model's code raised {summary_line}", details), details)


def _with_advice(message: str, details: str) -> str:
    if needs_cuda(details):
        advice = "it asks for CUDA, and there is none here. `--forecast cuda` runs it on the CPU and predicts the rest"
    elif "OutOfMemoryError" in details or "CUDA error: out of memory" in details:
        advice = "the device ran out of memory. Try a smaller batch, or a device that nothing else is using"
    else:
        return message
    return f"{message}; {advice}"


def from_log(message: str, log: str) -> RunError:
    """Like `from_exception`, for a program that has left its traceback in a log."""
    log = re.sub(r"\n+Extension modules: .*", "", log)
    if ours := re.search(r"(?:TraceWriteError|MissingFeature): (.*)", log):
        return RunError(ours[1])
    frames = list(_FRAME.finditer(log))
    # The stack of a crash is printed the other way round, and shows no error of Python's.
    if frames and "most recent call first" not in log:
        innermost = frames[-1]
        if _is_ours(innermost["file"], innermost["function"], log[innermost.end() :]):
            return RunError(f"{message}, because {_OUR_FAULT}", log)
    details = _FRAME.sub(_unless_own, log)
    return RunError(_with_advice(message, details), details)


def with_last_line(message: str, details: str) -> str:
    """Return the message of a failed run with the last line of its details, for a remark that has no room for more."""
    last_line = details.strip().rpartition("\n")[2][:200]
    return f"{message} ({last_line})" if last_line else message


def _unless_own(frame: re.Match[str]) -> str:
    return "" if is_own(frame["file"]) else frame[0]


def _is_ours(file: str, function: str | None, error: str) -> bool:
    """Return whether an error whose traceback ends in this function is detaudit's fault.

    The loops in this package make their calls on the user's behalf, so an error in one of them is not.
    """
    if "RecursionError" in error.partition("\n")[0]:
        # The stack may run out in any frame. The recorder reports an endless recursion of its own itself.
        return False
    return is_own(file) and not file.startswith(_WORKLOADS) and function != pass_on.__name__


def _drop_own_frames(report: traceback.TracebackException | None, seen: set[int]) -> None:
    if report is not None and id(report) not in seen:
        seen.add(id(report))
        report.stack[:] = [frame for frame in report.stack if _is_shown(frame.filename)]
        _drop_own_frames(report.__cause__, seen)
        _drop_own_frames(report.__context__, seen)


def _is_shown(file: str) -> bool:
    return not is_own(file) and not file.startswith("<frozen")
