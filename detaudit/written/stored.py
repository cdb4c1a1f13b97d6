"""What a recording holds of its run's output: hashes, and the lines of code that printed. It holds no text."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from xxhash import xxh3_64, xxh3_64_hexdigest

from detaudit.contents.reading import parts_of
from detaudit.disk.keeping.leftovers import digest
from detaudit.files import shown_path, write_atomically
from detaudit.terms import Frame, Phase
from detaudit.trace.sites import Kind, Site
from detaudit.written.labels import Labels
from detaudit.written.record import LeftFile, PrintedLine, Written


def store(written: Written, path: Path) -> None:
    """Each hash is there twice: as it was, and without the run's labels, one of which a result may equal by chance."""
    labels = Labels(written.labels, [written.span])
    sites = {site: number for number, site in enumerate(dict.fromkeys(line.site for line in written.lines))}
    fields = {
        "lines_before_clock": written.lines_before_clock,
        "sites": [_fields_of(site) for site in sites],
        "lines": [
            [line.pid, line.thread, sites[line.site], line.step, _hash(line.text), _hash(labels.out_of(line.text))]
            for line in written.lines
        ],
        "files": [
            [shown_path(name), labels.out_of(shown_path(name)), *_hashes_of(left, labels)]
            for name, left in written.files.items()
        ],
    }
    write_atomically(path, json.dumps(fields, separators=(",", ":")) + "\n")


def load_pair(first: list[Path], second: list[Path]) -> tuple[Written, Written]:
    """The output of two recordings, each from the files of all its nodes."""
    stored = [[json.loads(path.read_bytes()) for path in paths] for paths in (first, second)]
    plain = [{each for node in nodes for each in _plain_values(node)} for nodes in stored]
    common = plain[0] & plain[1]
    return _loaded(stored[0], common), _loaded(stored[1], common)


def _plain_values(node: dict[str, Any]) -> list[str]:
    return [line[4] for line in node["lines"]] + [value for file in node["files"] for value in (file[0], file[2])]


def _loaded(nodes: list[dict[str, Any]], common: set[str]) -> Written:
    def either(plain: str, without_labels: str) -> str:
        return plain if plain in common else without_labels

    written = Written()
    for node in nodes:
        if node["lines_before_clock"] is not None and written.lines_before_clock is None:
            written.lines_before_clock = len(written.lines) + node["lines_before_clock"]
        sites = [_site(fields) for fields in node["sites"]]
        for pid, thread, site, step, *hashes in node["lines"]:
            written.lines.append(PrintedLine(int(pid), int(thread), sites[site], int(step), either(*hashes)))
        for name, unlabelled, *hashes in node["files"]:
            written.files[either(name, unlabelled)] = LeftFile(digest=either(*hashes))
    return written


def _fields_of(site: Site) -> dict[str, object]:
    stack = [dataclasses.asdict(frame) for frame in site.stack if frame.user or frame is site.stack[-1]]
    return {"kind": site.kind, "op": site.op, "phase": site.phase, "pooled": site.pooled, "stack": stack}


def _site(fields: dict[str, Any]) -> Site:
    stack = tuple(Frame(**frame) for frame in fields["stack"])
    kind, phase = Kind(fields["kind"]), Phase(fields["phase"])
    return Site(kind=kind, op=str(fields["op"]), phase=phase, pooled=bool(fields["pooled"]), stack=stack)


def _hash(text: str) -> str:
    """With a letter in front, so that it is never taken for a number."""
    return "h" + xxh3_64_hexdigest(text.encode(errors="backslashreplace"))


def _hashes_of(left: LeftFile, labels: Labels) -> tuple[str, str]:
    if left.content is None:
        return _hash(left.note), _hash(labels.out_of(left.note))
    content = xxh3_64()
    for name, value in parts_of(left.content):
        if isinstance(value, str):
            data = labels.out_of(value).encode(errors="backslashreplace")
        else:
            data = value if isinstance(value, bytes) else f"{value.dtype}{value.shape}".encode() + value.tobytes()
        content.update(_hash(labels.out_of(name)).encode() + len(data).to_bytes(8, "big") + data)
    return f"h{digest(str(left.content)):x}", f"h{content.hexdigest()}"
