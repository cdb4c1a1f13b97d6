"""Cuts traces of different revisions down to what all of them could have recorded."""

from collections.abc import Iterator, Sequence

from detaudit.compare.account import Fate, RunningAccount
from detaudit.trace.events import FINGERPRINT, NO_STORAGE, STORAGE, Event
from detaudit.trace.names import REPLAYS, REVISION
from detaudit.trace.reader import Trace
from detaudit.trace.sites import Kind

_UNSEEN_REPLAYS = b"ops inside a CUDA graph, whose replays dispatch nothing"  # noted before the revision `REPLAYS`


class CommonRevision:
    def __init__(self, traces: Sequence[Trace], account: RunningAccount) -> None:
        revisions = {trace.header.revision for trace in traces}
        self._revision, self._account = min(revisions, default=REVISION), account
        older = [trace for trace in traces if trace.header.revision < REPLAYS <= max(revisions)]
        self._capture_step = min((step for trace in older for step in _first_capture(trace)), default=None)

    def events(self, trace: Trace, run: int) -> Iterator[Event]:
        if trace.header.revision == self._revision and self._capture_step is None:
            yield from trace.events()
            return
        for event in trace.events():
            # One trace counts the steps of a capture and the other those of its replays, so the rest is one step.
            graphed = self._capture_step is not None and event.step >= self._capture_step
            if event.site.revision <= self._revision and not (graphed and _is_in_graph(event)):
                yield event._replace(step=self._capture_step or 0) if graphed else event
            elif event.site.kind is Kind.RESULT:
                self._account.add(Fate.NEWER, event.site.op, event.results, (run,), example=event.site.where)


def _first_capture(trace: Trace) -> Iterator[int]:
    """The step in which an older trace first captured a graph, if it did."""
    with trace.path.open("rb") as file:
        captured = any(_UNSEEN_REPLAYS in line for line in file)
    if captured:
        yield next((event.step for event in Trace(trace.path).events() if _is_in_graph(event)), 0)


def _is_in_graph(event: Event) -> bool:
    """An older trace has the events of a capture, with no fingerprints. A newer one has those of each replay."""
    values = event.outputs or event.inputs
    return event.site.replayed or any(value[STORAGE] != NO_STORAGE and not value[FINGERPRINT] for value in values)
