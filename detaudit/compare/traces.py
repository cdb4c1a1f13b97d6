"""Compares two runs. `compare` is the way into this package.

It pairs the processes and compares what they printed and wrote. Then it streams each trace's events through filters
that drop what an older revision lacks and take out pooled work. A `ProcessPair` compares the rest in order. Last come
the origins that only the recorder's notes or the printed and written output show.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from detaudit.causes.origin import Origin, Symptom
from detaudit.compare.account import Fate
from detaudit.compare.collectives import Senders
from detaudit.compare.comparison import Comparison
from detaudit.compare.pools import Pools
from detaudit.compare.process_pair import ProcessPair
from detaudit.compare.processes import ends_differ, pair_processes
from detaudit.compare.results.pooled import PooledResults
from detaudit.compare.results.rules import Lone, TwoRuns, Unequal, fate_of
from detaudit.compare.revisions import CommonRevision
from detaudit.compare.written.runs import compare_written
from detaudit.terms import Role
from detaudit.trace.events import Event
from detaudit.trace.notes import MissingWait, Overtaken, Overwritten, ShallowWorker, SharedDraw, Trial, UnorderedLoader
from detaudit.trace.plan import Depth, Plan, RecordRun
from detaudit.trace.reader import Trace, open_run, unrecorded
from detaudit.trace.sites import Kind
from detaudit.written.record import Written

_NOTED = {SharedDraw: Symptom.SHARED, UnorderedLoader: Symptom.ARRIVAL, Overtaken: Symptom.OVERTAKEN}


class Outside(NamedTuple):
    """What two runs have printed and written."""

    first: Written
    second: Written
    # The second run was given the first run's clock readings.
    replayed: bool = False
    # The first run read the clock, and the second was not given those readings.
    may_hold_times: bool = False


def compare(first: Path, second: Path, plan: Plan, *, warm: bool = False, outside: Outside | None = None) -> Comparison:
    """Compare the traces in two folders.

    With `warm`, the second run has read files that an earlier one wrote, and the first has not.
    """
    runs = list(open_run(first).values()), list(open_run(second).values())
    senders = Senders(runs)
    pools, pooled = Pools(senders), PooledResults(has_ops=plan.depth is Depth.OPS)
    comparison = Comparison(traces=runs, warm=warm, unrecorded=sorted({*unrecorded(first), *unrecorded(second)}))
    pairs = pair_processes(*runs)
    if outside:
        comparison.written = compare_written(outside.first, outside.second, pairs, plan, does_other_work=warm)
        comparison.replayed = outside.replayed
        comparison.is_unsettled = outside.may_hold_times and bool(comparison.written.mismatches)
        comparison.shows = bool(comparison.mismatches)
    cannot_replay = comparison.is_unsettled and isinstance(plan.kind, RecordRun)
    both = TwoRuns(
        is_script=plan.is_script,
        is_warm=warm,
        shows=comparison.shows,
        is_unsettled=comparison.is_unsettled,
        cannot_replay=cannot_replay,
    )
    common = CommonRevision([*runs[0], *runs[1]], comparison.account)
    processes = []
    for pair in pairs:
        streams = [
            pools.sift(trace, pooled.take(trace, common.events(trace, run), run), run)
            for run, trace in enumerate(pair)
            if trace
        ]
        if pair[0] and pair[1]:
            processes.append(ProcessPair(comparison, pair[0], pair[1], plan, both, pools, senders))
            processes[-1].read(*streams)
        else:
            _lone_process(comparison, streams[0], both, run=int(pair[0] is None))
    for process in processes:
        process.finish()
    comparison.origins += (in_pools := pools.origins())
    for origin, fingerprint in pooled.settle(comparison.account, in_pools, both, comparison.roles):
        comparison.origins.append(origin)
        comparison.differences.add(origin.site, origin.step, None, fingerprint, 0)
        if origin.symptom is Symptom.UNWATCHED and (origin.site.op == Role.OUTPUT or origin.site.revision > 1):
            comparison.doubted_steps.add(origin.step)
        else:
            comparison.sure = True
    comparison.compared += pooled.compared
    comparison.roles |= pooled.roles
    comparison.ops += pools.ops
    comparison.phases |= pools.phases
    comparison.steps = max(comparison.steps, pooled.steps)
    comparison.account.close([sum(trace.results for trace in run) for run in runs])
    _add_noted_origins(comparison, [process.traces for process in processes])
    _add_races(comparison)
    _mark_overwritten(comparison)
    _set_unwatched_apart(comparison)
    _add_written(comparison)
    return comparison


def _add_written(comparison: Comparison) -> None:
    """Add the differences in printed and written output.

    Each becomes an origin. It is placed after all others, since it may only be the effect of any of them.
    """
    tally, account = comparison.written, comparison.account
    for (fate, role), count in tally.counts.items():
        is_unsettled = fate is Fate.DIFFERS and comparison.is_unsettled
        account.add(Fate.UNSETTLED if is_unsettled else fate, role, count, example=tally.examples[fate, role])
    comparison.compared += tally.compared
    after_all = max((origin.position for origin in comparison.origins), default=0) + 1
    for number, mismatch in enumerate(comparison.mismatches):
        comparison.differences.add_mismatch(mismatch)
        # Runs that were recorded at different depths may round differently.
        comparison.sure |= not comparison.unlike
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


def _set_unwatched_apart(comparison: Comparison) -> None:
    """Move to `unwatched` the origins that only show where the recording of ops began."""
    has_gap = any(comparison.notes(ShallowWorker))
    for origin in comparison.origins:
        # A tensor that no event made is most likely a batch, from a worker whose ops were not recorded.
        if has_gap and origin.symptom is Symptom.UNTRACED:
            origin.symptom = Symptom.UNWATCHED
    comparison.unwatched = [origin for origin in comparison.origins if origin.symptom is Symptom.UNWATCHED]
    # Ops that only one run has recorded look like a parting.
    comparison.origins = [
        origin
        for origin in comparison.origins
        if origin.symptom is not Symptom.UNWATCHED and not (comparison.unlike and origin.symptom is Symptom.PARTING)
    ]


def _mark_overwritten(comparison: Comparison) -> None:
    """Mark the allocations that code outside torch filled, since they may only pass a difference on."""
    places = {note.site.place for note in comparison.notes(Overwritten)}
    for origin in comparison.origins:
        origin.overwritten = origin.symptom is Symptom.UNINITIALIZED and origin.site.place in places


def _add_races(comparison: Comparison) -> None:
    """Add an origin for each missing wait where a delay made the use come before the work that it needs."""
    comparison.origins += (
        Origin(
            symptom=Symptom.RACE,
            site=note.site,
            step=note.step,
            position=-1,
            process=note.process,
            rank=note.rank,
            race=note,
        )
        for note in comparison.notes(MissingWait)
        if note.trial is Trial.RACED
    )


def _add_noted_origins(comparison: Comparison, pairs: list[tuple[Trace, Trace]]) -> None:
    """Add the origins that no pair of events shows, since the recorder saw them within one run."""
    racing = [pair[1] for pair in pairs if ends_differ(pair, lambda end: end.turns)]
    for trace in (*comparison.traces[0], *comparison.traces[1]):
        noted: list[SharedDraw | UnorderedLoader | Overtaken] = []
        noted += trace.notes.of(SharedDraw) + trace.notes.of(UnorderedLoader) + trace.notes.of(Overtaken)
        for note in noted:
            # The same values may have gone to other threads, which no result shows.
            raced = note.site.random and trace in racing and bool(comparison.shows)
            origin = Origin(
                symptom=_NOTED[type(note)],
                site=note.site,
                step=note.step,
                position=-1,
                process=trace.process,
                rank=trace.rank,
                counterpart=note.earlier if isinstance(note, SharedDraw) else None,
                left_torch=True,
                relevant=raced,
            )
            # If the events showed the same draw as an origin, that origin also gets the other thread's site.
            for seen in comparison.origins if origin.counterpart else ():
                if seen.symptom is Symptom.SHARED and seen.site.place == origin.site.place:
                    seen.counterpart = seen.counterpart or origin.counterpart
            comparison.origins.append(origin)


def _lone_process(comparison: Comparison, events: Iterator[Event], runs: TwoRuns, run: int) -> None:
    """Account for the results of a process that only one run has."""
    lone = Lone(in_first=not run, has_process=False)
    for event in events:
        if event.site.kind is Kind.RESULT:
            fate = fate_of(Unequal(site=event.site, runs=runs, lone=lone))
            comparison.account.add(fate, event.site.op, event.results, (run,), example=event.site.where)
