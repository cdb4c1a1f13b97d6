"""Reads the traces of a run in progress, to learn its step and the first results that differ.

This is only an early warning. The verdict comes from comparing the whole traces.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from detaudit.compare.results.rules import TwoRuns, counts_if_unused
from detaudit.errors import UsageError
from detaudit.trace.events import FINGERPRINT, Event
from detaudit.trace.names import SUFFIX
from detaudit.trace.reader import Trace
from detaudit.trace.sites import Depth, Kind

SECONDS_A_LOOK = 0.2


class _ResultKey(NamedTuple):
    site_key: str
    role: str
    name: str


@dataclass(frozen=True)
class FirstDifference:
    """The first step at which two runs differ, and the role and name of each result that differs there."""

    step: int
    results: tuple[tuple[str, str], ...]


class _LiveProcess:
    """Compares one process's growing trace, step by step, with that of the same process in the first run."""

    def __init__(self, trace: Trace, first: Path | None, infers_steps: bool) -> None:
        self._trace = trace
        self._runs = TwoRuns(infers_steps=infers_steps)
        self._first: Iterator[Event] = Trace(first).events() if first else iter(())
        # This is the first run's next event. It is None once there is nothing more to compare.
        self._next = next(self._first, None)
        # The results of the current step are collected here.
        self._results: list[Event] = []
        self._peeked_size = 0
        self.step = 0
        self.first_difference: FirstDifference | None = None

    def read(self, deadline: float) -> None:
        if self._next is None:
            self._peek()
            return
        for batch in self._trace.batches():
            for event in batch:
                if event.step > self.step:
                    self._end_step()
                    self.step = event.step
                if self._next and self._counts(event):
                    self._results.append(event)
            if time.monotonic() > deadline:
                return

    def _peek(self) -> None:
        """Learn only the step. With nothing to compare, the rest of the trace need not be read."""
        size = self._trace.path.stat().st_size
        if size > self._peeked_size:
            self._peeked_size = size
            self.step = max(self.step, self._trace.peek_at_step())

    def _counts(self, event: Event) -> bool:
        site = event.site
        is_result = site.kind is Kind.RESULT and site.is_main and not site.pooled
        return is_result and counts_if_unused(site, self._runs)

    def _end_step(self) -> None:
        results = self._results
        self._results = []
        first_results = self._first_runs_results()
        if results and first_results and _depths(results) != _depths(first_results):
            # Only one run recorded its ops in this step, so from here on the runs may round differently.
            self._next = None
        elif differing := _differing(_fingerprints(first_results), _fingerprints(results)):
            self.first_difference = FirstDifference(self.step, differing)
            self._next = None

    def _first_runs_results(self) -> list[Event]:
        """Read the first run's trace up to the end of the current step, and return that step's results."""
        results = []
        while self._next and self._next.step <= self.step:
            if self._next.step == self.step and self._counts(self._next):
                results.append(self._next)
            self._next = next(self._first, None)
        return results


class LiveRun:
    """Follows the traces in `folder`. If `first` is given, they are compared with the traces there."""

    def __init__(self, folder: Path, first: Path | None, infers_steps: bool) -> None:
        self._folder = folder
        self._first = first
        self._infers_steps = infers_steps
        self._processes: dict[str, _LiveProcess] = {}

    def look(self) -> None:
        """Read what has been written since the last call, for about `SECONDS_A_LOOK` at most."""
        deadline = time.monotonic() + SECONDS_A_LOOK
        for path in self._folder.glob(f"*{SUFFIX}"):
            if path.name not in self._processes:
                # The trace's first line may not have been written yet.
                with suppress(UsageError):
                    self._processes[path.name] = _LiveProcess(Trace(path), self._partner(path.name), self._infers_steps)
        # A DataLoader's workers are read last. They have no steps, and their names extend their parent's.
        for name in sorted(self._processes, key=lambda name: (not self._processes[name].step, len(name))):
            if time.monotonic() < deadline:
                self._processes[name].read(deadline)

    def _partner(self, name: str) -> Path | None:
        """Return the first run's trace of this name. Processes that share a name cannot be paired by it."""
        if self._first is None or "+" in name:
            return None
        path = self._first / name
        # Results are compared as a step ends, so a process without steps, such as a loader's worker, needs no partner.
        if path.is_file() and path.stat().st_size > 0 and Trace(path).steps():
            return path
        return None

    @property
    def step(self) -> int:
        return max((process.step for process in self._processes.values()), default=0)

    @property
    def first_difference(self) -> FirstDifference | None:
        differences = (process.first_difference for process in self._processes.values())
        return min(filter(None, differences), key=lambda difference: difference.step, default=None)


def _depths(results: list[Event]) -> set[Depth | None]:
    return {event.site.shallow for event in results}


def _fingerprints(results: list[Event]) -> dict[_ResultKey, list[int]]:
    """Return the fingerprints of the results' tensors. What a save holds beside those may be only a time."""
    fingerprints: dict[_ResultKey, list[int]] = {}
    for event in results:
        site = event.site
        for name, value in zip(site.names[: site.tensor_count], event.inputs, strict=False):
            key = _ResultKey(site.key, site.op, name or "")
            fingerprints.setdefault(key, []).append(value[FINGERPRINT])
    return fingerprints


def _differing(first: dict[_ResultKey, list[int]], second: dict[_ResultKey, list[int]]) -> tuple[tuple[str, str], ...]:
    """Return the results that both runs have equally often, and whose values differ in more than their order."""
    differing = []
    for key, values in second.items():
        first_values = first.get(key, [])
        if len(values) == len(first_values) and sorted(values) != sorted(first_values):
            differing.append((key.role, key.name))
    return tuple(dict.fromkeys(differing))
