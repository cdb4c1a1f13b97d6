"""Tells whether a side repeats, from runs that the comparison of the sides makes anyway.

This is only a screen, which saves an audit of each side by itself. A side that fails it gets that audit. Output is
compared, and the clock is replayed, by the same rules as there.
"""

from detaudit.compare.processes import pair_processes
from detaudit.compare.traces import WrittenPair, compare
from detaudit.compare.written.runs import compare_written
from detaudit.trace.reader import open_run
from detaudit.vary.output.times import ReplayedOutput
from detaudit.vary.records import SideRecord
from detaudit.vary.sides import Side, Sides


def do_tensors_repeat(side: Side) -> bool:
    return all(run.fingerprints == side.first_run.fingerprints for run in side.repeats)


def is_like_first_run(side: Side, run: SideRecord) -> bool:
    """Return whether a run has the first run's tensors, and output that may differ only in times."""
    if run.fingerprints != side.first_run.fingerprints:
        return False
    return side.round.written is None or side.round.reads_clock or not _has_other_output(side, run)


def may_output_repeat(sides: Sides, side: Side) -> bool:
    """Return whether the side's runs have equal output. If it may differ only in times, the side awaits a replay."""
    if side.round.written is None:
        return True
    differing = _first_with_other_output(side)
    # A run that downloads or compiles something often prints that it does.
    if differing and side.round.written.filled_cache:
        sides.begin(side)
        differing = _first_with_other_output(side)
    if differing is None:
        return True
    if not side.round.reads_clock:
        return False

    # A replay would hide a seed that is taken from the clock, or a loop that ends by it. The traces show both.
    first_run = side.first_run
    written = WrittenPair(first_run.output.written, differing.output.written, may_hold_times=True)
    comparison = compare(first_run.folder, differing.folder, side.round.plan, written=written)
    side.runner.replays.learn(side.round, comparison)
    side.awaits_replay = True
    return True


def does_replay_agree(sides: Sides, side: Side, in_float64: SideRecord | None) -> bool:
    """Return whether the first run's clock brings its output back. The run in float64 had that clock, and may tell."""
    if in_float64 and in_float64.is_replayed:
        first = side.first_run.output.written
        outputs = (ReplayedOutput(first, run.output.written, in_float64.output.written) for run in side.repeats)
        if all(output.shows_only_times() for output in outputs):
            return True
    replayed = sides.run(side, "replaying the clock", sides.plain_task, keeps_output=True, clock=side.round.clock)
    return not _has_other_output(side, replayed)


def _first_with_other_output(side: Side) -> SideRecord | None:
    return next((run for run in side.repeats if _has_other_output(side, run)), None)


def _has_other_output(side: Side, run: SideRecord) -> bool:
    first_run = side.first_run
    pairs = pair_processes(open_run(first_run.folder).values(), open_run(run.folder).values())
    tally = compare_written(first_run.output.written, run.output.written, pairs, side.round.plan, does_other_work=False)
    return bool(tally.mismatches)
