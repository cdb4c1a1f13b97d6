"""Reads trace files a batch at a time, so that memory does not grow with the run.

The batches of an older trace pass through `detaudit.migrations` first, so only the current form is known here.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from detaudit.errors import MissingFeature, OwnFailure, RunError, UsageError
from detaudit.migrations.formats import DAMAGE, TRACE
from detaudit.migrations.recordings import Batches, trace_version
from detaudit.trace.events import Event, Header, Value, unpacked
from detaudit.trace.names import FAILED, FORMAT, STOPPED, SUFFIX, UNRECORDED
from detaudit.trace.notes import BY_TAG, End, FormLabel, N, Notes
from detaudit.trace.sites import Kind
from detaudit.trace.tables import Tables

T = TypeVar("T")
_ADAPTERS: dict[type, TypeAdapter[Any]] = {}
MAX_HEADER = 1 << 16
_FIRST_BLOCK_BYTES = 1 << 16


class Trace:
    """The trace of one process in one run. Its sites, forms and notes fill up as `events` is consumed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header, self._version = _read_header(path)
        self.process = self.header.process
        self.rank = self.header.rank
        # The release that wrote this trace did not record these things.
        self.lacks = TRACE.lacks(self._version)
        # This counts the results that have been read so far.
        self.results = 0
        # This becomes true once the process has results whose loss would matter if it were killed.
        self.has_main_results = False
        # The runs of a round lie side by side in one folder.
        self._tables = Tables(f"{path.parent.parent} {self.process}")
        self.sites = self._tables.sites
        self.forms: dict[int, str] = {}
        self.notes = Notes()
        # This is set once the whole trace is read, unless the process was killed.
        self.end: End | None = None
        # A packed event may leave out its forms, so each site's latest forms are remembered.
        self._forms: dict[int, list[int]] = {}
        # Reading has come to this byte offset and this line.
        self._offset = 0
        self._line_number = 1
        # This is None until the whole trace is read.
        self._last_step: int | None = None

    def slim(self) -> None:
        """Drop what was needed only to read the events. Notes keep their own sites."""
        self._tables = Tables("")
        self.sites = self._tables.sites
        self.forms = {}

    def has_events(self) -> bool:
        if self._version == TRACE.version:
            with self.path.open("rb") as file:
                # A batch ends with its list of events, and each of those is a list.
                if any(line.endswith(b"]]}\n") for line in file):
                    return True
        # Reading changes a Trace, so look through a second one.
        return next(Trace(self.path).events(), None) is not None

    def ends_before(self, step: int) -> bool:
        """Return whether the process was killed or stopped too soon to match another run's events in `step`."""
        if self._last_step is None:
            return False
        if self.end is None:
            return step >= self._last_step
        return self.end.stopped and step > self._last_step

    def is_empty(self, form: int) -> bool:
        """Return whether a tensor of this form has no elements."""
        _, _, shape = self.forms.get(form, "").partition("[")
        return "0" in shape.rstrip("]").split(",")

    def is_scalar(self, form: int) -> bool:
        return self.forms.get(form, "").endswith(("[]", "[1]"))

    def steps(self) -> int:
        """Return how many steps the process made, or 0 if it did not come to its end."""
        end = self.peek_at_end()
        return end.steps if end else 0

    def peek_at_end(self) -> End | None:
        """Return the closing note, without reading the events."""
        return next(self.peek_at_last(End), None)

    def peek_at_last(self, kind: type[N]) -> Iterator[N]:
        """Yield the notes of this kind in the last batch of a trace that this release has written.

        The kind must have no site, since sites are not read.
        """
        with self._last_batch() as batch:
            notes = [self._signed_note(kind, fields) for fields in batch.get("notes", ()) if fields["note"] == kind.tag]
        yield from notes

    def peek_at_step(self) -> int:
        """Return the highest step in the last batch of a trace that this release is writing, or 0 if it has none."""
        with self._last_batch() as batch:
            return max((step for _, step, _, _, _ in batch.get("events", ())), default=0)

    @contextmanager
    def _last_batch(self) -> Iterator[dict[str, Any]]:
        """Yield the JSON of the last line without reading the others. It is empty if that line is unfinished."""
        last_line = _last_line(self.path)
        try:
            yield json.loads(last_line) if last_line.endswith(b"\n") else {}
        except DAMAGE:
            raise UsageError(f"{self.path}: the trace is damaged; record it again") from None

    def events(self) -> Iterator[Event]:
        """Yield all events of a process that has ended."""
        step = 0
        for batch in self.batches():
            yield from batch
            if batch:
                step = batch[-1].step
        self._last_step = step

    def batches(self) -> Iterator[list[Event]]:
        """Yield the batches that have not been read yet. While the process runs, a later call may find more."""
        try:
            for batch in self._batches_with_tables_added():
                for fields in batch["notes"]:
                    # A later release may add kinds of note without a new version.
                    if fields["note"] in BY_TAG:
                        self._add_note(fields)
                events = self._events(batch)
                self._count_results(events)
                yield events
        except DAMAGE:
            raise UsageError(f"{self.path}:{self._line_number}: the trace is damaged; record it again") from None

    def _batches_with_tables_added(self) -> Batches:
        if self._version == TRACE.version:
            yield from map(self._tables.take_from, self._further_lines())
            return
        for batch in TRACE.upgraded(map(json.loads, self._further_lines()), self._version):
            self._tables.add(batch)
            yield batch

    def _further_lines(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            if not self._offset:
                header_line = file.readline()
                self._offset = len(header_line)
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    # The process is still writing this line, or was killed while it did.
                    return
                self._offset += len(line)
                self._line_number += 1
                yield line

    def _events(self, batch: dict[str, Any]) -> list[Event]:
        sites = self.sites
        events = []
        for site, step, constants, inputs, outputs in batch["events"]:
            if type(inputs) is list:
                events.append(Event(sites[site], step, constants, inputs, outputs))
            else:
                events.append(Event(sites[site], step, constants, self._unpacked(site, inputs, outputs), []))
        return events

    def _unpacked(self, site: int, fingerprints: str, forms: list[int]) -> list[Value]:
        if forms:
            self._forms[site] = forms
        return unpacked(fingerprints, self._forms[site])

    def _count_results(self, events: list[Event]) -> None:
        results = [event for event in events if event.site.kind is Kind.RESULT]
        if not results:
            return
        self.results += sum(event.results for event in results)
        # Pools and loaders end their workers without warning, so their results do not count here.
        self.has_main_results |= any(event.site.is_main and not event.site.pooled for event in results)

    def _add_note(self, fields: dict[str, Any]) -> None:
        sites = {name: self.sites[number] for name, number in fields.items() if name in ("site", "earlier")}
        note = self._signed_note(BY_TAG[fields["note"]], fields | sites)
        if isinstance(note, FormLabel):
            self.forms[note.form] = note.label
        elif isinstance(note, End):
            self.end = note
        else:
            self.notes.add([note])

    def _signed_note(self, kind: type[N], fields: dict[str, Any]) -> N:
        """Build a note that names this trace's process."""
        return _validated(kind, fields | {"process": self.process, "rank": self.rank})


def closing_notes(folder: Path) -> list[End]:
    """Return the closing notes of a run that has ended. Raises if any process needed something that its torch lacks."""
    ends = final_notes(folder, End)
    for end in ends:
        if end.lack:
            raise MissingFeature(end.lack)
    return ends


def final_notes(folder: Path, kind: type[N]) -> list[N]:
    """Return the notes of this kind that the processes of a run made as they ended."""
    notes: list[N] = []
    for trace in open_run(folder).values():
        notes += trace.peek_at_last(kind)
    return notes


def raise_own_failure(folder: Path) -> None:
    """Raise if the recorder has failed in any process of this run, whatever the program made of that."""
    for path in sorted(folder.glob(f"*{FAILED}")):
        summary, _, details = path.read_text(errors="replace").partition("\n")
        # An empty file is still being written.
        if summary:
            raise OwnFailure(f"detaudit itself failed; please report this ({summary})", details) from None


@contextmanager
def own_failure_first(folder: Path) -> Iterator[None]:
    """Around a run, raise any failure of the recorder in place of the program's error, which may follow from it."""
    try:
        yield
    except RunError:
        raise_own_failure(folder)
        raise
    raise_own_failure(folder)


def open_run(folder: Path) -> dict[str, Trace]:
    """Return a run's traces by process. An empty file, from a process killed just as it made it, is skipped."""
    traces = (Trace(path) for path in sorted(folder.glob(f"*{SUFFIX}")) if not _is_empty(path))
    return {trace.process: trace for trace in traces}


def is_trace(path: Path) -> bool:
    """Return whether the file begins as a trace does, or is empty as that of a killed process can be."""
    return _is_empty(path) or _first_line(path).get("format") == FORMAT


def _is_empty(path: Path) -> bool:
    return path.is_file() and path.stat().st_size == 0


def _validated(kind: type[T], fields: object) -> T:
    """Build a dataclass from its JSON, or raise ValueError. Fields that it does not have are ignored."""
    if kind not in _ADAPTERS:
        _ADAPTERS[kind] = TypeAdapter(kind)
    built: T = _ADAPTERS[kind].validate_python(fields)
    return built


def _first_line(path: Path) -> dict[str, object]:
    """Return the JSON object on the file's first line, or an empty one if there is none."""
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline(MAX_HEADER))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except DAMAGE:
        return {}
    return header if isinstance(header, dict) else {}


