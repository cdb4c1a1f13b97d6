"""Compares one process of one run with its partner in the other, event by event."""

import math
from collections.abc import Iterator

from detaudit.causes.origin import Origin, Symptom
from detaudit.compare.account import Fate
from detaudit.compare.align import Pair, align, align_resumed
from detaudit.compare.comparison import Comparison
from detaudit.compare.layers import Key, Layers
from detaudit.compare.origins.found import ANY_ORIGIN
from detaudit.compare.origins.pools import Pools
from detaudit.compare.origins.senders import Senders
from detaudit.compare.origins.taint import Taints
from detaudit.compare.results.ordered import OrderedResults
from detaudit.compare.results.rules import Lone, TwoRuns, Unequal, fate_of
from detaudit.compare.results.unpaired import Unpaired
from detaudit.compare.weights import Weights
from detaudit.report.model import Layer
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.events import FINGERPRINT, Event
from detaudit.trace.notes import ByArrival, LoaderWorker
from detaudit.trace.plan import Plan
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
        self.first = first
        self.second = second
        self._comparison = comparison
        self._runs = runs
        self._has_ops = plan.records_ops
        self._has_layers = plan.records_layers
        self._follows_python = plan.follows_python
        self._taints = Taints(first, second, pools.written, senders)
        self._found = self._taints.found
        self._layers = Layers(second)
        is_measured = plan.tolerance is not None
        self._results = OrderedResults(comparison.account, second, self._taints, runs, is_measured=is_measured)
        self._unpaired = Unpaired(comparison.account, runs)
        self._weights = Weights()

    def read(self, first: Iterator[Event], second: Iterator[Event]) -> None:
        """Pair the events of the two processes, and take in every pair."""
        phases = self._comparison.phases
        unused = self._results.unused
        for a, b in self._aligned(first, second):
            if b is None:
                assert a is not None
                self._alone(a, in_first=True)
                continue
            site = b.site
            if unused.waiting and site.kind is not Kind.RESULT:
                self._results.follow(b)
            if a is None:
                self._alone(b, in_first=False)
                continue
            phases.add(site.phase)
            if site.shallow or a.site.shallow or not self._has_ops:
                self._without_ops(a, b)
            elif site.kind is Kind.RESULT:
                self._result_with_ops(a, b)
            else:
                self._op(a, b)

    def _aligned(self, first: Iterator[Event], second: Iterator[Event]) -> Iterator[Pair]:
        if not self._runs.is_warm:
            return align(first, second, exact=False)
        skipped_steps = self.first.steps() - self.second.steps()
        if skipped_steps <= 0:
            return align(first, second, exact=True)
        self._comparison.resumed = True
        return align_resumed(first, second, skipped_steps)

    def _op(self, a: Event, b: Event) -> None:
        """Take in any event but a result, from a step in which both runs recorded their ops."""
        self._taints.pair(a, b)
        if b.site.kind is Kind.OP:
            self._comparison.ops += 1
        outputs_differ = False
        for x, y in zip(a.outputs, b.outputs, strict=False):
            if x[FINGERPRINT] != y[FINGERPRINT]:
                outputs_differ = True
        passed_on = self._taints.incoming
        if b.outputs and not outputs_differ:
            # An op whose outputs are equal has passed on none of the differences in its inputs.
            passed_on = 0
        self._layers.of_op(b, passed_on, self._found.started)
        if self._runs.is_unsettled and self._weights.is_written_by(b) and outputs_differ:
            for origin in self._found.of(passed_on | self._found.started):
                origin.reaches_weights = True

    def _without_ops(self, a: Event, b: Event) -> None:
        """Take in a pair of events from a step in which either run did not record its ops."""
        site = b.site
        if site.shallow is not a.site.shallow:
            self._results.depths_differ = True
            if site.op == Role.GRADIENT and site.names != a.site.names:
                for run, event in enumerate((a, b)):
                    self._comparison.account.add(Fate.OTHER_DEPTH, site.op, event.results, (run,))
                return
        if site.kind is Kind.RESULT:
            self._result_without_ops(a, b)
        elif site.kind is Kind.DRAW or site.kind is Kind.FILE:
            self._taints.pair(a, b)
        elif site.kind is Kind.GENERATOR:
            if not a.has_inputs_of(b) and self._comparison.generator is None:
                self._comparison.generator = b
        elif self._has_layers and site.kind in _LAYER_KINDS:
            self._layers.of_layer(a, b)

    def _result_with_ops(self, a: Event, b: Event) -> None:
        taints = self._taints.pair(a, b)
        structure_taint = 0
        if _differ_in_structure(a, b):
            # Only Python can have made the containers differ, or the number of their values.
            structure_taint = self._found.add(Symptom.CONSTANT, b)
        self._results.pair(a, b, taints, structure_taint, has_ops=True)
        self._note_paired(b)

    def _result_without_ops(self, a: Event, b: Event) -> None:
        taint = self._taints.pair_without_ops(a, b)
        structure_taint = taint if _differ_in_structure(a, b) else 0
        self._results.pair(a, b, [taint] * len(b.inputs), structure_taint, has_ops=False)
        self._note_paired(b)
        if self._has_layers and taint:
            self._layers.results_differ(b.step)

    def _note_paired(self, result: Event) -> None:
        """Note that both runs have this result, and so have come as far as its step."""
        self._unpaired.paired.add(result.site.key)
        role = result.site.op
        if role in READ_OR_SAVED:
            return
        # What a script computes after its last update, such as an evaluation, is no further step.
        has_trained = not self._results.roles.isdisjoint((Role.GRADIENT, Role.PARAMETER))
        if role == Role.OUTPUT and self._runs.infers_steps and has_trained:
            return
        self._comparison.steps = max(self._comparison.steps, result.step + 1)

    def _alone(self, event: Event, in_first: bool) -> None:
        """Take in an event that only one run has."""
        site = event.site
        is_result = site.kind is Kind.RESULT
        run = 0 if in_first else 1
        other_trace = self.second if in_first else self.first
        if other_trace.ends_before(event.step):
            if is_result:
                fate = fate_of(Unequal(site=site, runs=self._runs, lone=Lone(is_after_cut=True)))
                self._comparison.account.add(fate, site.op, event.results, (run,))
                self._results.reached_alone(site)
        elif site.shallow or not self._has_ops:
            if is_result:
                self._lone_result(event, run, self._taints.alone_without_ops(event, in_first))
        elif is_result:
            self._lone_result(event, run, self._taints.alone(event, in_first))
        else:
            taint = self._taints.alone(event, in_first)
            started = self._found.started if taint else 0
            self._layers.of_op(event, taint, started)

    def _lone_result(self, event: Event, run: int, taint: int) -> None:
        self._unpaired.add(event, run, taint)
        if self._runs.is_warm:
            # A run that skips its training is still a run of a program that trains.
            self._results.reached_alone(event.site)

    def _may_reorder(self, origins: list[Origin]) -> bool:
        """Return whether results with these origins may have come in the order in which tasks finished."""
        if not self._follows_python:
            return False
        if self.second.notes.of(ByArrival):
            return True
        return all(origin.symptom in (Symptom.UNTRACED, Symptom.UNLOCATED) for origin in origins)

    def finish(self) -> None:
        """Settle the results that are still open, and add what this process showed to the comparison."""
        comparison = self._comparison
        results = self._results
        differences = results.finish(self._may_reorder)
        unpaired = self._unpaired.finish(results.roles, is_loader=bool(self.second.notes.of(LoaderWorker)))
        comparison.differs_for_sure |= bool(differences.first_steps) and not results.is_doubtful
        comparison.differs_for_sure |= bool(unpaired.first_steps) and not results.depths_differ
        comparison.doubted_steps |= results.doubts.steps
        comparison.depths_differ |= results.depths_differ
        comparison.compared += results.compared
        comparison.roles |= results.roles
        differences.absorb(unpaired)
        comparison.differences.absorb(differences)
        comparison.origins += self._taints.finish(differences.taint)
        comparison.hidden_constants += self._found.hidden_constants.values()
        if self._runs.output_differs:
            only_read = differences.taint & ~results.taint_beyond_reads & ~unpaired.taint
            for origin in self._found.of(only_read):
                origin.only_read = True
        self._offer_layers(differences.taint)

    def _offer_layers(self, taint: int) -> None:
        """Give the comparison this process's layer table, unless that of another process differs sooner."""
        relevant = taint if self._has_ops else ANY_ORIGIN
        layers = self._layers.finish(relevant)
        so_far = self._comparison.layers
        if not so_far or _first_difference(layers) < _first_difference(so_far):
            self._comparison.layers = layers


def _differ_in_structure(a: Event, b: Event) -> bool:
    return a.constants != b.constants or len(a.inputs) != len(b.inputs)


def _first_difference(layers: dict[Key, Layer]) -> tuple[float, int]:
    """Return the step and row at which a table first differs."""
    starts = [(layer.history[0].first, index) for index, layer in enumerate(layers.values()) if layer.history]
    return min(starts, default=(math.inf, 0))
