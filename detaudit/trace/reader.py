"""Reads trace files a batch at a time, so that memory does not grow with the run."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from detaudit.errors import UsageError
from detaudit.terms import Frame, Phase
from detaudit.trace.events import (
    FORMAT,
    STOPPED,
    SUFFIX,
    UNRECORDED,
    VERSION,
    Boundary,
    Event,
    Kind,
    Seeded,
    Seeding,
    Site,
)

MAX_HEADER = 1 << 16
DAMAGE = (ValueError, TypeError, KeyError, IndexError, AttributeError, RecursionError)


class Trace:
    """One process of one run. Sites, forms and notes fill up as `events` is consumed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        header = _read_header(path)
        self.process: str = str(header.get("process"))
        self.rank: int | None = header["rank"] if isinstance(header.get("rank"), int) else None
        self.revision: int = header["revision"] if isinstance(header.get("revision"), int) else 1
        self.pid: int = header["pid"] if isinstance(header.get("pid"), int) else 0
        self.launch = str(header.get("launch", ""))  # how the process was started
        self.results = 0  # that have been read
        self.own_results = False  # some of them are of no pool, which may end its workers without warning
        self.sites: list[Site] = []
        self.forms: dict[int, str] = {}
        self.notes: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._frames: list[Frame] = []
        self._last_step: int | None = None  # once all is read

    def slim(self) -> None:
        """Keep only the sites that notes are about."""
        if self.sites and "end" in self.notes:
            noted = {note.get("site") for notes in self.notes.values() for note in notes}
            self.sites = [site if number in noted else self.sites[0] for number, site in enumerate(self.sites)]
            self._frames, self.forms = [], {}

    def has_events(self) -> bool:
        return next(Trace(self.path).events(), None) is not None  # reading fills a trace up, so read another

    def ends_before(self, step: int) -> bool:
        """Was the process killed or stopped, so that it had no chance to match another run's events in `step`?"""
        if self._last_step is None:
            return False
        ends = self.notes.get("end")
        return step > self._last_step and bool(ends[0].get("stopped")) if ends else step >= self._last_step

    def is_empty(self, form: int) -> bool:
        return "0" in self.forms.get(form, "").partition("[")[2].rstrip("]").split(",")

    def is_scalar(self, form: int) -> bool:
        return self.forms.get(form, "").endswith(("[]", "[1]"))

    def steps(self) -> int:
        """How many the process made, if it came to its end."""
        with self.path.open("rb") as file:
            last = deque(file, maxlen=1)[0]
        notes = json.loads(last).get("notes", ()) if last.endswith(b"\n") else ()
        return next((int(note["steps"]) for note in notes if note["note"] == "end"), 0)

    def ending(self, field: str) -> Any:
        """A field of the closing note, once all is read."""
        return next((end.get(field) for end in self.notes.get("end", ())), None)

    def events(self) -> Iterator[Event]:
        step = 0
        with self.path.open("rb") as file:
            file.readline()
            for number, line in enumerate(file, start=2):
                if not line.endswith(b"\n"):
                    break  # the process was killed while writing
                try:
                    batch = self._batch(json.loads(line))
                except DAMAGE:
                    raise UsageError(f"{self.path}:{number}: the trace is damaged; record it again") from None
                results = [event for event in batch if event.site.kind is Kind.RESULT]
                self.results += sum(event.results for event in results)
                self.own_results |= any(event.site.revision == 1 and not event.site.pooled for event in results)
                yield from batch
                step = batch[-1].step if batch else step
        self._last_step = step

    def _batch(self, batch: dict[str, Any]) -> list[Event]:
        self._frames += [
            Frame(file=str(file), line=int(line), function=str(function), source=str(source), user=bool(user))
            for file, line, function, source, user in batch["frames"]
        ]
        self.sites += map(self._site, batch["sites"])
        for note in batch["notes"]:
            if note["note"] == "form":
                self.forms[note["form"]] = str(note["label"])
            else:
                self.notes[note["note"]].append(note)
        sites = self.sites
        return [Event(sites[site], *rest) for site, *rest in batch["events"]]

    def _site(self, fields: dict[str, Any]) -> Site:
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
        )

    def _stack(self, fields: dict[str, Any]) -> tuple[Frame, ...]:
        return tuple(self._frames[index] for index in fields["stack"])


def open_run(folder: Path) -> dict[str, Trace]:
    """The traces of one run, by process. One that was killed just as it made its file has left that empty."""
    traces = (Trace(path) for path in sorted(folder.glob(f"*{SUFFIX}")) if not _is_empty(path))
    return {trace.process: trace for trace in traces}


def _is_empty(path: Path) -> bool:
    return path.is_file() and path.stat().st_size == 0


def _read_header(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline(MAX_HEADER))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except DAMAGE:
        header = None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise UsageError(f"{path} is not a detaudit trace, or is cut within its first line")
    if header.get("version") != VERSION:
        raise UsageError(f"{path} has trace format {header.get('version')}; this detaudit reads format {VERSION}")
    return header


def unrecorded(folder: Path) -> list[str]:
    """The commands of the Python processes that ran without the recorder."""
    return sorted({path.read_text(errors="replace") for path in folder.glob(f"*{UNRECORDED}")})


def was_stopped(folder: Path) -> bool:
    """Did the recorder end the program, once it had made the steps asked for?"""
    return any(folder.glob(f"*{STOPPED}"))
