"""Checks where reports are to go, and writes them there whole or not at all."""

import contextlib
import importlib
import os
import secrets
import stat
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from detaudit.errors import DetauditError, UsageError
from detaudit.record.disk.space import FULL, full_disk
from detaudit.report.model import Failure, Report, Verdict
from detaudit.report.wording import overall_verdict

__all__ = ["check_path", "check_paths", "overall_verdict", "withdraw", "write_atomically", "write_reports"]

# Each module has `dumps(reports) -> str`. JSON comes first, since every other format can be drawn from it.
_RENDERERS = {"json": "json_format", "junit": "junit", "sarif": "sarif", "markdown": "markdown", "html": "html"}


def check_paths(paths: Mapping[str, Path], inputs: Iterable[Path] = ()) -> None:
    """Raise `UsageError` unless each format can be written to its path, replacing no input. Nothing is created."""
    taken: dict[str, str] = {}
    kept = set(map(os.path.realpath, inputs))
    for name, path in paths.items():
        check_path(path, f"--{name}")
        real = os.path.realpath(path)
        if real in kept or (path.suffix == ".py" and path.is_file()):
            raise UsageError(f"--{name} {path}: that would replace one of your own files; choose another path")
        if (other := taken.setdefault(real, name)) != name and real != os.devnull:
            raise UsageError(f"--{other} and --{name} both name {path}; give each format a file of its own")


def check_path(path: Path, flag: str) -> None:
    """Raise `UsageError`, naming the flag, unless `write_atomically` can write to the path."""
    try:
        if problem := _obstacle(path):
            raise UsageError(f"{flag} {path}: {problem}; choose another path")
    except OSError as error:
        raise UsageError(f"{flag} {path}: cannot write there: {error.strerror}; choose another path") from None


def withdraw(paths: Mapping[str, Path]) -> None:
    """Replace earlier reports with one that gives no answer, so that none is taken for that of an unfinished audit."""
    failure = Failure(message="the audit has not finished: it is still running, or it was interrupted or failed")
    for name, path in paths.items():
        if path.is_file() and _standard_stream(path) is None and not _is_appended(path):
            try:
                write_reports([Report(verdict=Verdict.INCONCLUSIVE, runs=0, failure=failure)], {name: path})
            except DetauditError:  # a full disk has no room even for that
                os.unlink(os.path.realpath(path))


def write_reports(reports: Sequence[Report], paths: Mapping[str, Path]) -> None:
    """Write every format. One that cannot be written does not cost the others."""
    problems = []
    for name in sorted(paths, key=list(_RENDERERS).index):
        renderer = importlib.import_module(f"detaudit.report.{_RENDERERS[name]}")
        try:
            write_atomically(paths[name], renderer.dumps(reports))
        except DetauditError as error:
            problems.append(str(error))
    if problems:
        raise DetauditError("\n".join(problems))


def write_atomically(path: Path, text: str) -> None:
    """Replace a file in one step, making its folder if needed. Streams and GitHub's job summary are appended to."""
    content = text.encode("utf-8", "backslashreplace")
    try:
        if (descriptor := _standard_stream(path)) is not None:
            # Through our own descriptor, so that the text keeps its place among what else is printed.
            (sys.stdout if descriptor == 1 else sys.stderr).flush()
            with open(descriptor, "wb", closefd=False) as stream:
                stream.write(content)
        elif _is_appended(path):
            with open(path, "ab") as stream:
                stream.write(content)
        else:
            _replace(Path(os.path.realpath(path)), content)
    except OSError as error:
        reason = full_disk(os.path.dirname(os.path.abspath(path))) if error.errno in FULL else error.strerror or error
        raise DetauditError(f"cannot write {path}: {reason}") from None


def _replace(target: Path, content: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft(target.parent)
    try:
        with open(draft, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            draft.chmod(stat.S_IMODE(target.stat().st_mode))
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _obstacle(path: Path) -> str | None:
    if _standard_stream(path) is not None:
        return None
    if path.is_dir():
        return "that is a folder"
    if path.exists() and not os.access(path, os.W_OK):
        return "the file is read-only"
    if path.exists() and _is_appended(path):
        return None
    folder = next(parent for parent in Path(os.path.realpath(path)).parents if parent.exists())
    if not folder.is_dir():
        return f"{folder} is not a folder"
    draft = _draft(folder)
    draft.touch(exist_ok=False)
    draft.unlink()
    return None


def _draft(folder: Path) -> Path:
    return folder / f".detaudit-{secrets.token_hex(4)}.tmp"


def _standard_stream(path: Path) -> int | None:
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _is_appended(path: Path) -> bool:
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    if summary and os.path.realpath(summary) == os.path.realpath(path):
        return True
    return path.exists() and not path.is_file()
