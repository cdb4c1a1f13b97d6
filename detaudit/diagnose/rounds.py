"""A round is a number of runs under one plan, each compared with the first."""

import collections
import itertools
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from detaudit.diagnose.compare import Comparison, Note, compare
from detaudit.diagnose.origin import Origin
from detaudit.record.plan import Plan
from detaudit.trace.reader import open_run


class Workload(Protocol):
    """Anything that can be run again from the start."""

    fresh: bool  # each run has an interpreter of its own
    plan: Plan  # what every run of it needs
    leftover_state: str  # a remark for when state from an earlier run may be the cause

    def run(self, plan: Plan) -> None:
        """Leave traces in `plan.folder`, or raise RunError."""


class Progress(Protocol):
    def run(self, purpose: str, number: int, runs: int) -> None: ...

    def notice(self, text: str) -> None: ...


@dataclass
class Round:
    plan: Plan
    folder: Path
    comparisons: list[Comparison] = field(default_factory=list)

    @property
    def runs(self) -> int:
        return len(self.comparisons) + 1

    @property
    def differs(self) -> bool:
        return any(comparison.differs for comparison in self.comparisons)

    @property
    def identical(self) -> int:
        return 1 + sum(not comparison.differs for comparison in self.comparisons)

    @property
    def agreement(self) -> list[list[int]]:
        """Runs with equal results, numbered from 1."""
        groups: dict[int | None, list[int]] = {None: [1]}
        for number, comparison in enumerate(self.comparisons, start=2):
            groups.setdefault(comparison.differences.signature if comparison.differs else None, []).append(number)
        return list(groups.values())

    @property
    def origins(self) -> list[Origin]:
        """Those of the runs that differ from the first, in order of execution."""
        found = [origin for comparison in self.comparisons if comparison.differs for origin in comparison.origins]
        return sorted(found, key=lambda origin: (origin.step, origin.position))

    def notes(self, kind: str) -> Iterator[Note]:
        for index, comparison in enumerate(self.comparisons):
            yield from comparison.notes(kind, (1,) if index else (0, 1))


class Rounds:
    def __init__(self, workload: Workload, folder: Path, runs: int, progress: Progress) -> None:
        self.workload, self.runs, self.progress = workload, runs, progress
        self._folder = folder
        self._numbers = itertools.count()

    def play(
        self, purpose: str, plan: Plan, until: Callable[[Round], bool] = lambda round: round.differs, times: int = 1
    ) -> Round:
        """Run up to the full number of times. A round may stop early on a difference, never on agreement."""
        round = self.begin(purpose, plan)
        while round.runs < self.runs * times and not until(round):
            round.comparisons.append(self.against(round, purpose, plan))
        return round

    def begin(self, purpose: str, plan: Plan) -> Round:
        folder = self._folder / f"round{next(self._numbers)}"
        (folder / "store").mkdir(parents=True)
        self._run(purpose, replace(plan, run=0), folder, "first")
        return Round(plan, folder)

    def against(self, round: Round, purpose: str, plan: Plan) -> Comparison:
        """Make one more run, perhaps under another plan, and compare it with the round's first."""
        second = self._run(purpose, replace(plan, run=round.runs), round.folder, "other")
        try:
            comparison = compare(round.folder / "first", second, plan)
        finally:
            shutil.rmtree(second)
        if round.comparisons and not comparison.differs:
            comparison.slim()
        return comparison

    def notes_of_one_run(self, purpose: str, plan: Plan, kind: str) -> list[Note]:
        round = self.begin(purpose, plan)
        traces = list(open_run(round.folder / "first").values())
        for trace in traces:
            collections.deque(trace.events(), maxlen=0)
        self.discard(round)
        return list(Comparison(traces=(traces, [])).notes(kind))

    def _run(self, purpose: str, plan: Plan, folder: Path, name: str) -> Path:
        self.progress.run(purpose, plan.run + 1, max(self.runs, plan.run + 1))
        shutil.rmtree(folder / name, ignore_errors=True)
        (folder / name).mkdir()
        self.workload.run(replace(plan, folder=str(folder / name), store=str(folder / "store")))
        return folder / name

    @staticmethod
    def discard(round: Round) -> None:
        shutil.rmtree(round.folder, ignore_errors=True)
