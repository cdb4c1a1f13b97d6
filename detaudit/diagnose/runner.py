"""A round is a number of runs under one plan, each compared with the first."""

import collections
import itertools
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from detaudit.causes.origin import Origin
from detaudit.compare.comparison import Comparison, Note, compare
from detaudit.trace.plan import HoldKind, Plan
from detaudit.trace.reader import open_run


class Workload(Protocol):
    """Anything that can be run again from the start."""

    fresh: bool  # each run has an interpreter of its own
    plan: Plan  # what every run of it needs
    leftover_state: str  # a remark for when state from an earlier run may be the cause

    @property
    def carried(self) -> tuple[str, ...]:
        """The paths that the latest run read or looked for, as an earlier run had left them."""

    @property
    def carried_caches(self) -> tuple[str, ...]:
        """The folders where libraries keep their caches, in which it did so."""

    def texts(self) -> dict[str, int]:
        """A fingerprint of each text file that the latest run wrote."""

    def rewind(self) -> None:
        """Put the files that the runs have written back as they were before the audit."""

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
    texts: dict[str, int] = field(default_factory=dict)  # of the first run
    tried_warm: bool = False  # one run was left the files of the run before it

    @property
    def runs(self) -> int:
        return len(self.comparisons) + 1

    @property
    def main(self) -> Comparison:
        """The one that describes the round: the first of runs with the same start. It is kept whole."""
        return next((comparison for comparison in self.comparisons if not comparison.warm), self.comparisons[0])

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
    def differs_only_warm(self) -> bool:
        """Runs that started from the same files agree, and one that found an earlier run's files does not."""
        cold = [comparison for comparison in self.comparisons if not comparison.warm]
        return self.differs and bool(cold) and not any(comparison.differs for comparison in cold)

    @property
    def telling(self) -> list[Comparison]:
        """The comparisons that differ. Those of runs with the same start say more, so they hide the others."""
        differing = [comparison for comparison in self.comparisons if comparison.differs]
        return [comparison for comparison in differing if not comparison.warm] or differing

    @property
    def origins(self) -> list[Origin]:
        """Those of the runs that differ from the first, in order of execution."""
        found = [origin for comparison in self.telling for origin in comparison.origins]
        return sorted(found, key=lambda origin: (origin.step, origin.position))

    def notes(self, kind: str) -> Iterator[Note]:
        for index, comparison in enumerate(self.comparisons):
            yield from comparison.notes(kind, (1,) if index else (0, 1))


class Runner:
    """A run is *warm* if it reads files that an earlier one wrote, and *cold* otherwise.

    Warm runs alone would pass whatever went wrong in making a cache, and cold runs alone a cache that changes the
    results. So once a program is seen to carry files over, each round has one warm run, and the others are made cold.
    """

    def __init__(self, workload: Workload, folder: Path, runs: int, progress: Progress) -> None:
        self.workload, self.runs, self.progress = workload, runs, progress
        self._folder = folder
        self._numbers = itertools.count()
        self.carried: dict[str, None] = {}  # in order
        self.carried_caches: dict[str, None] = {}

    def play(
        self, purpose: str, plan: Plan, until: Callable[[Round], bool] = lambda round: round.differs, times: int = 1
    ) -> Round:
        """Run up to the full number of times. A round may stop early on a difference, never on agreement."""
        round = self.begin(purpose, plan)
        while self.lacks_runs(round, times) and not until(round):
            self.extend(round, purpose)
        return round

    def lacks_runs(self, round: Round, times: int = 1) -> bool:
        has_cold = any(not comparison.warm for comparison in round.comparisons)
        return round.runs < self.runs * times or not has_cold or self._lacks_warm(round)

    def _lacks_warm(self, round: Round) -> bool:
        held = any(hold.kind is HoldKind.FILES for hold in round.plan.holds)
        return bool(self.carried) and not (round.tried_warm or held or round.plan.keep_files)

    def extend(self, round: Round, purpose: str) -> None:
        """Add the next run. The warm one comes last, so that it reads files that are like the first run's."""
        warm = self._lacks_warm(round) and round.runs >= max(2, self.runs - 1)
        comparison = self.against(round, purpose, round.plan, rewind=not warm)
        round.comparisons.append(comparison)
        round.tried_warm |= warm or comparison.warm

    def begin(self, purpose: str, plan: Plan) -> Round:
        folder = self._folder / f"round{next(self._numbers)}"
        (folder / "store").mkdir(parents=True)
        self._run(purpose, replace(plan, run=0), folder, "first", rewind=True)
        return Round(plan, folder, texts=self.workload.texts())

    def against(self, round: Round, purpose: str, plan: Plan, *, rewind: bool = True) -> Comparison:
        """Make one more run, perhaps under another plan, and compare it with the round's first."""
        rewind = rewind and bool(self.carried)
        second = self._run(purpose, replace(plan, run=round.runs), round.folder, "other", rewind)
        warm = bool(self.workload.carried) and not rewind and not plan.keep_files
        changed = (path for path, text in self.workload.texts().items() if round.texts.get(path, text) != text)
        try:
            comparison = compare(round.folder / "first", second, plan, warm=warm, files_differ=tuple(changed))
        finally:
            shutil.rmtree(second)
        if any(not earlier.warm for earlier in round.comparisons) and not comparison.differs:
            comparison.slim()
        return comparison

    def notes_of_one_run(self, purpose: str, plan: Plan, kind: str) -> list[Note]:
        round = self.begin(purpose, plan)
        traces = list(open_run(round.folder / "first").values())
        for trace in traces:
            collections.deque(trace.events(), maxlen=0)
        self.discard(round)
        return list(Comparison(traces=(traces, [])).notes(kind))

    def _run(self, purpose: str, plan: Plan, folder: Path, name: str, rewind: bool) -> Path:
        if rewind and self.carried and not plan.keep_files:
            self.workload.rewind()
        self.progress.run(purpose, plan.run + 1, max(self.runs, plan.run + 1))
        shutil.rmtree(folder / name, ignore_errors=True)
        (folder / name).mkdir()
        self.workload.run(replace(plan, folder=str(folder / name), store=str(folder / "store")))
        self.carried |= dict.fromkeys(self.workload.carried)
        self.carried_caches |= dict.fromkeys(self.workload.carried_caches)
        return folder / name

    @staticmethod
    def discard(round: Round) -> None:
        shutil.rmtree(round.folder, ignore_errors=True)
