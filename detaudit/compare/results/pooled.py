"""Compares the results of threads and process pools site by site, in any order.

Each run's results at one site are hashed and summed. Their order counts only if a single thread, which belongs to no
pool, made them all.
"""

import itertools
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field, replace

from detaudit.causes.origin import Origin, Symptom
from detaudit.compare.account import Fate, RunningAccount
from detaudit.compare.results.libraries import is_trial
from detaudit.compare.results.rules import Lone, TwoRuns, Unequal, fate_of
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.events import FINGERPRINT, FORM, NO_STORAGE, STORAGE, Event
from detaudit.trace.notes import LoaderWorker, SeveralThreads
from detaudit.trace.reader import Trace
from detaudit.trace.sites import Kind, Site, in_pool


def _per_run() -> list[int]:
    return [0, 0]


@dataclass(slots=True, eq=False)
class _Series:
    """The results of one site. Each list has one entry for each run."""

    site: Site
    step: int
    trace: Trace
    scalar: bool
    events: list[int] = field(default_factory=_per_run)
    results: list[int] = field(default_factory=_per_run)
    # `sums` adds up the fingerprints, and `chains` hashes them in order.
    sums: list[int] = field(default_factory=_per_run)
    chains: list[int] = field(default_factory=_per_run)
    # This sum leaves out the results that nothing used.
    used: list[int] = field(default_factory=_per_run)
    # The ops around all of these results were recorded.
    followed: bool = True
    # This many of the first run's values could not be read.
    unreadable: int = 0
    traces: set[Trace] = field(default_factory=set)


class PooledResults:
    """Gathers the pooled results of all processes of both runs, and then gives each site a fate."""

    def __init__(self, *, has_ops: bool) -> None:
        self._has_ops = has_ops
        self._series: dict[Hashable, _Series] = {}
        self.compared = self.steps = 0
        self.roles: set[str] = set()

    def take(self, trace: Trace, events: Iterator[Event], run: int) -> Iterator[Event]:
        """Yield all events unchanged, and gather the pooled results among them.

        A result counts as used once any thread reads it, or if it is the last output.
        """
        # These results wait for a use, by their storage.
        waiting: dict[int, list[tuple[_Series, int]]] = {}
        last: list[tuple[_Series, int]] = []
        for event in events:
            site = event.site
            if site.kind is Kind.RESULT:
                if site.op == Role.OUTPUT and site.revision == 1:
                    last = []
                if site.pooled:
                    series = self._add(trace, event, run)
                    series.used[run] += event.constants
                    may_be_unused = site.op in (Role.OUTPUT, Role.GRADIENT) and self._is_followed(site)
                    for slot, value in enumerate(event.inputs):
                        result = series, hash((slot, value[FINGERPRINT]))
                        if not may_be_unused or value[STORAGE] == NO_STORAGE:
                            _use([result], run)
                            continue
                        waiting.setdefault(value[STORAGE], []).append(result)
                        if site.op == Role.OUTPUT:
                            last.append(result)
            elif waiting:
                for value in event.inputs:
                    _use(waiting.pop(value[STORAGE], []), run)
                for value in event.outputs:
                    waiting.pop(value[STORAGE], None)
            yield event
        _use([output for outputs in waiting.values() for output in outputs if output in last], run)

    def _is_followed(self, site: Site) -> bool:
        return self._has_ops and not site.shallow

    def _add(self, trace: Trace, event: Event, run: int) -> _Series:
        key = event.site.key, trace.rank
        if key not in self._series:
            scalar = all(trace.is_scalar(value[FORM]) for value in event.inputs)
            self._series[key] = _Series(event.site, event.step, trace, scalar)
        series, fingerprint = self._series[key], hash((event.constants, *(v[FINGERPRINT] for v in event.inputs)))
        series.events[run] += 1
        series.followed &= self._is_followed(event.site)
        series.sums[run] += fingerprint
        series.results[run] += event.results
        series.chains[run] = hash((series.chains[run], fingerprint))
        series.traces.add(trace)
        if event.site.op in (Role.GRADIENT, Role.PARAMETER):
            self.steps = max(self.steps, event.step + 1)
        if not run:
            series.unreadable += sum(not (v[FINGERPRINT] or trace.is_empty(v[FORM])) for v in event.inputs)
        return series

    def settle(
        self, account: RunningAccount, origins: list[Origin], runs: TwoRuns, roles: Collection[str]
    ) -> Iterator[tuple[Origin, int]]:
        """Account for the results. Yield those that differ, each with a fingerprint of the second run's values.

        `roles` are those of the results that are not pooled.
        """
        roles = {*roles, *(series.site.op for series in self._series.values())}
        for series in self._series.values():
            site, fate = series.site, _fate(series, origins, runs, roles)
            if series.results[0] == series.results[1]:
                unreadable = series.unreadable if fate is Fate.EQUAL else 0
                account.add(Fate.UNREADABLE, site.op, unreadable, example=site.where)
                account.add(fate, site.op, series.results[0] - unreadable, example=site.where)
                if fate in (Fate.EQUAL, Fate.DIFFERS, Fate.REORDERED):
                    self.compared += series.results[0] - unreadable
                    self.roles.add(site.op)
            else:
                for run, count in enumerate(series.results):
                    account.add(fate, site.op, count, (run,), example=site.where)
            if fate is Fate.DIFFERS:
                reordered = series.sums[0] == series.sums[1]
                symptom = Symptom.SWAP if reordered else Symptom.UNTRACED
                origin = Origin(
                    symptom=symptom if series.followed else Symptom.UNWATCHED,
                    site=site,
                    step=series.step,
                    position=-1,
                    process=series.trace.process,
                    rank=series.trace.rank,
                    relevant=True,
                    only_read=site.op in READ_OR_SAVED and bool(runs.shows),
                    left_torch=True,
                )
                yield origin, (series.chains if reordered else series.sums)[1]


def _use(outputs: list[tuple[_Series, int]], run: int) -> None:
    for series, fingerprint in outputs:
        series.used[run] += fingerprint


def _fate(series: _Series, origins: list[Origin], runs: TwoRuns, roles: Collection[str]) -> Fate:
    """Return the one fate of all results of a site. `origins` are all that were found in pooled work."""
    site, traces = series.site, series.traces
    if series.events[0] != series.events[1]:
        lone = Lone(
            is_after_cut=any(trace.end and trace.end.stopped for trace in traces),
            is_in_loader=any(trace.notes.of(LoaderWorker) for trace in traces),
        )
        return fate_of(Unequal(site=site, runs=runs, lone=lone))
    has_same_values = series.sums[0] == series.sums[1]
    if has_same_values and (series.chains[0] == series.chains[1] or not _has_one_thread(series)):
        return Fate.EQUAL
    result = Unequal(
        site=site,
        runs=runs,
        is_scalar=series.scalar,
        is_used=has_same_values or series.used[0] != series.used[1],
        is_reordered=has_same_values,
        roles=roles,
    )
    # Which origin reaches it is not known, so a rule is met if any one of them would meet it.
    each_alone = (replace(result, origins=[origin], is_trial=is_trial(site, [origin])) for origin in origins)
    fates = map(fate_of, itertools.chain([result], each_alone))
    return next((fate for fate in fates if fate is not Fate.DIFFERS), Fate.DIFFERS)


def _has_one_thread(series: _Series) -> bool:
    """Return whether one of the program's own threads made all these results. Only then can order count."""
    site, traces = series.site, series.traces
    threads = (note.site.key for trace in traces for note in trace.notes.of(SeveralThreads))
    return len(traces) == 2 and not in_pool(site.stack) and site.key not in threads
