"""Builds the frames and sites of a trace from its batches.

The runs of a round mostly have the same ones, and a deep model has tens of thousands. So a batch's tables are neither
parsed nor built if another trace has had the very same bytes up to there, and still holds what it made of them.
"""

import json
from dataclasses import dataclass
from typing import Any, cast
from weakref import WeakValueDictionary

import orjson
from xxhash import xxh3_128

from detaudit.terms import Frame, Phase
from detaudit.trace.sites import Boundary, Depth, Kind, Seeded, Seeding, Site

# The writer begins each line with the frames and the sites, and goes on with the notes.
_START = b'{"frames":'
_NOTES = b'"notes":'
_ONLY_EVENTS = b'{"frames":[],"sites":[],"notes":[],'


@dataclass(frozen=True)
class _Added:
    """What one batch has added to the tables."""

    frames: list[Frame]
    sites: list[Site]


_SHARED: WeakValueDictionary[int, _Added] = WeakValueDictionary()


class Tables:
    """The frames and sites of one trace. They are shared only with traces of the same `family`."""

    def __init__(self, family: str) -> None:
        self.sites: list[Site] = []
        self._frames: list[Frame] = []
        # This has taken in the tables of all batches so far, since a site refers to earlier frames.
        self._hasher = xxh3_128(ascii(family).encode())
        self._held: list[_Added] = []

    def take_from(self, line: bytes) -> dict[str, Any]:
        """Add the tables on a line of the current format, and return its batch."""
        if line.startswith(_ONLY_EVENTS):
            # orjson is faster. It would round a number of over 64 bits, which only a note can have.
            return cast(dict[str, Any], orjson.loads(line))
        tables, found, rest = line.partition(b"," + _NOTES)
        has_usual_order = found and tables.startswith(_START) and b',"sites":' in tables
        self._hasher.update(tables if has_usual_order else line)
        key = self._hasher.intdigest()
        added = _SHARED.get(key)
        batch: dict[str, Any] = json.loads(b"{" + _NOTES + rest if added else line)
        if added is None:
            added = self.add(batch)
        else:
            self._frames += added.frames
            self.sites += added.sites
        if added.sites:
            _SHARED[key] = added
            self._held.append(added)
        return batch

    def add(self, batch: dict[str, Any]) -> _Added:
        frames = [
            Frame(file=str(file), line=int(line), function=str(function), source=str(source), user=bool(user))
            for file, line, function, source, user in batch["frames"]
        ]
        self._frames += frames
        sites = [self._site(fields, number) for number, fields in enumerate(batch["sites"], len(self.sites))]
        self.sites += sites
        return _Added(frames, sites)

    def _site(self, fields: dict[str, Any], number: int) -> Site:
        shallow = Depth(fields["shallow"]) if fields["shallow"] else None
        return Site(
            kind=Kind(fields["kind"]),
            op=fields["op"],
            phase=Phase(fields["phase"]),
            module=fields["module"],
            module_type=fields["module_type"],
            stack=self._stack(fields),
            names=tuple(fields["names"]),
            boundary=self._boundary(fields["boundary"]),
            seeding=self._seeding(fields["seeding"]),
            random=fields["random"],
            pooled=fields["pooled"],
            model=fields["model"],
            calls=tuple((int(depth), str(name), str(kind)) for depth, name, kind in fields["calls"]),
            tensor_count=int(fields["tensor_count"]),
            incidental=bool(fields["incidental"]),
            late=bool(fields["late"]),
            replayed=bool(fields["replayed"]),
            shallow=shallow,
            number=number,
        )

    def _boundary(self, fields: dict[str, Any] | None) -> Boundary | None:
        if fields is None:
            return None
        fields["stack"] = self._stack(fields)
        return Boundary(**fields)

    def _seeding(self, fields: dict[str, Any] | None) -> Seeding | None:
        if fields is None:
            return None
        fields["how"] = Seeded(fields["how"])
        fields["stack"] = self._stack(fields)
        return Seeding(**fields)

    def _stack(self, fields: dict[str, Any]) -> tuple[Frame, ...]:
        return tuple(map(self._frames.__getitem__, fields["stack"]))
