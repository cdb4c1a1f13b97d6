"""Compares two runs, reading each trace once."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from detaudit.causes.origin import Origin, Symptom
from detaudit.compare.align import align, align_resumed
from detaudit.compare.layers import Key, Layers
from detaudit.compare.outcome import Differences, Outcome
from detaudit.compare.pooled_results import PooledResults
from detaudit.compare.pools import Pools
from detaudit.compare.processes import pair_processes
from detaudit.compare.taint import Taints
from detaudit.compare.tally import Fate, Tally
from detaudit.compare.unpaired import Unpaired
from detaudit.report.model import Layer
from detaudit.terms import Phase
from detaudit.trace.events import FINGERPRINT, LABEL, READ_OR_SAVED, REVISION, Event, Kind, Site
from detaudit.trace.plan import Depth, Plan
from detaudit.trace.reader import Trace, open_run, unrecorded

_LAYER_KINDS = (Kind.ENTER, Kind.EXIT, Kind.GRADIENT, Kind.STATE)


class Note(NamedTuple):
    """A remark of the recorder, with the site that it is about."""

    fields: dict[str, Any]
    site: Site | None
    trace: Trace


@dataclass(eq=False)
class Comparison:
    differences: Differences = field(default_factory=Differences)
    origins: list[Origin] = field(default_factory=list)
    layers: dict[Key, Layer] = field(default_factory=dict)
    traces: tuple[list[Trace], list[Trace]] = field(default_factory=lambda: ([], []))
    compared: int = 0
    roles: set[str] = field(default_factory=set)
    ops: int = 0
    steps: int = 0
    phases: set[Phase] = field(default_factory=set)
    tally: Tally = field(default_factory=Tally)
    unrecorded: list[str] = field(default_factory=list)  # commands
    printed_differs: bool = False
    files_differ: tuple[str, ...] = ()  # text files that both runs wrote
    warm: bool = False  # the second run read files that an earlier one wrote
    added: bool = False  # and has results that the first lacks
    resumed: bool = False  # and made fewer steps

    @property
    def differs(self) -> bool:
        return bool(self.differences.first_steps)

    @property
    def text_differs(self) -> bool:
        """Text is no result, since it may hold the time. But it tells whether something else has mattered."""
        return self.printed_differs or bool(self.files_differ)

    def slim(self) -> None:
        """Drop what the round's first comparison also has, so that memory does not grow with the runs."""
        self.layers = {key: layer for key, layer in self.layers.items() if layer.history}
        self.traces[0].clear()
        for trace in self.traces[1]:
            trace.slim()

    def notes(self, kind: str, runs: tuple[int, ...] = (0, 1)) -> Iterator[Note]:
        for trace in (trace for run in runs for trace in self.traces[run]):
            for fields in trace.notes.get(kind, ()):
                yield Note(fields, trace.sites[fields["site"]] if "site" in fields else None, trace)


def compare(
    first: Path, second: Path, plan: Plan, *, warm: bool = False, files_differ: tuple[str, ...] = ()
) -> Comparison:
    """With `warm`, the second run has read files that an earlier one wrote, and the first has not."""
    runs = list(open_run(first).values()), list(open_run(second).values())
    pools, pooled = Pools(), PooledResults()
    comparison = Comparison(traces=runs, warm=warm, unrecorded=sorted({*unrecorded(first), *unrecorded(second)}))
    comparison.files_differ = files_differ
    revision = min((trace.revision for run in runs for trace in run), default=REVISION)
    processes = []
    for pair in pair_processes(*runs):
        streams = [
            pools.sift(trace, pooled.take(trace, _events(trace, run, revision, comparison.tally), run), run)
            for run, trace in enumerate(pair)
            if trace
        ]
        if pair[0] and pair[1]:
            processes.append(_ProcessPair(comparison, pair[0], pair[1], plan, pools))
            processes[-1].read(*streams)
        else:
            _lone_process(comparison, streams[0], run=int(pair[0] is None))
    for process in processes:
        process.finish()
    comparison.origins += (in_pools := pools.origins())
    warm_ups = plan.script and bool((comparison.roles | pooled.seen_roles) - {"output"})
    for origin, fingerprint in pooled.settle(comparison.tally, in_pools, warm=warm, warm_ups=warm_ups):
        comparison.origins.append(origin)
        comparison.differences.add(origin.site, origin.step, None, fingerprint, 0)
    comparison.compared += pooled.compared
    comparison.roles |= pooled.roles
    comparison.ops += pools.ops
    comparison.phases |= pools.phases
    comparison.steps = max(comparison.steps, pooled.steps)
    comparison.tally.close([sum(trace.results for trace in run) for run in runs])
    racing = [process.traces[1] for process in processes if process.ends_differ("turns")]
    for kind, symptom in (("shared", Symptom.SHARED), ("unordered", Symptom.ARRIVAL)):
        for fields, site, trace in comparison.notes(kind):
            assert site is not None
            where = {"step": fields["step"], "position": -1, "process": trace.process, "rank": trace.rank}
            raced = site.random and trace in racing and comparison.text_differs
            comparison.origins.append(Origin(symptom=symptom, site=site, left_torch=True, relevant=raced, **where))
            if raced:  # the same values may have gone to other threads, which no result shows
                comparison.differences.add_text(fields["step"], trace.ending("turns"))
    return comparison


def _events(trace: Trace, run: int, revision: int, tally: Tally) -> Iterator[Event]:
    """Those that both runs could have recorded."""
    if trace.revision == revision:
        yield from trace.events()
        return
    for event in trace.events():
        if event.site.revision <= revision:
            yield event
        elif event.site.kind is Kind.RESULT:
            tally.add(Fate.NEWER, event.site.op, event.results, (run,), example=event.site.where)


