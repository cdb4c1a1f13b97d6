"""Strategies that blame nothing. They change how the runs are made or recorded, so that an origin can show."""

from dataclasses import replace

from detaudit.causes.origin import Origin, Symptom
from detaudit.compare.round import Round
from detaudit.diagnose import zoom
from detaudit.diagnose.search.state import Search
from detaudit.diagnose.search.strategy import Clues, Proposal
from detaudit.errors import RunError
from detaudit.trace.notes import Chose, Remark
from detaudit.trace.plan import Hold, HoldKind
from detaudit.trace.sites import Kind

# A difference that was seen without ops gets this many times the usual runs to show again with them.
PATIENCE = 3
_INSIDE = Hold(HoldKind.INSIDE)


def leave_out_resumed_runs(search: Search, clues: Clues) -> Proposal | None:
    """Start every run from the original files, if a run that resumes may differ only because of the holds.

    Such a run skips steps, and so meets held values and seeded draws in other positions.
    """
    last = search.last
    has_resumed = any(comparison.resumed for comparison in last.comparisons)
    has_counting_hold = any(hold.counts_turns for hold in search.holds)
    if not (last.differs_only_warm and has_resumed and has_counting_hold):
        return None
    search.remarks.append("the proof leaves out runs that resume from earlier files; audit again after the fixes")
    search.hold_throughout(Hold(HoldKind.FILES))
    return Proposal(round=search.play("starting each run from the original files", search.holds))


def record_ops(search: Search, clues: Clues) -> Proposal | None:
    """Record the ops around the step where the runs part, if they are missing. If that is not enough, record all."""
    unlocated = search.last.first_unlocated
    if unlocated is None:
        return None
    round = _with_ops_around(search, unlocated.step) or _with_all_ops(search)
    if not round.differs:
        search.remarks.append(
            f"runs differed from step {unlocated.step} on, but {round.runs} more with every op recorded did not. "
            "A rare race may show with more --runs"
        )
        return Proposal()
    # With an origin held, the runs would start to differ later than they really do.
    if not search.suspects and search.first_with_ops is None:
        search.first_with_ops = round
    search.first_runs.add(round)
    search.learn_from(round, search.holds)
    return Proposal(round=round, ends_search=round.first_unlocated is not None)


def _with_ops_around(search: Search, step: int) -> Round | None:
    """Return a round with the ops around this step, if it shows where the runs part. Later rounds record those too."""
    plan = zoom.around(search.plan_with(search.holds), step)
    if plan.zoom is None:
        return None
    round = search.runner.up_to("looking closer", plan, zoom.end_after(step))
    if not round.differs or round.first_unlocated or round.is_doubtful:
        return None
    search.plan = replace(search.plan, zoom=replace(plan.zoom, since=None))
    return round


def _with_all_ops(search: Search) -> Round:
    search.plan = zoom.all_ops(search.plan)
    return search.runner.play("recording all ops", search.plan_with(search.holds), times=PATIENCE)


def look_inside_graphs(search: Search, clues: Clues) -> Proposal | None:
    """Record compiled graphs kernel by kernel, if one is the likeliest cause and the runs still differ that way."""
    cause = clues.likeliest
    if cause is None or not _is_whole_graph(cause):
        return None
    if _INSIDE in search.plan.holds or not search.is_first_attempt(_INSIDE):
        return None
    try:
        round = search.play("looking inside compiled graphs", search.holds | {_INSIDE}, times=2)
    except RunError as error:
        search.remarks.append(f"compiled graphs are named as a whole, since a run that looked inside failed: {error}")
        return None
    # Runs that generate different code have no kernels to pair.
    has_other_code = any(note.compiling for note in search.notes.of(Chose))
    if has_other_code or not any(map(_is_kernel_of_graph, round.origins)):
        search.remarks.append("compiled graphs are named as a whole, since no one kernel of theirs was seen to vary")
        search.discard(round)
        return None
    known_remarks = {note.text for note in search.start.notes(Remark)}
    search.remarks += [note.text for note in round.notes(Remark) if note.text not in known_remarks]
    search.hold_throughout(_INSIDE)
    return Proposal(round=round)


def _is_whole_graph(origin: Origin) -> bool:
    return origin.site.kind is Kind.COMPILED and origin.symptom is Symptom.OPAQUE


def _is_kernel_of_graph(origin: Origin) -> bool:
    return origin.site.graph is not None and origin.symptom in (Symptom.KERNEL, Symptom.OPAQUE)
