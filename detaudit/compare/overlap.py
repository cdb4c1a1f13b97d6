"""Cuts the traces of different releases down to what all of them could have recorded.

Without this, an old recording would seem to differ from a new one of the same program. Each trace says what it `lacks`,
by the table in `detaudit.migrations`. The results that are taken out are accounted for as `Fate.NEWER`.
"""

from collections.abc import Iterator, Sequence

from detaudit.compare.account import Fate, RunningAccount
from detaudit.migrations.recordings import CAPTURE_NOTE, Lack
from detaudit.terms import Role
from detaudit.trace.events import FINGERPRINT, NO_STORAGE, STORAGE, Event
from detaudit.trace.notes import NotCompared
from detaudit.trace.reader import Trace
from detaudit.trace.sites import Kind, Site


class Overlap:
    """Filters the events of each of the given traces."""

    def __init__(self, traces: Sequence[Trace], account: RunningAccount) -> None:
        self._account = account
        # Some of the traces lack these things, and others have them.
        self._lacks = {lack for lack in Lack if len({lack in trace.lacks for trace in traces}) > 1}
        # A trace that lacks replays has first captured a CUDA graph in this step.
        self._capture_step: int | None = None
        if Lack.GRAPH_REPLAYS in self._lacks:
            steps = [_first_capture_step(trace) for trace in traces if Lack.GRAPH_REPLAYS in trace.lacks]
            self._capture_step = min((step for step in steps if step is not None), default=None)

    def events(self, trace: Trace, run: int) -> Iterator[Event]:
        """Return those of the trace's events that all releases record."""
        if not self._lacks:
            return trace.events()
        return self._common_events(trace, run)

    def _common_events(self, trace: Trace, run: int) -> Iterator[Event]:
        for event in trace.events():
            site = event.site
            if self._capture_step is not None and event.step >= self._capture_step:
                if _is_in_graph(event):
                    self._leave_out(event, run)
                    continue
                # One trace counts the steps of a capture and the other those of its replays, so the rest is one step.
                event = event._replace(step=self._capture_step)
            if self._is_lacking(site):
                self._leave_out(event, run)
            elif site.op == Role.SAVED:
                common = self._common_part(event)
                self._account.add(Fate.NEWER, site.op, event.results - common.results, (run,), example=site.where)
                if common.results:
                    yield common
            else:
                yield event

    def _is_lacking(self, site: Site) -> bool:
        """Return whether some trace cannot have the events of this site at all."""
        if site.kind is Kind.DELIVERY:
            return Lack.DELIVERIES in self._lacks
        if site.late:
            return Lack.LATE_RESULTS in self._lacks
        return site.kind is Kind.RESULT and not site.is_main and Lack.MINOR_RESULTS in self._lacks

    def _common_part(self, save: Event) -> Event:
        """Return a save with only those of its values that all traces hold."""
        entries = save.inputs[: save.site.tensor_count]
        if Lack.MINOR_RESULTS in self._lacks:
            return save._replace(constants=0, inputs=entries)
        if Lack.SAVED_PLAIN_VALUES in self._lacks:
            other_tensors = [value for value in save.inputs[len(entries) :] if value[STORAGE] != NO_STORAGE]
            return save._replace(constants=0, inputs=entries + other_tensors)
        return save

    def _leave_out(self, event: Event, run: int) -> None:
        if event.site.kind is Kind.RESULT:
            self._account.add(Fate.NEWER, event.site.op, event.results, (run,), example=event.site.where)


def _first_capture_step(trace: Trace) -> int | None:
    """Return the step in which a trace that lacks replays first captured a CUDA graph, if it did."""
    # A `Trace` gathers notes and counts as it is read, so this extra pass uses a new one.
    trace = Trace(trace.path)
    steps = {event.step for event in trace.events() if _is_in_graph(event)}
    if any(note.text == CAPTURE_NOTE for note in trace.notes.of(NotCompared)):
        return min(steps, default=0)
    return None


def _is_in_graph(event: Event) -> bool:
    """Return whether the event belongs to the replay of a CUDA graph, or to a capture, which has no fingerprints."""
    if event.site.replayed:
        return True
    values = event.outputs or event.inputs
    return any(value[STORAGE] != NO_STORAGE and not value[FINGERPRINT] for value in values)
