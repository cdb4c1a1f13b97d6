"""Compares one process of one run with its partner in the other, event by event."""

from collections.abc import Iterator

from detaudit.causes.origin import Origin, Symptom
from detaudit.compare.account import Fate
from detaudit.compare.align import align, align_resumed
from detaudit.compare.collectives import Senders
from detaudit.compare.comparison import Comparison
from detaudit.compare.layers import Key, Layers
from detaudit.compare.pools import Pools
from detaudit.compare.results.ordered import Outcome
from detaudit.compare.results.rules import Lone, TwoRuns, Unequal, fate_of
from detaudit.compare.results.unpaired import Unpaired
from detaudit.compare.taint import ANY_ORIGIN, Taints
from detaudit.compare.weights import Weights
from detaudit.report.model import Layer
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.events import FINGERPRINT, Event
from detaudit.trace.notes import ByArrival, LoaderWorker
from detaudit.trace.plan import Depth, Plan
from detaudit.trace.reader import Trace
from detaudit.trace.sites import Kind

_LAYER_KINDS = (Kind.ENTER, Kind.EXIT, Kind.GRADIENT, Kind.STATE)


class ProcessPair:
    """Hands each pair of events to the parts that follow differences, results and layers."""

    def __init__(
        self,
        comparison: Comparison,
        first: Trace,
        second: Trace,
        plan: Plan,
        runs: TwoRuns,
        pools: Pools,
        senders: Senders,
    ) -> None:
        self._runs = runs
        self._comparison, self._deep = comparison, plan.depth is Depth.OPS
        self._has_layers, self._follows = plan.depth is Depth.LAYERS, plan.follows_python
        self.traces, self._script = (first, second), plan.is_script
        self._taints, self._layers = Taints(first, second, pools.written, senders), Layers(second)
        self._outcome = Outcome(comparison.account, second, self._taints, runs, measured=plan.tolerance is not None)
        self._unpaired = Unpaired(comparison.account, runs)
        self._weights = Weights()

    def read(self, first: Iterator[Event], second: Iterator[Event]) -> None:
        """Pair the events of the two processes, and take in every pair."""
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
            if site.shallow or a.site.shallow or not self._deep:
                self._without_ops(a, b)
                continue
            taints = self._taints.pair(a, b)
            if site.kind is Kind.RESULT:
                self._result(a, b, taints, None)
            else:
                comparison.ops += site.kind is Kind.OP
                same = all(x[FINGERPRINT] == y[FINGERPRINT] for x, y in zip(a.outputs, b.outputs, strict=False))
                incoming = 0 if same and b.outputs else self._taints.incoming
                self._layers.of_op(b, incoming, self._taints.started)
                if self._runs.is_unsettled and self._weights.is_written_by(b) and not same:
                    for origin in self._taints.origins_of(incoming | self._taints.started):
                        origin.reaches_weights = True

    def _without_ops(self, a: Event, b: Event) -> None:
        """Take in a pair of events from a step in which either run did not record its ops."""
        site = b.site
        self._outcome.unlike |= site.shallow is not a.site.shallow
        if site.op == Role.GRADIENT and site.shallow is not a.site.shallow and site.names != a.site.names:
            for run, event in enumerate((a, b)):
                self._comparison.account.add(Fate.OTHER_DEPTH, site.op, event.results, (run,))
        elif site.kind is Kind.RESULT:
            taint = self._taints.in_gap(a, b)
            self._result(a, b, [taint] * len(b.inputs), taint)
            if self._has_layers and taint:
                self._layers.results_differ(b.step)
        elif site.kind is Kind.DRAW or site.kind is Kind.FILE:
            self._taints.pair(a, b)
        elif site.kind is Kind.GENERATOR:
            if not a.has_inputs_of(b) and self._comparison.generator is None:
                self._comparison.generator = b
        elif self._has_layers and site.kind in _LAYER_KINDS:
            if site.kind is Kind.ENTER:
                self._layers.open(site)
            self._layers.of_layer(a, b)

    def _result(self, a: Event, b: Event, taints: list[int], in_gap: int | None) -> None:
        """Take in a result that both runs have. `in_gap` is its taint if its ops were not recorded, or else None."""
        role = b.site.op
        other = a.constants != b.constants or len(a.inputs) != len(b.inputs)
        outside = (in_gap or self._taints.outside(b)) if other else 0
        self._outcome.pair(a, b, taints, outside, followed=in_gap is None)
        self._unpaired.paired.add(b.site.key)
        # What a script computes after its last update, such as an evaluation, is no further step.
        trailing = role == Role.OUTPUT and self._script and self._outcome.roles & {Role.GRADIENT, Role.PARAMETER}
        if role not in READ_OR_SAVED and not trailing:
            self._comparison.steps = max(self._comparison.steps, b.step + 1)

    def _alone(self, event: Event | None, in_first: bool) -> None:
        """Take in an event that only one run has."""
        assert event is not None
        site = event.site
        run, other = (0, self.traces[1]) if in_first else (1, self.traces[0])
        if other.ends_before(event.step):
            if site.kind is Kind.RESULT:
                fate = fate_of(Unequal(site=site, runs=self._runs, lone=Lone(is_after_cut=True)))
                self._comparison.account.add(fate, site.op, event.results, (run,))
                self._outcome.reached_alone(site)
            return
        if site.shallow or not self._deep:
            if site.kind is Kind.RESULT:
                self._lone_result(event, run, self._taints.alone_in_gap(event, in_first))
            return
        taint = self._taints.alone(event, in_first)
        if site.kind is Kind.RESULT:
            self._lone_result(event, run, taint)
        else:
            self._layers.of_op(event, taint, taint and self._taints.started)

    def _lone_result(self, event: Event, run: int, taint: int) -> None:
        self._unpaired.add(event, run, taint)
        if self._comparison.warm:
            # A run that skips its training is still a run of a program that trains.
            self._outcome.reached_alone(event.site)

    def _may_reorder(self, origins: list[Origin]) -> bool:
        """Return whether results with these origins may have come in the order in which tasks finished."""
        arrived = bool(self.traces[1].notes.of(ByArrival)) or all(
            origin.symptom in (Symptom.UNTRACED, Symptom.UNWATCHED) for origin in origins
        )
        return self._follows and arrived

    def finish(self) -> None:
        """Settle the results that are still open, and add what this process showed to the comparison."""
        comparison, differences = self._comparison, self._outcome.finish(self._may_reorder)
        outcome = self._outcome
        unpaired = self._unpaired.finish(outcome.roles, is_loader=bool(self.traces[1].notes.of(LoaderWorker)))
        comparison.sure |= bool(unpaired.first_steps) and not outcome.unlike
        comparison.sure |= bool(differences.first_steps) and not outcome.doubtful
        comparison.doubted_steps |= outcome.doubts.steps
        comparison.unlike |= outcome.unlike
        differences.absorb(unpaired)
        comparison.differences.absorb(differences)
        comparison.compared += self._outcome.compared
        comparison.roles |= self._outcome.roles
        comparison.origins += self._taints.finish(differences.taint)
        only_read = differences.taint & ~outcome.beyond_reads & ~unpaired.taint
        for origin in self._taints.origins_of(only_read) if self._runs.shows else ():
            origin.only_read = True
        # With several ranks, the table is that of the one where the difference starts.
        layers = self._layers.finish(differences.taint if self._deep else ANY_ORIGIN)
        if layers and (not comparison.layers or _start(layers) < _start(comparison.layers)):
            comparison.layers = layers


def _start(layers: dict[Key, Layer]) -> tuple[float, int]:
    """Return the step and row at which a table first differs."""
    starts = ((layer.history[0].first, index) for index, layer in enumerate(layers.values()) if layer.history)
    return min(starts, default=(float("inf"), 0))
