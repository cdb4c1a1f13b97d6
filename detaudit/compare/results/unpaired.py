"""Settles the results of one process that found no partner in the other run."""

from collections.abc import Collection
from dataclasses import dataclass

from detaudit.compare.account import Fate, RunningAccount
from detaudit.compare.differences import Differences
from detaudit.compare.results.rules import Lone, TwoRuns, Unequal, fate_of, is_read_by_library
from detaudit.trace.events import FINGERPRINT, Event


@dataclass
class _Leftovers:
    """One run's unpaired results at one site."""

    first: Event
    taint: int
    results: int = 0
    fingerprint: int = 0


class Unpaired:
    """The unpaired results of a process. A warm second run may well do less than the first, and in other steps."""

    def __init__(self, account: RunningAccount, runs: TwoRuns) -> None:
        self._account = account
        self._runs = runs
        self._series: tuple[dict[str, _Leftovers], ...] = {}, {}
        # The sites with these keys also have paired results.
        self.paired: set[str] = set()

    def add(self, event: Event, run: int, taint: int) -> None:
        key = event.site.exact_key if self._runs.is_warm else event.site.key
        series = self._series[run].setdefault(key, _Leftovers(event, taint))
        series.results += event.results
        series.fingerprint = hash((series.fingerprint, event.constants, *_fingerprints(event)))

    def finish(self, roles: Collection[str], *, is_loader: bool) -> Differences:
        """Give each unpaired result its fate, and return those that differ. `roles` are those of the paired results."""
        found = Differences()
        is_warm = self._runs.is_warm
        in_branches = [] if is_warm or is_loader else self._in_own_branches()
        for key in dict.fromkeys([*self._series[0], *self._series[1]]):
            first, second = (run.get(key) for run in self._series)
            for run, series, other in ((0, first, second), (1, second, first)):
                if series is None:
                    continue
                site = series.first.site
                # A warm run may make the same results in other steps, so a site's results are compared as a whole.
                twin = other if is_warm and other and other.results == series.results else None
                if twin and twin.fingerprint == series.fingerprint:
                    fate = Fate.EQUAL
                else:
                    has_counterpart = twin is not None or series in in_branches
                    lone = Lone(in_first=not run, is_in_loader=is_loader, has_counterpart=has_counterpart)
                    fate = fate_of(Unequal(site=site, runs=self._runs, lone=lone, roles=roles))
                self._account.add(fate, site.op, series.results, (run,), example=site.where)
                if fate is Fate.DIFFERS:
                    found.add(site, series.first.step, None, series.fingerprint if run else 0, series.taint)
        return found

    def _in_own_branches(self) -> list[_Leftovers]:
        """Return the results that differ because each run took a branch of its own.

        The list is empty if only one run has such results, or if both branches arrive at the same values.
        """
        own = [
            [
                series
                for key, series in ours.items()
                if key not in self.paired and key not in theirs and not is_read_by_library(series.first.site)
            ]
            for ours, theirs in (self._series, self._series[::-1])
        ]
        values = [sorted(value for series in run for value in _fingerprints(series.first)) for run in own]
        return own[0] + own[1] if all(own) and values[0] != values[1] else []


def _fingerprints(event: Event) -> list[int]:
    return [value[FINGERPRINT] for value in event.inputs]
