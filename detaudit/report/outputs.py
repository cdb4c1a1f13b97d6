"""Checks the paths of report files, and writes each file whole or not at all."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from detaudit.errors import DetauditError, UsageError
from detaudit.files import check_path, is_replaced, write_atomically
from detaudit.report.formats.table import FORMATS
from detaudit.report.model import Report


def check_paths(paths: Mapping[str, Path], inputs: Iterable[Path] = ()) -> None:
    """Raise `UsageError` unless each format can be written to its path, replacing no input. Nothing is created."""
    real_inputs = set(map(os.path.realpath, inputs))
    format_by_path: dict[str, str] = {}
    for name, path in paths.items():
        check_path(path, f"--{name}")
        real_path = os.path.realpath(path)
        is_source_file = path.suffix == ".py" and path.is_file()
        if real_path in real_inputs or is_source_file:
            raise UsageError(f"--{name} {path}: that would replace one of your own files; choose another path")
        if real_path in format_by_path and real_path != os.devnull:
            other = format_by_path[real_path]
            raise UsageError(f"--{other} and --{name} both name {path}; give each format a file of its own")
        format_by_path[real_path] = name


def withdraw(paths: Mapping[str, Path], unanswered: Report) -> None:
    """Replace earlier reports with an inconclusive one, so that none is taken for the result of an unfinished audit."""
    for name, path in paths.items():
        if is_replaced(path):
            try:
                write_reports([unanswered], {name: path})
            except DetauditError:
                # A full disk has no room even for that, so the old report is removed.
                os.unlink(os.path.realpath(path))


def write_reports(reports: Sequence[Report], paths: Mapping[str, Path]) -> None:
    """Write every format. If one cannot be written, the others still are, and the error is raised at the end."""
    problems = []
    for name in sorted(paths, key=list(FORMATS).index):
        try:
            write_atomically(paths[name], FORMATS[name].render(reports))
        except DetauditError as error:
            problems.append(str(error))
    if problems:
        raise DetauditError("\n".join(problems))
