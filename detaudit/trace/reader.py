"""Reads trace files a batch at a time, so that memory does not grow with the run."""

import json
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from detaudit.errors import MissingFeature, OwnFailure, RunError, UsageError
from detaudit.terms import Frame, Phase
from detaudit.trace.events import Event, Header, Value, unpacked
from detaudit.trace.names import FAILED, FORMAT, STOPPED, SUFFIX, UNRECORDED, VERSION
from detaudit.trace.notes import BY_TAG, End, FormLabel, N, Note, Notes
from detaudit.trace.sites import Boundary, Depth, Kind, Seeded, Seeding, Site

T = TypeVar("T")
_ADAPTERS: dict[type, TypeAdapter[Any]] = {}
MAX_HEADER = 1 << 16
# Parsing a damaged trace may raise any of these.
DAMAGE = (ValueError, TypeError, KeyError, IndexError, AttributeError, RecursionError)


class Trace:
    """The trace of one process in one run. Its sites, forms and notes fill up as `events` is consumed."""

    def __init__(self, path: Path) -> None:
        self.path, self.header = path, _read_header(path)
        self.process, self.rank = self.header.process, self.header.rank
        # This counts the results that have been read so far.
        self.results = 0
        # This becomes true once the process has results whose loss would matter if it were killed.
        self.own_results = False
        self.sites: list[Site] = []
        self.forms: dict[int, str] = {}
        self.notes = Notes()
        # This is set once the whole trace is read, unless the process was killed.
        self.end: End | None = None
        self._frames: list[Frame] = []
        # A packed event may leave out its forms, so each site's latest forms are remembered.
        self._forms: dict[int, list[int]] = {}
        # Reading has come to this byte offset and this line.
        self._offset, self._lines = 0, 1
        # This is None until the whole trace is read.
        self._last_step: int | None = None

    def slim(self) -> None:
        """Drop what was needed only to read the events. Notes keep their own sites."""
        self.sites, self._frames, self.forms = [], [], {}

    def has_events(self) -> bool:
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
        return "0" in self.forms.get(form, "").partition("[")[2].rstrip("]").split(",")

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
        """Yield the notes of this kind in the last batch. The kind must have no site, since sites are not read."""
        with self.path.open("rb") as file:
            last = deque(file, maxlen=1)[0]
        writer = {"process": self.process, "rank": self.rank}
        try:
            notes = json.loads(last).get("notes", ()) if last.endswith(b"\n") else ()
            yield from [_validated(kind, fields | writer) for fields in notes if fields["note"] == kind.tag]
        except DAMAGE:
            raise UsageError(f"{self.path}: the trace is damaged; record it again") from None

    def events(self) -> Iterator[Event]:
        step = 0
        for batch in self.batches():
            yield from batch
            step = batch[-1].step if batch else step
        self._last_step = step

    def batches(self) -> Iterator[list[Event]]:
        """Yield the batches that have not been read yet. While the process runs, a later call may find more."""
        with self.path.open("rb") as file:
            self._offset = file.seek(self._offset) or len(file.readline())
            for line in file:
                if not line.endswith(b"\n"):
                    # The process is still writing this line, or was killed while it did.
                    break
                self._offset, self._lines = self._offset + len(line), self._lines + 1
                try:
                    batch = self._batch(json.loads(line))
                except DAMAGE:
                    raise UsageError(f"{self.path}:{self._lines}: the trace is damaged; record it again") from None
                results = [event for event in batch if event.site.kind is Kind.RESULT]
                self.results += sum(event.results for event in results)
                # Pools and loaders end their workers without warning, so their results do not count here. A loader's
                # results all have revisions after the first.
                self.own_results |= any(event.site.revision == 1 and not event.site.pooled for event in results)
                yield batch

    def _batch(self, batch: dict[str, Any]) -> list[Event]:
        """Add a batch's frames, sites and notes to this trace, and return its events."""
        self._frames += [
            Frame(file=str(file), line=int(line), function=str(function), source=str(source), user=bool(user))
            for file, line, function, source, user in batch["frames"]
        ]
        self.sites += [self._site(fields, number) for number, fields in enumerate(batch["sites"], len(self.sites))]
        for note in (self._note(fields) for fields in batch["notes"] if fields["note"] in BY_TAG):
            if isinstance(note, FormLabel):
                self.forms[note.form] = note.label
            elif isinstance(note, End):
                self.end = note
            else:
                self.notes.add([note])
        sites = self.sites
        return [
            Event(sites[site], step, constants, inputs, outputs)
            if type(inputs) is list
            else Event(sites[site], step, constants, self._unpacked(site, inputs, outputs), [])
            for site, step, constants, inputs, outputs in batch["events"]
        ]

    def _unpacked(self, site: int, fingerprints: str, forms: list[int]) -> list[Value]:
        self._forms[site] = forms or self._forms[site]
        return unpacked(fingerprints, self._forms[site])

    def _note(self, fields: dict[str, Any]) -> Note:
        sites = {name: self.sites[number] for name, number in fields.items() if name in ("site", "earlier")}
        return _validated(BY_TAG[fields["note"]], {**fields, **sites, "process": self.process, "rank": self.rank})

    def _site(self, fields: dict[str, Any], number: int) -> Site:
        boundary, seeding = fields["boundary"], fields["seeding"]
        return Site(
            kind=Kind(fields["kind"]),
            op=fields["op"],
            phase=Phase(fields["phase"]),
            module=fields["module"],
            module_type=fields["module_type"],
            stack=self._stack(fields),
            names=tuple(fields["names"]),
            boundary=boundary and Boundary(**{**boundary, "stack": self._stack(boundary)}),
            seeding=seeding and Seeding(**{**seeding, "how": Seeded(seeding["how"]), "stack": self._stack(seeding)}),
            random=fields["random"],
            pooled=fields["pooled"],
            model=fields.get("model"),
            calls=tuple((int(depth), str(name), str(kind)) for depth, name, kind in fields.get("calls", ())),
            revision=int(fields.get("revision", 1)),
            replayed=bool(fields.get("replayed")),
            shallow=Depth(fields["shallow"]) if fields.get("shallow") else None,
            number=number,
        )

    def _stack(self, fields: dict[str, Any]) -> tuple[Frame, ...]:
        return tuple(self._frames[index] for index in fields["stack"])


