"""Settles the results of one process that found no partner in the other run."""

from dataclasses import dataclass

from detaudit.compare.account import Fate, RunningAccount
from detaudit.compare.differences import Differences
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.events import FINGERPRINT, Event


@dataclass
class _Leftovers:
    """One run's unpaired results at one site."""

    first: Event
    taint: int
    results: int = 0
    fingerprint: int = 0


class Unpaired:
    """The unpaired results of a process. A `warm` second run may well do less than the first, and in other steps."""

    def __init__(self, account: RunningAccount, *, script: bool, warm: bool, reads_count: bool) -> None:
        self._reads_count = reads_count
        self._account, self._script, self._warm = account, script, warm
        self._series: tuple[dict[str, _Leftovers], ...] = {}, {}
        self.paired: set[str] = set()  # the keys of sites that also have paired results

    def add(self, event: Event, run: int, taint: int) -> None:
        key = event.site.exact_key if self._warm else event.site.key
        series = self._series[run].setdefault(key, _Leftovers(event, taint))
        series.results += event.results
        series.fingerprint = hash((series.fingerprint, event.constants, *_fingerprints(event)))

    def finish(self, loader: bool, only_outputs: bool) -> Differences:
        """Settle them, and return those that differ.

        Unless the process has `only_outputs`, an output that matters shows in the results that follow from it.
        """
        found = Differences()
        in_branches = [] if self._warm or loader else self._in_own_branches()
        for key in dict.fromkeys([*self._series[0], *self._series[1]]):
            first, second = (run.get(key) for run in self._series)
            for run, series, other in ((0, first, second), (1, second, first)):
                if series is None:
                    continue
                site = series.first.site
                if self._warm and other and other.results == series.results:
                    equal = other.fingerprint == series.fingerprint
                    counts = _is_users(series) and (only_outputs or site.op != Role.OUTPUT)
                    fate = Fate.EQUAL if equal else Fate.DIFFERS if counts else Fate.SKIPPED
                else:
                    fate = Fate.DIFFERS if series in in_branches else self._fate(series, run, loader)
                if site.op in READ_OR_SAVED and not self._reads_count and fate in (Fate.DIFFERS, Fate.UNPAIRED):
                    fate = Fate.UNSHOWN
                self._account.add(fate, site.op, series.results, (run,), example=site.where)
                if fate is Fate.DIFFERS:
                    found.add(site, series.first.step, None, series.fingerprint if run else 0, series.taint)
        return found

    def _fate(self, series: _Leftovers, run: int, loader: bool) -> Fate:
        site = series.first.site
        if self._warm and not run:
            return Fate.SKIPPED
        # A script may save or read something in one run only, as it does to log by the clock.
        if site.op in (Role.GRADIENT, Role.PARAMETER) or not (
            self._script or (site.op in READ_OR_SAVED and site.revision > 1)
        ):
            return Fate.READ_AHEAD if loader else Fate.DIFFERS
        return Fate.SKIPPED if self._warm else Fate.READ_AHEAD if loader else Fate.UNPAIRED

    def _in_own_branches(self) -> list[_Leftovers]:
        """The results of branches that only one run took each. They differ, unless both arrive at the same values."""
        own = [
            [
                series
                for key, series in ours.items()
                if key not in self.paired and key not in theirs and _is_users(series)
            ]
            for ours, theirs in (self._series, self._series[::-1])
        ]
        values = [sorted(value for series in run for value in _fingerprints(series.first)) for run in own]
        return own[0] + own[1] if all(own) and values[0] != values[1] else []


def _is_users(series: _Leftovers) -> bool:
    """Is it surely the user's result? With no partner, there is no telling whether a library reads its own value."""
    site = series.first.site
    return site.op != Role.READ or site.revision == 1


def _fingerprints(event: Event) -> list[int]:
    return [value[FINGERPRINT] for value in event.inputs]
