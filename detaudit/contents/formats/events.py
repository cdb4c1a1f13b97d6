"""TensorBoard's event files, without their wall times.

Each record is a protobuf message. The wire format is read directly, since importing a writer's own protos can bring in
torch or a tracker.
"""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from detaudit.contents.blobs import Blob, at, text_of
from detaudit.contents.parts import FilePart

RECORD_HEAD = struct.Struct("<Q4x")
CHECKSUM_SIZE = 4
# These are protobuf's wire types. The other two have the fixed sizes below.
VARINT, LENGTH_FIRST = 0, 2
FIXED_SIZES = {1: 8, 5: 4}

# A layout maps a message's field numbers to a name and a kind. The kind is a dtype, another layout, one of the three
# words below, or None for bytes of any format. Fields that a layout does not list are compared too.
Layout = dict[int, tuple[str, Any]]
WALL_TIME, TEXT, PLUGIN = "wall time", "text", "plugin"
# This is used as a field's name, not as its kind. It marks a field whose entries come in any order.
MAP = "map"

HPARAM: Layout = {2: ("", "<f8"), 3: ("", TEXT)}
HPARAMS: Layout = {
    2: ("experiment", {3: ("", WALL_TIME)}),
    3: ("session start", {1: (MAP, HPARAM), 5: ("", WALL_TIME)}),
    4: ("session end", {2: ("", WALL_TIME)}),
}
TENSOR: Layout = {5: ("", "<f4"), 6: ("", "<f8"), 8: ("", TEXT)}
HISTOGRAM: Layout = {
    number: (name, "<f8")
    for number, name in enumerate(("min", "max", "count", "sum", "sum of squares", "limits", "buckets"), 1)
}
VALUE: Layout = {
    2: ("", "<f4"),
    4: ("image", {4: ("", None)}),
    5: ("", HISTOGRAM),
    8: ("", TENSOR),
    9: ("", {1: ("", PLUGIN)}),
}
GRAPH: Layout = {1: ("node", {1: ("name", TEXT), 2: ("op", TEXT), 3: ("input", TEXT), 5: (MAP, None)})}
EVENT: Layout = {1: ("", WALL_TIME), 3: ("version", TEXT), 4: ("graph", GRAPH), 10: ("source", {1: ("", TEXT)})}
# These are the numbers of two fields of an event.
STEP, SUMMARY = 2, 5

Fields = list[tuple[int, Any]]


def read(blob: Blob) -> Iterator[FilePart]:
    offset = 0
    while offset < blob.size:
        (length,) = RECORD_HEAD.unpack(blob.read(offset, RECORD_HEAD.size))
        record = blob.read(offset + RECORD_HEAD.size, length + CHECKSUM_SIZE)
        yield from _event_parts(blob, _fields(record[:length]))
        offset += RECORD_HEAD.size + len(record)


def _event_parts(blob: Blob, event: Fields) -> Iterator[FilePart]:
    step = dict(event).get(STEP, 0)
    for number, content in event:
        if number == SUMMARY:
            for _, value in _fields(content):
                yield from _value_parts(blob, step, _fields(value))
        elif number != STEP:
            yield from _message_parts(blob, blob.at(f"step {step}"), [(number, content)], EVENT)


def _value_parts(blob: Blob, step: int, value: Fields) -> Iterator[FilePart]:
    """Yield the parts of one value of a summary, named by its tag, which is field 1."""
    tag = text_of(dict(value).get(1, b""))
    name = blob.at(f"{tag} at step {step}")
    rest = [(number, content) for number, content in value if number != 1]
    yield from _message_parts(blob, name, rest, VALUE)
    yield FilePart(name, f"<fields {[number for number, _ in rest]}>")


def _message_parts(blob: Blob, name: str, fields: Fields, layout: Layout) -> Iterator[FilePart]:
    entries = []
    for number, content in fields:
        label, kind = layout.get(number, (f"field {number}", None))
        if label == MAP:
            entry = dict(_fields(content))
            entries.append((text_of(entry.get(1, b"")), entry.get(2, b""), kind))
        else:
            yield from _field_parts(blob, at(name, label) if label else name, content, kind)
    for key, content, kind in sorted(entries, key=lambda entry: entry[0]):
        yield from _field_parts(blob, at(name, key), content, kind)


def _field_parts(blob: Blob, name: str, content: Any, kind: Any) -> Iterator[FilePart]:
    if kind == WALL_TIME:
        return
    if isinstance(content, int):
        yield FilePart(name, np.array(content, np.uint64))
    elif kind == TEXT or not content:
        yield FilePart(name, text_of(content))
    elif kind == PLUGIN:
        fields = _fields(content)
        is_hparams = (1, b"hparams") in fields
        yield from _message_parts(blob, name, fields, {1: ("plugin", TEXT), 2: ("", HPARAMS if is_hparams else None)})
    elif isinstance(kind, dict):
        yield from _message_parts(blob, name, _fields(content), kind)
    elif kind:
        yield FilePart(name, np.frombuffer(content, kind).squeeze())
    else:
        yield from blob.holding(content).parts(name)


def _fields(message: bytes) -> Fields:
    """Split a protobuf message into pairs of a field number and an integer or bytes."""
    fields: Fields = []
    offset = 0
    while offset < len(message):
        key, offset = _varint(message, offset)
        number, wire_type = divmod(key, 8)
        if wire_type == VARINT:
            value, offset = _varint(message, offset)
            fields.append((number, value))
            continue
        if wire_type == LENGTH_FIRST:
            length, offset = _varint(message, offset)
        else:
            length = FIXED_SIZES[wire_type]
        fields.append((number, message[offset : offset + length]))
        offset += length
    if offset != len(message):
        raise EOFError("a field is cut short")
    return fields


def _varint(message: bytes, offset: int) -> tuple[int, int]:
    """Return the variable-length integer at `offset`, and the offset after it."""
    value = 0
    for index, byte in enumerate(message[offset : offset + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, offset + index + 1
    raise EOFError("a number does not end")
