"""Writes files atomically, and shortens paths for display."""

import contextlib
import os
import secrets
import stat
import sys
from dataclasses import replace
from pathlib import Path

from detaudit.errors import DetauditError, UsageError
from detaudit.space import FULL, full_disk
from detaudit.terms import Frame

_STDOUT = 1
_STDERR = 2


def shown_path(file: str) -> str:
    """Return the path relative to the working folder if it lies inside that, and otherwise unchanged."""
    path = Path(file)
    working_folder = Path.cwd()
    if path.is_relative_to(working_folder):
        return str(path.relative_to(working_folder))
    return file


def shown_frame(frame: Frame) -> Frame:
    """Return the frame with its file as `shown_path` gives it."""
    return replace(frame, file=shown_path(frame.file))


def check_path(path: Path, flag: str) -> None:
    """Raise `UsageError`, naming the flag, unless `write_atomically` can write to the path."""
    try:
        if problem := _obstacle(path):
            raise UsageError(f"{flag} {path}: {problem}; choose another path")
    except OSError as error:
        raise UsageError(f"{flag} {path}: cannot write there: {error.strerror}; choose another path") from None


def write_atomically(path: Path, text: str) -> None:
    """Replace a file in one step, making its folder if needed. Streams and GitHub's job summary are appended to."""
    content = text.encode("utf-8", "backslashreplace")
    try:
        descriptor = _standard_stream(path)
        if descriptor is not None:
            _write_to_standard_stream(descriptor, content)
        elif _is_appended(path):
            with open(path, "ab") as stream:
                stream.write(content)
        else:
            _replace(Path(os.path.realpath(path)), content)
    except OSError as error:
        if error.errno in FULL:
            reason = full_disk(os.path.dirname(os.path.abspath(path)))
        else:
            reason = error.strerror or str(error)
        raise DetauditError(f"cannot write {path}: {reason}") from None


def is_replaced(path: Path) -> bool:
    """Return whether `path` is an existing file whose content `write_atomically` would replace."""
    return path.is_file() and _standard_stream(path) is None and not _is_appended(path)


def _write_to_standard_stream(descriptor: int, content: bytes) -> None:
    """Write through this process's own descriptor, which keeps the text in order with whatever else is printed."""
    printed = sys.stdout if descriptor == _STDOUT else sys.stderr
    printed.flush()
    with open(descriptor, "wb", closefd=False) as stream:
        stream.write(content)


def _replace(target: Path, content: bytes) -> None:
    """Write a temporary file beside the target, and rename it over the target, whose permissions it takes."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = _new_draft_path(target.parent)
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
    """Return why the path cannot be written, or None. The folder is tested by creating a file in it."""
    if _standard_stream(path) is not None:
        return None
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        # From Python 3.14, `is_dir` and `exists` hide errors such as a name that is too long. `stat` raises them.
        path.stat()
    if path.is_dir():
        return "that is a folder"
    if path.exists() and not os.access(path, os.W_OK):
        return "the file is read-only"
    if path.exists() and _is_appended(path):
        return None
    # Missing folders will be made, so the nearest one that exists is tested.
    parents = Path(os.path.realpath(path)).parents
    folder = next(parent for parent in parents if parent.exists())
    if not folder.is_dir():
        return f"{folder} is not a folder"
    draft = _new_draft_path(folder)
    draft.touch(exist_ok=False)
    draft.unlink()
    return None


def _new_draft_path(folder: Path) -> Path:
    return folder / f".detaudit-{secrets.token_hex(4)}.tmp"


def _standard_stream(path: Path) -> int | None:
    """Return the descriptor of this process's standard output or standard error, if the path leads to one of them."""
    for descriptor in (_STDOUT, _STDERR):
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _is_appended(path: Path) -> bool:
    """Return whether the path must not be replaced: it is GitHub's job summary, or no regular file."""
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    if summary and os.path.realpath(summary) == os.path.realpath(path):
        return True
    return path.exists() and not path.is_file()
