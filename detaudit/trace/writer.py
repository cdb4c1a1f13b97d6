"""Appends one process's events to its trace file, a batch to a line."""

import json
import os
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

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
FLUSH_AFTER_S = 1.0


class TraceWriteError(DetauditError):
    """The trace could not be written."""


def _fetched(pending: Any) -> object:
    """Return a fingerprint that was computed on a device, waiting for it if need be."""
    return pending.value()


def encode_event(event: tuple[Any, ...]) -> bytes:
    """Encode one event as JSON. This waits for any fingerprint that is still on its device."""
    if orjson is None:
        return json.dumps(event, separators=(",", ":"), default=_fetched).encode()
    try:
        return orjson.dumps(event, default=_fetched)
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
        self.events: list[bytes | tuple[Any, ...]] = []
        self.batch = BATCH
        self._written = 0
        # This is set when fingerprints are computed on a device. Events are then encoded only when they are flushed.
        self.deferred = False
        # This returns true while the device may not be read, and no events are flushed meanwhile.
        self.must_wait: Callable[[], bool] = lambda: False
        self.closed = False
        self._flushing = False
        self._folder = folder
        self._header = header
        self._sites: list[Site] = []
        self._sites_written = 0
        self._frames: dict[Frame, int] = {}
        self._new_frames: list[Frame] = []
        self._notes: list[Note] = []
        self._descriptor: int | None = None
        self._failure: TraceWriteError | None = None
        self._flushed_at = time.monotonic()
        self.lock = threading.RLock()
        self._encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=self._plain).encode

    @property
    def count(self) -> int:
        """The number of events so far, written or not."""
        return self._written + len(self.events)

    def add_site(self, site: Site) -> None:
        """Add the site with the next number."""
        self._sites.append(site)

    def note(self, note: Note) -> None:
        self._notes.append(note)

    def flush_if_stale(self) -> None:
        if time.monotonic() - self._flushed_at > FLUSH_AFTER_S:
            self.flush()

    def flush(self, *, with_events: bool = True) -> None:
        with self.lock:
            # A finalizer may record an event in the middle of a flush, which is then left for the next.
            if self.closed or self._flushing:
                return
            if with_events and self.must_wait():
                return
            self._flushing = True
            try:
                events = self.events[:] if with_events else []
                self._write_batch(events)
            finally:
                self._flushing = False

    def _write_batch(self, events: list[bytes | tuple[Any, ...]]) -> None:
        # Other threads go on appending, so take what is there now and leave the lists in place.
        notes = self._notes[:]
        sites = self._sites[self._sites_written :]
        encoded = [event if isinstance(event, bytes) else encode_event(event) for event in events]
        events_json = b",".join(encoded).decode()
        # Encoding the sites numbers their new frames, so it must come before the frames are encoded.
        sites_json = self._encode(sites)
        frames = [[frame.file, frame.line, frame.function, frame.source, frame.user] for frame in self._new_frames]
        frames_json = self._encode(frames)
        notes_json = self._encode([_note_fields(note) for note in notes])
        tables = f'"frames":{frames_json},"sites":{sites_json},"notes":{notes_json}'
        self._write(f'{{{tables},"events":[{events_json}]}}\n')
        # Nothing is dropped before it is written, since the program may catch a RecursionError from here and go on.
        del self.events[: len(events)]
        del self._notes[: len(notes)]
        del self._new_frames[:]
        self._written += len(events)
        self._sites_written += len(sites)
        self._flushed_at = time.monotonic()

    def close(self) -> None:
        self.flush()
        self.closed = True
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def restart(self) -> None:
        """In a forked child: drop the parent's file and events, and keep the numbers of its sites."""
        self.events.clear()
        self._notes = [note for note in self._notes if isinstance(note, FormLabel)]
        self._frames.clear()
        self._new_frames.clear()
        self._written = 0
        self._sites_written = 0
        self._descriptor = None
        self.must_wait = lambda: False
        self._flushing = False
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
