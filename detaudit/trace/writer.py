"""Appends one process's events to its trace file, a batch to a line."""

import json
import os
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any, SupportsBytes

from detaudit.errors import DetauditError
from detaudit.migrations.formats import TRACE
from detaudit.space import why_unwritten
from detaudit.terms import Frame
from detaudit.trace import alarm
from detaudit.trace.events import Header
from detaudit.trace.names import FORMAT, SUFFIX
from detaudit.trace.notes import FormLabel, Note
from detaudit.trace.sites import SITE_FIELDS, Boundary, Seeding, Site

try:
    import orjson
# An audited program may have an interpreter of its own, without orjson.
except ImportError:
    orjson = None  # type: ignore[assignment]

BATCH = 2048
# Events are encoded this many at a time. One call for each would be slower, and thousands of waiting tuples would keep
# the garbage collector busy.
GROUP = 64
FLUSH_AFTER_S = 1.0
# This is kept from before the recorder wraps the clock for the program, which makes it slow.
real_clock = time.monotonic


class TraceWriteError(DetauditError):
    """The trace could not be written."""


def _fetched(pending: Any) -> object:
    """Return a fingerprint that was computed on a device, waiting for it if need be."""
    return pending.value()


def encode_events(events: list[Any]) -> bytes:
    """Encode events as JSON, with commas between them. This waits for any fingerprint that is still on its device."""
    if orjson is None:
        return json.dumps(events, separators=(",", ":"), default=_fetched).encode()[1:-1]
    try:
        return orjson.dumps(events, default=_fetched)[1:-1]
    except orjson.JSONEncodeError as error:
        # The cause is the device's own error, or Ctrl-C.
        raise error.__cause__ or error from None


def _note_fields(note: Note) -> dict[str, object]:
    """Return the JSON of a note. It leaves out what the header says, and what was not recorded."""
    fields: dict[str, object] = {"note": note.tag}
    for name, value in vars(note).items():
        if isinstance(value, Site):
            fields[name] = value.number
        elif name not in ("process", "rank") and value is not None:
            fields[name] = _written_out(value)
    return fields


def _written_out(value: Any) -> object:
    """Return a note's field with each dataclass as a dict. The encoder would write a frame as its number."""
    if type(value) is tuple:
        return [_written_out(item) for item in value]
    return vars(value) if is_dataclass(value) else value


