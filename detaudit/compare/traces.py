"""Compares two runs. `compare` is the way into this package.

It pairs the processes and compares what they printed and wrote. Then it streams each trace's events through filters
that drop what an older recording lacks and take out pooled work. A `ProcessPair` compares the rest in order. Last come
the origins that only the recorder's notes or the printed and written output show.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from detaudit.causes.origin import Origin, Symptom
from detaudit.compare.account import Fate
from detaudit.compare.comparison import Comparison
from detaudit.compare.origins.noted import add_noted_origins
from detaudit.compare.origins.pools import Pools
from detaudit.compare.origins.senders import Senders
from detaudit.compare.overlap import Overlap
from detaudit.compare.process_pair import ProcessPair
from detaudit.compare.processes import TracePair, pair_processes
from detaudit.compare.results.pooled import PooledResults
from detaudit.compare.results.rules import Lone, TwoRuns, Unequal, fate_of
from detaudit.compare.written.runs import compare_written
from detaudit.interrupts import collector_paused
from detaudit.terms import Role
from detaudit.trace.events import Event
from detaudit.trace.notes import ShallowWorker
from detaudit.trace.plan import Plan, RecordRun
from detaudit.trace.reader import Trace, open_run, unrecorded
from detaudit.trace.sites import Kind
from detaudit.written.record import Written


class WrittenPair(NamedTuple):
    """What two runs have printed and written."""

    first: Written
    second: Written
    # The second run was given the first run's clock readings.
    replayed: bool = False
    # The first run read the clock, and the second was not given those readings.
    may_hold_times: bool = False


@collector_paused()
def compare(
    first: Path, second: Path, plan: Plan, *, warm: bool = False, written: WrittenPair | None = None
) -> Comparison:
    """Compare the traces in two folders.

    With `warm`, the second run has read files that an earlier one wrote, and the first has not.
    """
    traces = (list(open_run(first).values()), list(open_run(second).values()))
    commands = sorted({*unrecorded(first), *unrecorded(second)})
    comparison = Comparison(traces=traces, warm=warm, unrecorded=commands)
    pairs = pair_processes(*traces)
    if written:
        comparison.written = compare_written(written.first, written.second, pairs, plan, does_other_work=warm)
        comparison.replayed = written.replayed
        comparison.is_unsettled = written.may_hold_times and bool(comparison.written.mismatches)
        comparison.output_differs = bool(comparison.mismatches)
    runs = TwoRuns(
        infers_steps=plan.infers_steps,
        is_warm=warm,
        output_differs=comparison.output_differs,
        is_unsettled=comparison.is_unsettled,
        cannot_replay=comparison.is_unsettled and isinstance(plan.kind, RecordRun),
    )
    processes = _compare_events(comparison, pairs, plan, runs)
    comparison.account.close([_result_count(traces[0]), _result_count(traces[1])])
    add_noted_origins(comparison, [(process.first, process.second) for process in processes])
    _set_unlocated_apart(comparison)
    _add_written(comparison)
    return comparison


def _result_count(traces: list[Trace]) -> int:
    return sum(trace.results for trace in traces)


def _compare_events(comparison: Comparison, pairs: list[TracePair], plan: Plan, runs: TwoRuns) -> list[ProcessPair]:
    """Read all traces, add what they show to the comparison, and return the processes that both runs have."""
    overlap = Overlap([*comparison.traces[0], *comparison.traces[1]], comparison.account)
    senders = Senders(comparison.traces)
    pools = Pools(senders)
    pooled_results = PooledResults(has_ops=plan.records_ops)

    def ordered_events(trace: Trace, run: int) -> Iterator[Event]:
        events = overlap.events(trace, run)
        events = pooled_results.take(trace, events, run)
        return pools.sift(trace, events, run)

    processes = []
    for first, second in pairs:
        if first and second:
            process = ProcessPair(comparison, first, second, plan, runs, pools, senders)
            process.read(ordered_events(first, 0), ordered_events(second, 1))
            processes.append(process)
        elif first:
            _add_lone_process(comparison, ordered_events(first, 0), runs, run=0)
        elif second:
            _add_lone_process(comparison, ordered_events(second, 1), runs, run=1)
    for process in processes:
        process.finish()
    _add_pooled_work(comparison, pools, pooled_results, runs)
    return processes


def _add_lone_process(comparison: Comparison, events: Iterator[Event], runs: TwoRuns, run: int) -> None:
    """Account for the results of a process that only one run has."""
    lone = Lone(in_first=run == 0, has_process=False)
    for event in events:
        if event.site.kind is Kind.RESULT:
            fate = fate_of(Unequal(site=event.site, runs=runs, lone=lone))
            comparison.account.add(fate, event.site.op, event.results, (run,), example=event.site.where)


def _add_pooled_work(comparison: Comparison, pools: Pools, results: PooledResults, runs: TwoRuns) -> None:
    """Add the origins and the results of all threads and pools."""
    origins = pools.origins()
    comparison.origins += origins
    for origin, fingerprint in results.settle(comparison.account, origins, runs, comparison.roles):
        comparison.origins.append(origin)
        comparison.differences.add(origin.site, origin.step, None, fingerprint, 0)
        # Only the ops can tell whether an output was used, or whether a library made a value for itself.
        may_be_harmless = origin.site.op == Role.OUTPUT or not origin.site.is_main
        if origin.symptom is Symptom.UNLOCATED and may_be_harmless:
            comparison.doubted_steps.add(origin.step)
        else:
            comparison.differs_for_sure = True
    comparison.compared += results.compared
    comparison.roles |= results.roles
    comparison.steps = max(comparison.steps, results.steps)
    comparison.ops += pools.ops
    comparison.phases |= pools.phases


def _add_written(comparison: Comparison) -> None:
    """Add the differences in printed and written output.

    Each becomes an origin. It is placed after all others, since it may only be the effect of any of them.
    """
    tally = comparison.written
    for (fate, role), count in tally.counts.items():
        example = tally.examples[fate, role]
        if fate is Fate.DIFFERS and comparison.is_unsettled:
            fate = Fate.UNSETTLED
        comparison.account.add(fate, role, count, example=example)
    comparison.compared += tally.compared
    after_all = max((origin.position for origin in comparison.origins), default=0) + 1
    for number, mismatch in enumerate(comparison.mismatches):
        comparison.differences.add_mismatch(mismatch)
        # Runs that were recorded at different depths may round differently.
        comparison.differs_for_sure |= not comparison.depths_differ
        origin = Origin(
            symptom=Symptom.CONSTANT,
            site=mismatch.site,
            step=mismatch.step,
            position=after_all + number,
            process=mismatch.process,
            rank=mismatch.rank,
            mismatch=mismatch,
            relevant=True,
        )
        comparison.origins.append(origin)


def _set_unlocated_apart(comparison: Comparison) -> None:
    """Move to `unlocated` the origins that only show where the recording of ops began."""
    if any(comparison.notes(ShallowWorker)):
        # A tensor that no event made is most likely a batch, from a worker whose ops were not recorded.
        for origin in comparison.origins:
            if origin.symptom is Symptom.UNTRACED:
                origin.symptom = Symptom.UNLOCATED
    comparison.unlocated = [origin for origin in comparison.origins if origin.symptom is Symptom.UNLOCATED]
    dropped = {Symptom.UNLOCATED}
    if comparison.depths_differ:
        # Ops that only one run has recorded look like a parting.
        dropped.add(Symptom.PARTING)
    comparison.origins = [origin for origin in comparison.origins if origin.symptom not in dropped]
