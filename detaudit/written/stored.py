"""Stores a run's output in a recording, and loads it again.

A recording holds hashes and the lines of code that printed, but none of the printed text.
"""

import dataclasses
import json
import tempfile
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

from xxhash import xxh3_64, xxh3_64_hexdigest

from detaudit.contents.reading import parts_of
from detaudit.disk.restore.leftovers import digest
from detaudit.disk.stamps import stamp
from detaudit.files import shown_path, write_atomically
from detaudit.terms import Frame, Phase
from detaudit.trace.sites import Kind, Site
from detaudit.written.appends import EarlierEnds, copy_from
from detaudit.written.labels import Labels
from detaudit.written.record import LeftFile, PrintedLine, Written

# The times of files lag the clock by up to one tick of the kernel's.
_FILE_TICK_S = 0.02


def store(written: Written, ends: EarlierEnds, path: Path) -> None:
    """Write the hashes of a run's output to `path`.

    Each line and file is hashed both as it is and without the run's labels. The plain hash is needed because a result
    may equal a label, such as a process id, by chance.
    """
    labels = Labels(written)
    # Hashing a site is slow, so each line finds its number by the site's id.
    sites_by_id = {id(line.site): line.site for line in written.lines}
    sites = {site: number for number, site in enumerate(dict.fromkeys(sites_by_id.values()))}
    numbers = {key: sites[site] for key, site in sites_by_id.items()}
    fields = {
        "lines_before_clock": written.lines_before_clock,
        "spans": written.spans,
        "sites": [_fields_of_site(site) for site in sites],
        "lines": [_fields_of_line(line, numbers[id(line.site)], labels) for line in written.lines],
        "animations": [number for number, line in enumerate(written.lines) if line.is_animation],
        "has_one_native_writer": written.has_one_native_writer,
        "files": [_fields_of_file(name, written, ends, labels) for name in written.files],
    }
    write_atomically(path, json.dumps(fields, separators=(",", ":")) + "\n")


def _fields_of_line(line: PrintedLine, site: int, labels: Labels) -> list[object]:
    plain_hash = _hash(line.text)
    unlabelled = labels.out_of(line.text)
    unlabelled_hash = plain_hash if unlabelled == line.text else _hash(unlabelled)
    return [line.pid, line.thread, site, line.step, plain_hash, unlabelled_hash]


def _fields_of_file(name: str, written: Written, ends: EarlierEnds, labels: Labels) -> dict[str, object]:
    left = written.files[name]
    finished_at = stamp(name).modified / 1e9 + _FILE_TICK_S
    return {
        "name": shown_path(name),
        "unlabelled": labels.out_of(shown_path(name)),
        "before_clock": finished_at < written.clock_read_at and bool(left.content),
        "hashes": _hashes_of(left, ends.appended_at(name), labels),
    }


def spans_in(paths: list[Path]) -> list[tuple[float, float]]:
    spans = []
    for node in _read(paths):
        spans += [(began, ended) for began, ended in node["spans"]]
    return spans


def load_pair(first: list[Path], second: list[Path]) -> tuple[Written, Written]:
    """Load the output of two recordings, each from the files of all its nodes.

    Hashes take the place of text. A plain hash is used if both recordings have it, and otherwise the one without
    labels.
    """
    first_nodes = _read(first)
    second_nodes = _read(second)
    common = set(_plain_values(first_nodes)) & set(_plain_values(second_nodes))
    return _loaded(first_nodes, common), _loaded(second_nodes, common)


def _read(paths: list[Path]) -> list[dict[str, Any]]:
    return [json.loads(path.read_bytes()) for path in paths]


def _plain_values(nodes: list[dict[str, Any]]) -> Iterator[Hashable]:
    for node in nodes:
        for *_, plain_hash, _ in node["lines"]:
            yield plain_hash
        for file in node["files"]:
            yield file["name"]
            for file_hash in file["hashes"]:
                yield file["unlabelled"], file_hash


def _loaded(nodes: list[dict[str, Any]], common: set[Hashable]) -> Written:
    def either(plain: str, without_labels: str) -> str:
        return plain if plain in common else without_labels

    written = Written(has_one_native_writer=len(nodes) == 1 and bool(nodes[0]["has_one_native_writer"]))
    for node in nodes:
        if node["lines_before_clock"] is not None and written.lines_before_clock is None:
            written.lines_before_clock = len(written.lines) + node["lines_before_clock"]
        sites = [_site(fields) for fields in node["sites"]]
        animations = set(node["animations"])
        for number, (pid, thread, site, step, *hashes) in enumerate(node["lines"]):
            line = PrintedLine(int(pid), int(thread), sites[site], int(step), either(*hashes))
            written.lines.append(line._replace(is_drawn_over=number in animations))
        for file in node["files"]:
            shared = [file_hash for file_hash in file["hashes"] if (file["unlabelled"], file_hash) in common]
            left = LeftFile(digest=min(shared or file["hashes"]), is_before_clock=bool(file["before_clock"]))
            name = either(file["name"], file["unlabelled"])
            # Several temporary names may be equal once their labels are out, so a number keeps them apart.
            if name in written.files:
                name = f"{name} ({len(written.files)})"
            written.files[name] = left
    return written


def _fields_of_site(site: Site) -> dict[str, object]:
    stack = [dataclasses.asdict(frame) for frame in site.stack if frame.user or frame is site.stack[-1]]
    return {"kind": site.kind, "op": site.op, "phase": site.phase, "pooled": site.pooled, "stack": stack}


def _site(fields: dict[str, Any]) -> Site:
    stack = tuple(Frame(**frame) for frame in fields["stack"])
    kind = Kind(fields["kind"])
    phase = Phase(fields["phase"])
    return Site(kind=kind, op=str(fields["op"]), phase=phase, pooled=bool(fields["pooled"]), stack=stack)


def _hash(text: str) -> str:
    """Return a hash of the text. It starts with a letter, so that it is never taken for a number."""
    return "h" + xxh3_64_hexdigest(text.encode(errors="backslashreplace"))


def _hashes_of(left: LeftFile, appended_at: int, labels: Labels) -> list[str]:
    """Return several hashes of a file. Two files are equal if they have one of these in common."""
    if left.content is None:
        return [_hash(left.note), _hash(labels.out_of(left.note))]
    hashes = _of_content(left.content, labels)
    if appended_at:
        with tempfile.NamedTemporaryFile() as added:
            copy_from(left.content, appended_at, added)
            hashes += _of_content(Path(added.name), labels)
    return hashes


def _of_content(path: Path, labels: Labels) -> list[str]:
    """Return a hash of the file's bytes, and one of its parsed content without labels."""
    content = xxh3_64()
    for name, value in parts_of(path):
        if isinstance(value, str):
            data = labels.out_of(value).encode(errors="backslashreplace")
        elif isinstance(value, bytes):
            data = value
        else:
            data = f"{value.dtype}{value.shape}".encode() + value.tobytes()
        content.update(_hash(labels.out_of(name)).encode() + len(data).to_bytes(8, "big") + data)
    return [f"h{digest(str(path)):x}", f"h{content.hexdigest()}"]