class TraceWriter:
    """Writes one trace. The file is created at the first flush, by which time the process knows its name."""

    def __init__(self, folder: Path, header: Callable[[], Header]) -> None:
        # These are the latest events. Earlier ones wait in groups, each of which gives its JSON.
        self.events: list[tuple[Any, ...]] = []
        self._groups: list[SupportsBytes | bytes] = []
        self.batch = BATCH
        # These count the events that have been put into groups, and those of them that have been written.
        self._grouped = 0
        self._written = 0
        # This is set when fingerprints are computed on a device. It makes a group without waiting for them.
        self.postpone: Callable[[list[Any]], SupportsBytes | bytes] | None = None
        # This returns true while the device may not be read, and no events are flushed meanwhile.
        self.must_wait: Callable[[], bool] = lambda: False
        self.closed = False
        self._is_busy = False
        self._folder = folder
        self._header = header
        self._sites: list[Site] = []
        self._sites_written = 0
        self._frames: dict[Frame, int] = {}
        self._new_frames: list[Frame] = []
        self._notes: list[Note] = []
        self._descriptor: int | None = None
        self._failure: TraceWriteError | None = None
        self._flushed_at = real_clock()
        self.lock = threading.RLock()
        self._encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=self._plain).encode

    @property
    def count(self) -> int:
        """The number of events so far, written or not."""
        return self._grouped + len(self.events)

    def add_site(self, site: Site) -> None:
        """Add the site with the next number."""
        self._sites.append(site)

    def note(self, note: Note) -> None:
        self._notes.append(note)

    def flush_if_stale(self) -> None:
        if real_clock() - self._flushed_at > FLUSH_AFTER_S:
            self.flush()

    def make_room(self) -> None:
        """Put the latest events into a group, and flush if a batch is full. Another thread may be doing so already."""
        if not self.lock.acquire(blocking=False):
            return
        try:
            if self._grouped + len(self.events) - self._written >= self.batch:
                self.flush()
            if self.events and not self._is_busy:
                self._is_busy = True
                try:
                    self._group_events()
                finally:
                    self._is_busy = False
        finally:
            self.lock.release()

    def flush(self, *, with_events: bool = True) -> None:
        with self.lock:
            # A finalizer may record an event in the middle of a flush, which is then left for the next.
            if self.closed or self._is_busy:
                return
            if with_events and self.must_wait():
                return
            self._is_busy = True
            try:
                if with_events and self.events:
                    self._group_events()
                self._write_batch(with_events)
            finally:
                self._is_busy = False

    def _group_events(self) -> None:
        # Other threads go on appending, so take what is there now and leave the list in place.
        events = self.events[:]
        make_group = self.postpone or encode_events
        self._groups.append(make_group(events))
        self._grouped += len(events)
        del self.events[: len(events)]

    def _write_batch(self, with_events: bool) -> None:
        notes = self._notes[:]
        sites = self._sites[self._sites_written :]
        events_json = ""
        if with_events:
            events_json = b",".join(map(bytes, self._groups)).decode()
        # Encoding the sites numbers their new frames, so it must come before the frames are encoded.
        sites_json = self._encode(sites)
        frames = [[frame.file, frame.line, frame.function, frame.source, frame.user] for frame in self._new_frames]
        frames_json = self._encode(frames)
        notes_json = self._encode([_note_fields(note) for note in notes])
        tables = f'"frames":{frames_json},"sites":{sites_json},"notes":{notes_json}'
        self._write(f'{{{tables},"events":[{events_json}]}}\n')
        # Nothing is dropped before it is written, since the program may catch a RecursionError from here and go on.
        if with_events:
            self._groups.clear()
            self._written = self._grouped
        del self._notes[: len(notes)]
        del self._new_frames[:]
        self._sites_written += len(sites)
        self._flushed_at = real_clock()

    def close(self) -> None:
        self.flush()
        self.closed = True
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def restart(self) -> None:
        """In a forked child: drop the parent's file and events, and keep the numbers of its sites."""
        self.events.clear()
        self._groups.clear()
        self._grouped = 0
        self._notes = [note for note in self._notes if isinstance(note, FormLabel)]
        self._frames.clear()
        self._new_frames.clear()
        self._written = 0
        self._sites_written = 0
        self._descriptor = None
        self.must_wait = lambda: False
        self._is_busy = False
        self.lock = threading.RLock()

    def _plain(self, value: Any) -> object:
        """Convert what the JSON encoder cannot. A frame becomes its number, and is added to the table if it is new."""
        if isinstance(value, Frame):
            if value not in self._frames:
                self._frames[value] = len(self._frames)
                self._new_frames.append(value)
            return self._frames[value]
        if isinstance(value, Site):
            return {name: getattr(value, name) for name in SITE_FIELDS}
        if isinstance(value, Boundary | Seeding):
            return vars(value)
        return _fetched(value)

    def _write(self, line: str) -> None:
        # The program may have caught the earlier failure, but a trace with a gap must never get its closing note.
        if self._failure:
            raise self._failure
        try:
            if self._descriptor is None:
                self._descriptor, header = self._create()
                line = f"{self._encode(header)}\n{line}"
            data = memoryview(line.encode())
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            self._failure = TraceWriteError(why_unwritten("the trace", str(self._folder), error))
            alarm.sound(str(self._failure))
            raise self._failure from None

    def _create(self) -> tuple[int, dict[str, Any]]:
        """Create the trace file, and return its descriptor and header. A taken name gets `+2`, `+3` and so on."""
        header = {"format": FORMAT, "version": TRACE.version, **asdict(self._header())}
        name = header["process"]
        count = 1
        while True:
            try:
                path = self._folder / f"{header['process']}{SUFFIX}"
                return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o644), header
            except FileExistsError:
                count += 1
                header["process"] = f"{name}+{count}"
