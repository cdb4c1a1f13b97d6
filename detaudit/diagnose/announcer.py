"""Tells the user of the first difference and of each origin as soon as they are seen, and only once."""

from collections.abc import Iterable, Sequence

from detaudit.compare.round import Round
from detaudit.compare.tolerance import is_tolerated
from detaudit.diagnose.live import FirstDifference
from detaudit.diagnose.progress import Progress
from detaudit.report.model import Finding
from detaudit.report.phrases import listing, location, result_label
from detaudit.trace.plan import CompareRun


class Announcer:
    """Remembers what the user has been told."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._told_difference = False
        self._origins: set[tuple[object, ...]] = set()

    def run_differs(self, round: Round, difference: FirstDifference) -> None:
        """Report what differs in the run that is in progress."""
        self._difference(round, round.runs + 1, difference.step, difference.results)

    def run_compared(self, round: Round) -> None:
        """Report what differs in the run that has just been compared."""
        latest = round.comparisons[-1]
        step = latest.differences.first_step
        if step is not None and latest.differs_for_sure and not is_tolerated(round):
            results = [key for key, first in latest.differences.first_steps.items() if first == step]
            self._difference(round, round.runs, step, results)

    def origins_found(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if finding.place not in self._origins:
                self._origins.add(finding.place)
                where = f" at {location(finding)}" if finding.file else ""
                self._progress.found(f"origin{where}: {finding.headline} [{finding.cause}]")

    def _difference(self, round: Round, run: int, step: int, results: Sequence[tuple[str, str]]) -> None:
        if not self._told_difference and isinstance(round.plan.kind, CompareRun) and not round.plan.holds:
            self._told_difference = True
            names = listing([result_label(*result) for result in results], 2)
            self._progress.found(f"run {run} differs from run 1 at step {step}: {names}")
