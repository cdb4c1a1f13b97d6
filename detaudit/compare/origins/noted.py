"""Finds the origins that no pair of events shows, since the recorder saw them within one run and wrote a note."""

from collections.abc import Iterator
from typing import Any

from detaudit.causes.origin import Origin, Symptom
from detaudit.compare.comparison import Comparison
from detaudit.trace.notes import MissingWait, Overtaken, Overwritten, SharedDraw, Trial, UnorderedLoader
from detaudit.trace.reader import Trace


def add_noted_origins(comparison: Comparison, pairs: list[tuple[Trace, Trace]]) -> None:
    """Add to the comparison what the notes of its traces say about origins. `pairs` are the paired processes."""
    # Threads that drew in another order may have got the same values as before between them, which no result shows.
    drew_in_other_order = [second for first, second in pairs if _draws_differ_in_order(first, second)]
    for trace in (*comparison.traces[0], *comparison.traces[1]):
        draws_may_show = trace in drew_in_other_order and bool(comparison.output_differs)
        for origin in _origins_of_threads(trace):
            origin.relevant = origin.site.random and draws_may_show
            if origin.counterpart:
                _share_counterpart(origin, comparison.origins)
            comparison.origins.append(origin)
    for note in comparison.notes(MissingWait):
        if note.trial is Trial.RACED:
            comparison.origins.append(_origin(Symptom.RACE, note, race=note))
    _mark_overwritten(comparison)


def _draws_differ_in_order(first: Trace, second: Trace) -> bool:
    """Return whether the threads of a process drew from torch's generators in another order in each run."""
    if first.end is None or second.end is None:
        return False
    return first.end.turns != second.end.turns


def _origins_of_threads(trace: Trace) -> Iterator[Origin]:
    """Yield the origins at which a process depends on the timing of its threads or workers."""
    for draw in trace.notes.of(SharedDraw):
        yield _origin(Symptom.SHARED, draw, counterpart=draw.earlier, left_torch=True)
    for loader in trace.notes.of(UnorderedLoader):
        yield _origin(Symptom.ARRIVAL, loader, left_torch=True)
    for save in trace.notes.of(Overtaken):
        yield _origin(Symptom.OVERTAKEN, save, left_torch=True)


def _origin(symptom: Symptom, note: SharedDraw | UnorderedLoader | Overtaken | MissingWait, **details: Any) -> Origin:
    return Origin(
        symptom=symptom, site=note.site, step=note.step, position=-1, process=note.process, rank=note.rank, **details
    )


def _share_counterpart(noted: Origin, origins: list[Origin]) -> None:
    """Give the other thread's site to each origin that the events have shown at the same draw."""
    for origin in origins:
        is_same_draw = origin.symptom is Symptom.SHARED and origin.site.place == noted.site.place
        if is_same_draw and origin.counterpart is None:
            origin.counterpart = noted.counterpart


def _mark_overwritten(comparison: Comparison) -> None:
    """Mark the allocations that code outside torch filled, since they may only pass a difference on."""
    places = {note.site.place for note in comparison.notes(Overwritten)}
    for origin in comparison.origins:
        origin.overwritten = origin.symptom is Symptom.UNINITIALIZED and origin.site.place in places
