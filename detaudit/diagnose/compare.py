"""Compares two runs, reading each trace once."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from detaudit.diagnose.align import align
from detaudit.diagnose.layers import Key, Layers
from detaudit.diagnose.origin import Origin, Sign
from detaudit.diagnose.outcome import Differences, Outcome
from detaudit.diagnose.pools import Pools
from detaudit.diagnose.taint import Taints
from detaudit.record.plan import Depth, Plan
from detaudit.report.model import Layer, Phase
from detaudit.trace.events import ESCAPED_ROLES, FINGERPRINT, Event, Kind, Site
from detaudit.trace.reader import Trace, open_run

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
    unpaired: Counter[str] = field(default_factory=Counter)  # results that only one run has, by role

    @property
    def differs(self) -> bool:
        return bool(self.differences.first_steps)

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


def compare(first: Path, second: Path, plan: Plan) -> Comparison:
    runs, pools = (open_run(first), open_run(second)), Pools()
    comparison = Comparison(traces=(list(runs[0].values()), list(runs[1].values())))
    outcomes = []
    for process in sorted(runs[0].keys() | runs[1].keys(), key=lambda name: (len(name), name)):
        streams = [pools.sift(run[process], index) for index, run in enumerate(runs) if process in run]
        if len(streams) == 2:
            outcomes.append(_Process(comparison, runs[0][process], runs[1][process], plan, pools))
            outcomes[-1].read(*streams)
        else:
            comparison.unpaired.update(event.site.op for event in streams[0] if event.site.kind is Kind.RESULT)
    for outcome in outcomes:
        outcome.finish(pools.worked)
    comparison.compared += pools.compared
    comparison.origins += pools.origins()
    for origin, fingerprint in pools.differing_results():
        comparison.origins.append(origin)
        comparison.differences.add(origin.site, origin.step, None, fingerprint, 0)
    for fields, site, trace in comparison.notes("shared"):
        assert site is not None
        where = {"step": fields["step"], "position": -1, "process": trace.process, "rank": trace.rank}
        comparison.origins.append(Origin(sign=Sign.SHARED, site=site, escaped=True, **where))
    return comparison


class _Process:
    def __init__(self, comparison: Comparison, first: Trace, second: Trace, plan: Plan, pools: Pools) -> None:
        self._comparison, self._deep = comparison, plan.depth is Depth.OPS
        self._traces, self._script = (first, second), plan.script
        self._taints, self._layers = Taints(first, second, pools.written), Layers(second)
        self._outcome = Outcome(plan.script, measured=plan.tolerance is not None)

    def read(self, first: Iterator[Event], second: Iterator[Event]) -> None:
        comparison, outcome = self._comparison, self._outcome
        for a, b in align(first, second):
            if b is not None and outcome.waiting and b.site.kind is not Kind.RESULT:
                outcome.follow(b)
            if a is None or b is None:
                self._alone(a or b, in_first=b is None)
                continue
            site = b.site
            comparison.phases.add(site.phase)
            taints = self._taints.pair(a, b) if self._deep else [1] * min(len(a.inputs), len(b.inputs))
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
        other = a.constants != b.constants or len(a.inputs) != len(b.inputs)
        self._outcome.pair(a, b, taints, self._taints.outside(b) if other else 0)
        # What a script computes after its last update, such as an evaluation, is no further step.
        trailing = b.site.op == "output" and self._script and self._outcome.roles & {"gradient", "parameter"}
        if b.site.op not in ESCAPED_ROLES and not trailing:
            self._comparison.steps = max(self._comparison.steps, b.step + 1)
        if not self._deep and any(x[FINGERPRINT] != y[FINGERPRINT] for x, y in zip(a.inputs, b.inputs, strict=False)):
            self._layers.results_differ(b.step)

    def _alone(self, event: Event | None, in_first: bool) -> None:
        assert event is not None
        if self._traces[in_first].ends_before(event.step):
            return
        taint = self._taints.alone(event, in_first)
        if event.site.kind is Kind.RESULT:
            self._comparison.unpaired[event.site.op] += 1
            self._outcome.alone(event, int(not in_first), taint)
        elif self._deep:
            self._layers.of_op(event, taint, taint and self._taints.started)

    def finish(self, pooled: bool) -> None:
        comparison, differences = self._comparison, self._outcome.finish(pooled)
        comparison.differences.absorb(differences)
        comparison.compared += self._outcome.compared
        comparison.roles |= self._outcome.roles
        if self._deep:
            comparison.origins += self._taints.finish(differences.taint)
        # With several ranks, the table is that of the one where the difference starts.
        layers = self._layers.finish(differences.taint if self._deep else -1)
        if layers and (not comparison.layers or _start(layers) < _start(comparison.layers)):
            comparison.layers = layers


def _start(layers: dict[Key, Layer]) -> tuple[float, int]:
    starts = ((layer.history[0].first, index) for index, layer in enumerate(layers.values()) if layer.history)
    return min(starts, default=(float("inf"), 0))
