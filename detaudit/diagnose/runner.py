"""Makes the runs of a round, and has each compared with the first."""

import collections
import itertools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from detaudit.compare.comparison import Comparison
from detaudit.compare.round import Round
from detaudit.compare.traces import compare
from detaudit.trace.notes import N
from detaudit.trace.plan import HoldKind, Plan, Run
from detaudit.trace.reader import open_run
from detaudit.workloads.workload import Workload


class Progress(Protocol):
    def run(self, purpose: str, number: int, runs: int) -> None: ...

    def notice(self, text: str) -> None: ...


class Runner:
    """Starts runs, and gives each the files that it should find.

    A run is *warm* if it reads files that an earlier one wrote, and *cold* otherwise.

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
        held = round.plan.has_hold(HoldKind.FILES)
        return bool(self.carried) and not (round.tried_warm or held or round.plan.keep_files)

    def extend(self, round: Round, purpose: str) -> None:
        """Add the next run. The warm one comes last, so that it reads files that are like the first run's."""
        warm = self._lacks_warm(round) and round.runs >= max(2, self.runs - 1)
        comparison = self.against(round, purpose, round.plan, rewind=not warm)
        round.comparisons.append(comparison)
        round.tried_warm |= warm or comparison.warm

    def begin(self, purpose: str, plan: Plan) -> Round:
        """Make the first run of a round."""
        folder = self._folder / f"round{next(self._numbers)}"
        (folder / "store").mkdir(parents=True)
        self._run(purpose, plan, 0, folder, rewind=True)
        return Round(plan, folder, texts=self.workload.texts())

    def against(self, round: Round, purpose: str, plan: Plan, *, rewind: bool = True) -> Comparison:
        """Make one more run, perhaps under another plan, and compare it with the round's first."""
        rewind = rewind and bool(self.carried)
        second = self._run(purpose, plan, round.runs, round.folder, rewind)
        warm = bool(self.workload.carried) and not rewind and not plan.keep_files
        changed = (path for path, text in self.workload.texts().items() if round.texts.get(path, text) != text)
        try:
            comparison = compare(round.folder / "first", second, plan, warm=warm, files_differ=tuple(changed))
        finally:
            shutil.rmtree(second)
        if any(not earlier.warm for earlier in round.comparisons) and not comparison.differs:
            comparison.slim()
        return comparison

    def notes_of_one_run(self, purpose: str, plan: Plan, kind: type[N]) -> list[N]:
        round = self.begin(purpose, plan)
        traces = list(open_run(round.folder / "first").values())
        for trace in traces:
            collections.deque(trace.events(), maxlen=0)
        self.discard(round)
        return [note for trace in traces for note in trace.notes.of(kind)]

    def _run(self, purpose: str, plan: Plan, number: int, round_folder: Path, rewind: bool) -> Path:
        """Make one run, and return the folder of its traces. Only the first run's are kept for long."""
        if rewind and self.carried and not plan.keep_files:
            self.workload.rewind()
        self.progress.run(purpose, number + 1, max(self.runs, number + 1))
        folder = round_folder / ("other" if number else "first")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        self.workload.run(Run(plan=plan, number=number, folder=str(folder), store=str(round_folder / "store")))
        self.carried |= dict.fromkeys(self.workload.carried)
        self.carried_caches |= dict.fromkeys(self.workload.carried_caches)
        return folder

    @staticmethod
    def discard(round: Round) -> None:
        shutil.rmtree(round.folder, ignore_errors=True)