def closing_notes(folder: Path) -> list[End]:
    """Return the closing notes of a run that has ended. Raises if any process needed something that its torch lacks."""
    ends = [end for trace in open_run(folder).values() if (end := trace.peek_at_end())]
    if lack := next((end.lack for end in ends if end.lack), None):
        raise MissingFeature(lack)
    return ends


def final_notes(folder: Path, kind: type[N]) -> list[N]:
    """Return the notes of this kind that the processes of a run made as they ended."""
    return [note for trace in open_run(folder).values() for note in trace.peek_at_last(kind)]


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


def _read_header(path: Path) -> Header:
    header = _first_line(path)
    if header.get("format") != FORMAT:
        raise UsageError(f"{path} is not a detaudit trace, or is cut within its first line")
    if header.get("version") != VERSION:
        raise UsageError(f"{path} has trace format {header.get('version')}; this detaudit reads format {VERSION}")
    try:
        return _validated(Header, header)
    except DAMAGE:
        raise UsageError(f"{path}:1: the trace is damaged; record it again") from None


def unrecorded(folder: Path) -> list[str]:
    """Return the commands of the Python processes that ran without the recorder."""
    return sorted({path.read_text(errors="replace") for path in folder.glob(f"*{UNRECORDED}")})


def was_stopped(folder: Path) -> bool:
    """Return whether the recorder ended the program because it had made the steps asked for."""
    return any(folder.glob(f"*{STOPPED}"))
