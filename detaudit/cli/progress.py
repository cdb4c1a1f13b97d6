"""Shows progress on standard error: a bar on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from detaudit.diagnose.runner import Progress


class _Lines:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._last = ""

    def run(self, purpose: str, number: int, runs: int) -> None:
        line = f"{purpose}: run {number}/{runs}"
        if not self._quiet and line != self._last:  # timings repeat one run many times
            self.notice(line)
        self._last = line

    def notice(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)


class _Bar(_Lines):
    def __init__(self) -> None:
        from rich import console, progress

        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TimeElapsedColumn(),
        )
        self.bar = progress.Progress(*columns, console=console.Console(stderr=True), transient=True)
        self._task = self.bar.add_task("starting")

    def run(self, purpose: str, number: int, runs: int) -> None:
        self.bar.update(self._task, description=f"{purpose}: run {number}/{runs}", completed=number - 1, total=runs)


@contextmanager
def progress_display(*, quiet: bool) -> Iterator[Progress]:
    if quiet or not sys.stderr.isatty():
        yield _Lines(quiet)
        return
    display = _Bar()
    with display.bar:
        yield display
