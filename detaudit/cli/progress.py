"""Shows progress on standard error: a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from detaudit.diagnose.progress import Position, Progress
from detaudit.report.phrases import visible

# A run gets a further line after this many seconds. In a long run, the gap grows to a tenth of the run's age.
LINE_EVERY_S = 10.0
# A slow run gets one early line with its step, after this many seconds.
FIRST_STEP_LINE_S = 2.0


def describe(position: Position) -> str:
    parts = [f"{position.purpose}: run {position.number}/{position.runs}"]
    if position.step:
        total = f" of {position.steps:,}" if position.steps else ""
        parts.append(f"step {position.step:,}{total}")
    if position.seconds_left is not None and position.seconds_left >= 1:
        parts.append(f"about {_duration(position.seconds_left)} left in this round")
    if position.budget_left is not None:
        parts.append(f"{_duration(position.budget_left)} of the budget left")
    return ", ".join(parts)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


class _Lines:
    """Shows progress as occasional plain lines, for a log."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._run: tuple[str, int] | None = None
        self._run_started_at = 0.0
        self._last_line_at = 0.0
        self._has_shown_step = False

    def show(self, position: Position) -> None:
        now = time.monotonic()
        run = (position.purpose, position.number)
        age = now - self._run_started_at
        is_step_due = not self._has_shown_step and age > FIRST_STEP_LINE_S
        # A new run gets a line at once. Timing a remedy repeats one run many times, which counts as the same run.
        if run != self._run:
            self._run = run
            self._run_started_at = now
            self._has_shown_step = False
        elif position.step and is_step_due:
            self._has_shown_step = True
        elif now - self._last_line_at < max(LINE_EVERY_S, age / 10):
            return
        self._last_line_at = now
        self.found(describe(position))

    def notice(self, text: str) -> None:
        """Print a message, even under --quiet."""
        print(text, file=sys.stderr, flush=True)

    def found(self, text: str) -> None:
        """Print a line, except under --quiet."""
        if not self._quiet:
            self.notice(visible(text))


class _Bar(_Lines):
    """Shows progress as one bar that goes away at the end. Messages are still printed as lines."""

    def __init__(self) -> None:
        from rich import console, progress

        super().__init__(quiet=False)
        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TimeElapsedColumn(),
        )
        self.bar = progress.Progress(*columns, console=console.Console(stderr=True), transient=True)
        self._task = self.bar.add_task("starting")

    def show(self, position: Position) -> None:
        runs_done: float = position.number - 1
        if position.steps:
            runs_done += min(1, position.step / position.steps)
        self.bar.update(self._task, description=describe(position), completed=runs_done, total=position.runs)


@contextmanager
def progress_display(*, quiet: bool) -> Iterator[Progress]:
    if quiet or not sys.stderr.isatty():
        yield _Lines(quiet)
        return
    display = _Bar()
    with display.bar:
        yield display
