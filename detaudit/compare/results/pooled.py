"""Compares the results of threads and process pools site by site, in any order.

Each run's results at one site are hashed and summed. Their order counts only if a single thread, which belongs to no
pool, made them all.
"""

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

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

    # These describe the first of the results.
    site: Site
    step: int
    trace: Trace
    is_scalar: bool
    # The recorder's notes name a site with this key. It is not that of `site` if the results are part of an event.
    noted_key: str
    events: list[int] = field(default_factory=_per_run)
    results: list[int] = field(default_factory=_per_run)
    # `sums` adds up the fingerprints, and `chains` hashes them in order.
    sums: list[int] = field(default_factory=_per_run)
    chains: list[int] = field(default_factory=_per_run)
    # This sum leaves out the results that nothing used.
    used_sums: list[int] = field(default_factory=_per_run)
    # The ops around all of these results were recorded.
    has_ops: bool = True
    # This many of the first run's values could not be read.
    unreadable: int = 0
    traces: set[Trace] = field(default_factory=set)

    @property
    def has_same_values(self) -> bool:
        """Whether both runs have the same values, in any order."""
        return self.sums[0] == self.sums[1]


class _PooledValue(NamedTuple):
    """One value of a result, which may wait for a use."""

    series: _Series
    hashed: int

    def count_as_used(self, run: int) -> None:
        self.series.used_sums[run] += self.hashed


class _Uses:
    """Notices which pooled outputs and gradients of one process are used. The last output always is."""

    def __init__(self, run: int) -> None:
        self._run = run
        # These values wait for a use, by their storage.
        self.waiting: dict[int, list[_PooledValue]] = {}
        self.last_output: list[_PooledValue] = []

    def add(self, series: _Series, event: Event, has_ops: bool) -> None:
        """Take in the values of a result, and let those wait that may stay unused."""
        role = event.site.op
        may_be_unused = has_ops and role in (Role.OUTPUT, Role.GRADIENT)
        series.used_sums[self._run] += event.constants
        for slot, value in enumerate(event.inputs):
            pooled_value = _PooledValue(series, hash((slot, value[FINGERPRINT])))
            if may_be_unused and value[STORAGE] != NO_STORAGE:
                self.waiting.setdefault(value[STORAGE], []).append(pooled_value)
                if role == Role.OUTPUT:
                    self.last_output.append(pooled_value)
            else:
                pooled_value.count_as_used(self._run)

    def follow(self, event: Event) -> None:
        """Take in an event of any thread, which may read a waiting value or write over it."""
        for value in event.inputs:
            for pooled_value in self.waiting.pop(value[STORAGE], ()):
                pooled_value.count_as_used(self._run)
        for value in event.outputs:
            self.waiting.pop(value[STORAGE], None)

    def finish(self) -> None:
        for waiting in self.waiting.values():
            for pooled_value in waiting:
                if pooled_value in self.last_output:
                    pooled_value.count_as_used(self._run)


class PooledResults:
    """Gathers the pooled results of all processes of both runs, and then gives each site a fate."""

    def __init__(self, *, has_ops: bool) -> None:
        self._has_ops = has_ops
        self._series: dict[Hashable, _Series] = {}
        # This many values were compared, and their results had these roles.
        self.compared = 0
        self.roles: set[str] = set()
        self.steps = 0

    def take(self, trace: Trace, events: Iterator[Event], run: int) -> Iterator[Event]:
        """Yield all events unchanged, and gather the pooled results among them."""
        uses = _Uses(run)
        for event in events:
            site = event.site
            if site.kind is Kind.RESULT:
                if site.op == Role.OUTPUT and site.is_main:
                    uses.last_output = []
                if site.pooled:
                    self._add_result(trace, event, run, uses)
            elif uses.waiting:
                uses.follow(event)
            yield event
        uses.finish()

    def _add_result(self, trace: Trace, event: Event, run: int, uses: _Uses) -> None:
        has_ops = self._has_ops and not event.site.shallow
        for part in _parts(event):
            series = self._series_of(trace, part, noted_key=event.site.key)
            series.has_ops &= has_ops
            _add_to_series(series, trace, part, run)
            uses.add(series, part, has_ops)
        if event.site.op in (Role.GRADIENT, Role.PARAMETER):
            self.steps = max(self.steps, event.step + 1)

    def _series_of(self, trace: Trace, event: Event, noted_key: str) -> _Series:
        key = (event.site.key, trace.rank)
        if key not in self._series:
            is_scalar = all(trace.is_scalar(value[FORM]) for value in event.inputs)
            self._series[key] = _Series(event.site, event.step, trace, is_scalar, noted_key)
        return self._series[key]

    def settle(
        self, account: RunningAccount, origins: list[Origin], runs: TwoRuns, roles: Collection[str]
    ) -> Iterator[tuple[Origin, int]]:
        """Account for the results. Yield those that differ, each with a fingerprint of the second run's values.

        `origins` are all that were found in pooled work, and `roles` are those of the results that are not pooled.
        """
        roles = {*roles, *(series.site.op for series in self._series.values())}
        for series in self._series.values():
            fate = _fate(series, origins, runs, roles)
            self._account_for(series, fate, account)
            if fate is Fate.DIFFERS:
                fingerprints = series.chains if series.has_same_values else series.sums
                yield _origin(series, runs), fingerprints[1]

    def _account_for(self, series: _Series, fate: Fate, account: RunningAccount) -> None:
        site = series.site
        if series.results[0] != series.results[1]:
            for run, count in enumerate(series.results):
                account.add(fate, site.op, count, (run,), example=site.where)
            return
        unreadable = series.unreadable if fate is Fate.EQUAL else 0
        readable = series.results[0] - unreadable
        account.add(Fate.UNREADABLE, site.op, unreadable, example=site.where)
        account.add(fate, site.op, readable, example=site.where)
        if fate in (Fate.EQUAL, Fate.DIFFERS, Fate.REORDERED):
            self.compared += readable
            self.roles.add(site.op)