def _lone_process(comparison: Comparison, events: Iterator[Event], run: int) -> None:
    for event in events:
        if event.site.kind is Kind.RESULT:
            fate = Fate.SKIPPED if comparison.warm else Fate.OTHER_PROCESS
            comparison.tally.add(fate, event.site.op, event.results, (run,), example=event.site.where)
            comparison.added |= comparison.warm and bool(run)


class _ProcessPair:
    def __init__(self, comparison: Comparison, first: Trace, second: Trace, plan: Plan, pools: Pools) -> None:
        self._comparison, self._deep = comparison, plan.depth is Depth.OPS
        self.traces, self._script = (first, second), plan.script
        self._taints, self._layers = Taints(first, second, pools.written), Layers(second)
        measured = plan.tolerance is not None
        self._outcome = Outcome(comparison.tally, second, self._taints.origins_of, plan.script, measured)
        self._unpaired = Unpaired(comparison.tally, script=plan.script, warm=comparison.warm)

    def read(self, first: Iterator[Event], second: Iterator[Event]) -> None:
        comparison, outcome = self._comparison, self._outcome
        skipped = self.traces[0].steps() - self.traces[1].steps() if comparison.warm else 0
        comparison.resumed |= skipped > 0
        for a, b in align_resumed(first, second, skipped) if skipped > 0 else align(first, second, comparison.warm):
            if b is not None and outcome.waiting and b.site.kind is not Kind.RESULT:
                outcome.follow(b)
            if a is None or b is None:
                self._alone(a or b, in_first=b is None)
                continue
            site = b.site
            comparison.phases.add(site.phase)
            followed = self._deep and site.op != LABEL
            taints = self._taints.pair(a, b) if followed else [1] * min(len(a.inputs), len(b.inputs))
            if site.kind is Kind.RESULT:
                self._result(a, b, taints)
            elif self._deep:
                comparison.ops += site.kind is Kind.OP
                same = all(x[FINGERPRINT] == y[FINGERPRINT] for x, y in zip(a.outputs, b.outputs, strict=False))
                carried = 0 if same and b.outputs else self._taints.carried
                self._layers.of_op(b, carried, self._taints.started)
            elif site.kind in _LAYER_KINDS:
                if site.kind is Kind.ENTER:
                    self._layers.open(site)
                self._layers.of_layer(a, b)

    def _result(self, a: Event, b: Event, taints: list[int]) -> None:
        role = b.site.op
        if role == LABEL and a.site.names != b.site.names:
            for run, event in enumerate((a, b)):
                self._unpaired.add(event, run, 0)
            return
        other = a.constants != b.constants or len(a.inputs) != len(b.inputs)
        self._outcome.pair(a, b, taints, self._taints.outside(b) if other else 0)
        self._unpaired.paired.add(b.site.key)
        # What a script computes after its last update, such as an evaluation, is no further step.
        trailing = role == "output" and self._script and self._outcome.roles & {"gradient", "parameter"}
        if role not in READ_OR_SAVED and not trailing:
            self._comparison.steps = max(self._comparison.steps, b.step + 1)
        if not self._deep and any(x[FINGERPRINT] != y[FINGERPRINT] for x, y in zip(a.inputs, b.inputs, strict=False)):
            self._layers.results_differ(b.step)

    def _alone(self, event: Event | None, in_first: bool) -> None:
        assert event is not None
        site, run = event.site, int(not in_first)
        if self.traces[in_first].ends_before(event.step):
            if site.kind is Kind.RESULT:
                self._comparison.tally.add(Fate.CUT_OFF, site.op, event.results, (run,))
            return
        taint = self._taints.alone(event, in_first)
        if site.kind is Kind.RESULT:
            self._unpaired.add(event, run, taint)
            if self._comparison.warm:
                self._outcome.reached(site)
        elif self._deep:
            self._layers.of_op(event, taint, taint and self._taints.started)

    def _may_reorder(self, origins: list[Origin]) -> bool:
        """Tasks finish in no fixed order. That is harmless only if the program goes on to print the same."""
        arrived = "by_arrival" in self.traces[1].notes or all(origin.symptom is Symptom.UNTRACED for origin in origins)
        return self._deep and arrived and not self.ends_differ("printed")

    def ends_differ(self, field: str) -> bool:
        return len({trace.ending(field) for trace in self.traces} - {None}) > 1

    def finish(self) -> None:
        comparison, differences = self._comparison, self._outcome.finish(self._may_reorder)
        differences.absorb(self._unpaired.finish("loader" in self.traces[1].notes, self._outcome.roles <= {"output"}))
        comparison.differences.absorb(differences)
        comparison.compared += self._outcome.compared
        comparison.roles |= self._outcome.roles
        comparison.added |= self._unpaired.added
        comparison.printed_differs |= self.ends_differ("printed") or self.ends_differ("pieces")
        if self._deep:
            comparison.origins += self._taints.finish(differences.taint)
        # With several ranks, the table is that of the one where the difference starts.
        layers = self._layers.finish(differences.taint if self._deep else -1)
        if layers and (not comparison.layers or _start(layers) < _start(comparison.layers)):
            comparison.layers = layers


def _start(layers: dict[Key, Layer]) -> tuple[float, int]:
    starts = ((layer.history[0].first, index) for index, layer in enumerate(layers.values()) if layer.history)
    return min(starts, default=(float("inf"), 0))
