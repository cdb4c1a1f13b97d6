"""Settles the results of one process that found no partner in the other run."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from detaudit.compare.account import Fate, RunningAccount
from detaudit.compare.differences import Differences
from detaudit.compare.results.rules import Lone, TwoRuns, Unequal, fate_of, is_read_by_library
from detaudit.trace.events import FINGERPRINT, Event


@dataclass(eq=False)
class _Leftovers:
    """One run's unpaired results at one site."""

    # This is the first of the results, with its taint.
    first: Event
    taint: int
    results: int = 0
    # This hashes all of the results in order.
    fingerprint: int = 0


class Unpaired:
    """The unpaired results of a process. A warm second run may well do less than the first, and in other steps."""

    def __init__(self, account: RunningAccount, runs: TwoRuns) -> None:
        self._account = account
        self._runs = runs
        # Each run has its leftovers by the key of their site.
        self._leftovers: tuple[dict[str, _Leftovers], ...] = ({}, {})
        # The sites with these keys also have paired results.
        self.paired: set[str] = set()

    def add(self, event: Event, run: int, taint: int) -> None:
        key = event.site.exact_key if self._runs.is_warm else event.site.key
        leftovers = self._leftovers[run].setdefault(key, _Leftovers(event, taint))
        leftovers.results += event.results
        leftovers.fingerprint = hash((leftovers.fingerprint, event.constants, *_fingerprints(event)))

    def finish(self, roles: Collection[str], *, is_loader: bool) -> Differences:
        """Give each unpaired result its fate, and return those that differ. `roles` are those of the paired results."""
        found = Differences()
        in_branches = []
        if not self._runs.is_warm and not is_loader:
            in_branches = self._in_own_branches()
        for key, run, leftovers in self._site_by_site():
            site = leftovers.first.site
            twin = self._warm_twin(key, run)
            if twin and twin.fingerprint == leftovers.fingerprint:
                fate = Fate.EQUAL
            else:
                has_counterpart = twin is not None or leftovers in in_branches
                lone = Lone(in_first=run == 0, is_in_loader=is_loader, has_counterpart=has_counterpart)
                fate = fate_of(Unequal(site=site, runs=self._runs, lone=lone, roles=roles))
            self._account.add(fate, site.op, leftovers.results, (run,), example=site.where)
            if fate is Fate.DIFFERS:
                # A signature describes the second run alone.
                fingerprint = leftovers.fingerprint if run == 1 else 0
                found.add(site, leftovers.first.step, None, fingerprint, leftovers.taint)
        return found

    def _site_by_site(self) -> Iterator[tuple[str, int, _Leftovers]]:
        """Yield all leftovers, each with its key and its run."""
        for key in self._leftovers[0] | self._leftovers[1]:
            for run, by_key in enumerate(self._leftovers):
                if key in by_key:
                    yield key, run, by_key[key]

    def _warm_twin(self, key: str, run: int) -> _Leftovers | None:
        """Return the other run's leftovers at the same site, if it has equally many and one of the runs is warm.

        A warm run may make the same results in other steps, so a site's results are compared as a whole.
        """
        twin = self._leftovers[1 - run].get(key)
        if self._runs.is_warm and twin and twin.results == self._leftovers[run][key].results:
            return twin
        return None

    def _in_own_branches(self) -> list[_Leftovers]:
        """Return the results that differ because each run took a branch of its own.

        The list is empty if only one run has such results, or if both branches arrive at the same values.
        """
        first_branch = self._at_own_sites(0)
        second_branch = self._at_own_sites(1)
        if first_branch and second_branch and _first_values(first_branch) != _first_values(second_branch):
            return first_branch + second_branch
        return []

    def _at_own_sites(self, run: int) -> list[_Leftovers]:
        """Return one run's leftovers at the sites that the other run never reached, except the reads of libraries."""
        own = []
        for key, leftovers in self._leftovers[run].items():
            is_in_both_runs = key in self.paired or key in self._leftovers[1 - run]
            if not is_in_both_runs and not is_read_by_library(leftovers.first.site):
                own.append(leftovers)
        return own


def _first_values(branch: list[_Leftovers]) -> list[int]:
    """Return the sorted fingerprints of the first result at each site."""
    fingerprints = []
    for leftovers in branch:
        fingerprints += _fingerprints(leftovers.first)
    return sorted(fingerprints)


def _fingerprints(event: Event) -> list[int]:
    return [value[FINGERPRINT] for value in event.inputs]
