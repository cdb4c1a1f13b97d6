"""Cuts traces of different revisions down to what all of them could have recorded.

A newer revision of the recorder records more kinds of result; see `trace/names.py`. Without this filter, an old
recording would seem to differ from a new one of the same program.
"""

from collections.abc import Iterator, Sequence

from detaudit.compare.account import Fate, RunningAccount
from detaudit.terms import Role
from detaudit.trace.events import FINGERPRINT, NO_STORAGE, STORAGE, Event
from detaudit.trace.names import REPLAYS, REVISION, WHOLE_SAVES
from detaudit.trace.reader import Trace
from detaudit.trace.sites import Kind

# Before the revision `REPLAYS`, a trace that captured a CUDA graph has a note with this text.
_UNSEEN_REPLAYS = b"ops inside a CUDA graph, whose replays dispatch nothing"
# Before the revision `WHOLE_SAVES`, saved values that seemed only to describe a run had this role.
_SET_APART = "label"


class CommonRevision:
    def __init__(self, traces: Sequence[Trace], account: RunningAccount) -> None:
        revisions = {trace.header.revision for trace in traces}
        self._revision, self._account = min(revisions, default=REVISION), account
        self._has_other_saves = self._revision < WHOLE_SAVES <= max(revisions, default=REVISION)
        older = [trace for trace in traces if trace.header.revision < REPLAYS <= max(revisions)]
        self._capture_step = min((step for trace in older for step in _first_capture(trace)), default=None)

    def events(self, trace: Trace, run: int) -> Iterator[Event]:
        """Yield the trace's events that every revision records, and account for the other results as `Fate.NEWER`."""
        if trace.header.revision == self._revision >= WHOLE_SAVES and self._capture_step is None:
            yield from trace.events()
            return
        for event in trace.events():
            # One trace counts the steps of a capture and the other those of its replays, so the rest is one step.
            graphed = self._capture_step is not None and event.step >= self._capture_step
            if event.site.op == Role.SAVED and self._has_other_saves:
                tensors = _only_tensors(event)
                self._account.add(Fate.NEWER, Role.SAVED, event.results - tensors.results, (run,))
                event = tensors
            is_held_by_all = event.site.revision <= self._revision and event.site.op != _SET_APART
            if is_held_by_all and not (graphed and _is_in_graph(event)):
                if event.site.op == Role.SAVED and not event.results:
                    continue
                yield event._replace(step=self._capture_step or 0) if graphed else event
            elif event.site.kind is Kind.RESULT:
                self._account.add(Fate.NEWER, event.site.op, event.results, (run,), example=event.site.where)


def _only_tensors(save: Event) -> Event:
    """Return a save with only its tensors, since which other values it holds depends on the revision."""
    if save.site.revision == 1:
        return save
    return save._replace(constants=0, inputs=[value for value in save.inputs if value[STORAGE] != NO_STORAGE])


def _first_capture(trace: Trace) -> Iterator[int]:
    """Yield the step in which an older trace first captured a CUDA graph, if it did."""
    with trace.path.open("rb") as file:
        captured = any(_UNSEEN_REPLAYS in line for line in file)
    if captured:
        yield next((event.step for event in Trace(trace.path).events() if _is_in_graph(event)), 0)


def _is_in_graph(event: Event) -> bool:
    """Return whether the event belongs to a CUDA graph.

    An older trace has the events of the capture, with no fingerprints. A newer one has those of each replay.
    """
    values = event.outputs or event.inputs
    return event.site.replayed or any(value[STORAGE] != NO_STORAGE and not value[FINGERPRINT] for value in values)
