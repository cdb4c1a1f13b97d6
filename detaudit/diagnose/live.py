"""Reads the traces of a run in progress, to learn its step and the first results that differ.

This is only an early warning. The verdict comes from comparing the whole traces.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from detaudit.compare.results.rules import TwoRuns, counts_if_unused
from detaudit.errors import UsageError
from detaudit.trace.events import FINGERPRINT, Event
from detaudit.trace.names import SUFFIX
from detaudit.trace.reader import Trace
from detaudit.trace.sites import Kind

SECONDS_A_LOOK = 0.2


@dataclass(frozen=True)
class Parting:
    """The first step at which two runs differ, and the role and name of each result that differs there."""

    step: int
    results: tuple[tuple[str, str], ...]


class _LiveProcess:
    """Compares one process's growing trace, step by step, with that of the same process in the first run."""

    def __init__(self, trace: Trace, first: Path | None, script: bool) -> None:
        self._trace = trace
        self._runs = TwoRuns(is_script=script)
        self._first: Iterator[Event] = Trace(first).events() if first else iter(())
        # This is the first run's next event. It is None once there is nothing more to compare.
        self._next = next(self._first, None)
        # The results of the current step are collected here.
        self._results: list[Event] = []
        self.step = 0
        self.parting: Parting | None = None

    def read(self, deadline: float) -> None:
        for batch in self._trace.batches():
            for event in batch:
                if event.step > self.step:
                    self._end_step()
                    self.step = event.step
                if self._next and self._counts(event):
                    self._results.append(event)
            if time.monotonic() > deadline:
                return

    def _counts(self, event: Event) -> bool:
        site = event.site
        is_result = site.kind is Kind.RESULT and site.revision == 1 and not site.pooled
        return is_result and counts_if_unused(site, self._runs)

    def _end_step(self) -> None:
        ours, self._results, theirs = self._results, [], []
        while self._next and self._next.step <= self.step:
            if self._next.step == self.step and self._counts(self._next):
                theirs.append(self._next)
            self._next = next(self._first, None)
        if {event.site.shallow for event in ours} != {event.site.shallow for event in theirs} and ours and theirs:
            # Only one run recorded its ops in this step, so from here on the runs may round differently.
            self._next = None
        elif differing := _differing(_by_name(theirs), _by_name(ours)):
            self.parting, self._next = Parting(self.step, differing), None


class LiveRun:
    """Follows the traces in `folder`. If `first` is given, they are compared with the traces there."""

    def __init__(self, folder: Path, first: Path | None, script: bool) -> None:
        self._folder, self._first, self._script = folder, first, script
        self._processes: dict[str, _LiveProcess] = {}

    def look(self) -> None:
        """Read what has been written since the last call, for about `SECONDS_A_LOOK` at most."""
        deadline = time.monotonic() + SECONDS_A_LOOK
        for path in self._folder.glob(f"*{SUFFIX}"):
            if path.name not in self._processes:
                try:
                    trace = Trace(path)
                # The trace's first line has not been written yet.
                except UsageError:
                    continue
                partner = self._first / path.name if self._first and "+" not in path.name else None
                self._processes[path.name] = _LiveProcess(trace, partner if _has_lines(partner) else None, self._script)
        # A DataLoader's workers are read last. They have no steps, and their names extend their parent's.
        for name in sorted(self._processes, key=lambda name: (not self._processes[name].step, len(name))):
            if time.monotonic() < deadline:
                self._processes[name].read(deadline)

    @property
    def step(self) -> int:
        return max((process.step for process in self._processes.values()), default=0)

    @property
    def parting(self) -> Parting | None:
        partings = (process.parting for process in self._processes.values())
        return min(filter(None, partings), key=lambda parting: parting.step, default=None)


def _has_lines(path: Path | None) -> bool:
    return path is not None and path.is_file() and path.stat().st_size > 0


def _by_name(results: list[Event]) -> dict[tuple[str, str, str], list[int]]:
    values: dict[tuple[str, str, str], list[int]] = {}
    for event in results:
        for name, value in zip(event.site.names, event.inputs, strict=False):
            values.setdefault((event.site.key, event.site.op, name or ""), []).append(value[FINGERPRINT])
    return values


def _differing(
    first: dict[tuple[str, str, str], list[int]], second: dict[tuple[str, str, str], list[int]]
) -> tuple[tuple[str, str], ...]:
    """Return the results that both runs have equally often, and whose values differ in more than their order."""
    both = (key for key, values in second.items() if len(values) == len(first.get(key, ())))
    return tuple(dict.fromkeys(key[1:] for key in both if sorted(first[key]) != sorted(second[key])))
