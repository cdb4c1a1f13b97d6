"""Has a program's differing results measured by the runs that an audit makes anyway.

`record/values/differing.py` has the method. This file says which run does which part of it.
"""

from dataclasses import replace
from pathlib import Path

from detaudit.compare.comparison import Comparison
from detaudit.compare.round import Round
from detaudit.record.store import Store
from detaudit.trace.notes import Measured
from detaudit.trace.plan import CompareRun, LineRun, Plan, Run, SearchRun, SizesTask, TrialRun
from detaudit.trace.sites import Kind


class Sizes:
    """Gives each run its task, and collects what was measured."""

    def __init__(self) -> None:
        self.measured: list[Measured] = []
        # A run of this round has saved the results in which it differs.
        self._saved: Round | None = None

    def measure(self, round: Round) -> None:
        """Have later runs measure their results against those that this round has saved."""
        if _saves_differences(round.plan):
            self._saved = round

    def for_first_run(self, run: Run, round: Round) -> Run:
        if not _saves_differences(run.plan):
            return run
        Store.create(_folder_of(round))
        return replace(run, sizes_task=SizesTask.SIGN, sizes_folder=str(_folder_of(round)))

    def for_later_run(self, run: Run, round: Round) -> Run:
        if _saves_differences(run.plan) and _saves_differences(round.first_plan) and not round.differs:
            # What an earlier run has saved made no difference to the verdict.
            Store(_folder_of(round)).remove_records()
            return replace(run, sizes_task=SizesTask.SAVE, sizes_folder=str(_folder_of(round)))
        kind = run.plan.kind
        is_for_report = isinstance(kind, SearchRun | LineRun) and not self.measured
        # This shows how much a fix changes the results.
        is_for_fix = isinstance(kind, TrialRun) and run.number == 1 and not kind.measured and run.plan.provoke
        if self._saved and (is_for_report or is_for_fix):
            return replace(run, sizes_task=SizesTask.MEASURE, sizes_folder=str(_folder_of(self._saved)))
        if self._saved and run.plan.followed:
            return replace(run, sizes_task=SizesTask.FOLLOW, sizes_folder=str(_folder_of(self._saved)))
        return run

    def learn(self, run: Run, comparison: Comparison) -> None:
        """Take a run's figures, unless it has missed the first difference by having just the saved values there."""
        is_for_report = run.sizes_task is SizesTask.MEASURE and not isinstance(run.plan.kind, TrialRun)
        if not is_for_report or self._saved is None or comparison.warm:
            return
        first_steps: dict[tuple[str, str], int] = {}
        for differing in self._saved.informative:
            first_steps |= differing.differences.first_steps
        notes = list(comparison.notes(Measured, (1,)))
        of_layers = [note for note in notes if note.site.kind is not Kind.RESULT]
        of_results = [note for note in notes if note.site.kind is Kind.RESULT and _result_of(note) in first_steps]
        if any(first_steps[_result_of(note)] == note.step for note in of_results):
            self.measured = of_layers + of_results


def _saves_differences(plan: Plan) -> bool:
    """Under a tolerance every result is measured anyway. A model gets further runs, which measure its layers too."""
    is_for_verdict = isinstance(plan.kind, CompareRun) and not plan.holds
    return is_for_verdict and plan.may_search and plan.owns_process and plan.tolerance is None


def _folder_of(round: Round) -> Path:
    return round.folder / "store" / "differing"


def _result_of(note: Measured) -> tuple[str, str]:
    return note.site.op, note.site.names[note.slot] or ""