def _last_line(path: Path) -> bytes:
    """Read a file from its end, in ever larger blocks, until the last line's start is found."""
    start = path.stat().st_size
    tail = b""
    with path.open("rb") as file:
        while start and b"\n" not in tail[:-1]:
            size = min(start, max(len(tail), _FIRST_BLOCK_BYTES))
            start -= size
            file.seek(start)
            tail = file.read(size) + tail
    return tail[tail.rfind(b"\n", 0, -1) + 1 :]


def _read_header(path: Path) -> tuple[Header, int]:
    """Return a trace's header and its version."""
    header = _first_line(path)
    if header.get("format") != FORMAT:
        raise UsageError(f"{path} is not a detaudit trace, or is cut within its first line")
    version = trace_version(header)
    if not TRACE.knows(version):
        raise UsageError(f"{path} has trace format {version}; this detaudit reads format {TRACE.version}")
    try:
        return _validated(Header, header), version
    except DAMAGE:
        raise UsageError(f"{path}:1: the trace is damaged; record it again") from None


def unrecorded(folder: Path) -> list[str]:
    """Return the commands of the Python processes that ran without the recorder."""
    return sorted({path.read_text(errors="replace") for path in folder.glob(f"*{UNRECORDED}")})


def was_stopped(folder: Path) -> bool:
    """Return whether the recorder ended the program because it had made the steps asked for."""
    return any(folder.glob(f"*{STOPPED}"))