def _parts(result: Event) -> list[Event]:
    """Return a result's tensors and the values beside them as separate events.

    All values of a series share one fate, and a time in a checkpoint must not decide that of its tensors.
    """
    count = result.site.tensor_count
    if count in (0, result.results):
        return [result]
    site_of_rest = replace(result.site, tensor_count=0, names=result.site.names[count:])
    tensors = result._replace(constants=0, inputs=result.inputs[:count])
    rest = result._replace(site=site_of_rest, inputs=result.inputs[count:])
    return [tensors, rest]


def _add_to_series(series: _Series, trace: Trace, event: Event, run: int) -> None:
    fingerprint = hash((event.constants, *(value[FINGERPRINT] for value in event.inputs)))
    series.events[run] += 1
    series.results[run] += event.results
    series.sums[run] += fingerprint
    series.chains[run] = hash((series.chains[run], fingerprint))
    series.traces.add(trace)
    if run == 0:
        for value in event.inputs:
            if not value[FINGERPRINT] and not trace.is_empty(value[FORM]):
                series.unreadable += 1


def _origin(series: _Series, runs: TwoRuns) -> Origin:
    """Return the origin that stands for a differing series, since no taint leads from it to its true origin."""
    if not series.has_ops:
        symptom = Symptom.UNLOCATED
    elif series.has_same_values:
        symptom = Symptom.SWAP
    else:
        symptom = Symptom.UNTRACED
    return Origin(
        symptom=symptom,
        site=series.site,
        step=series.step,
        position=-1,
        process=series.trace.process,
        rank=series.trace.rank,
        relevant=True,
        only_read=series.site.op in READ_OR_SAVED and bool(runs.output_differs),
        left_torch=True,
    )


def _fate(series: _Series, origins: list[Origin], runs: TwoRuns, roles: Collection[str]) -> Fate:
    """Return the one fate of all results of a site."""
    site = series.site
    if series.events[0] != series.events[1]:
        lone = Lone(
            is_after_cut=any(trace.end and trace.end.stopped for trace in series.traces),
            is_in_loader=any(trace.notes.of(LoaderWorker) for trace in series.traces),
        )
        return fate_of(Unequal(site=site, runs=runs, lone=lone))
    has_same_order = series.chains[0] == series.chains[1]
    if series.has_same_values and (has_same_order or not _has_one_thread(series)):
        return Fate.EQUAL
    result = Unequal(
        site=site,
        runs=runs,
        is_scalar=series.is_scalar,
        is_used=series.has_same_values or series.used_sums[0] != series.used_sums[1],
        is_reordered=series.has_same_values,
        roles=roles,
    )
    fate = fate_of(result)
    # Which origin reaches the result is not known, so a rule is met if any one of them would meet it.
    for origin in origins:
        if fate is not Fate.DIFFERS:
            break
        fate = fate_of(replace(result, origins=[origin], is_trial=is_trial(site, [origin])))
    return fate


def _has_one_thread(series: _Series) -> bool:
    """Return whether one of the program's own threads made all these results. Only then can order count."""
    is_one_process = len(series.traces) == 2
    if not is_one_process or in_pool(series.site.stack):
        return False
    for trace in series.traces:
        if any(note.site.key == series.noted_key for note in trace.notes.of(SeveralThreads)):
            return False
    return True
