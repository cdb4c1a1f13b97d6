"""TensorBoard's event files, without their wall times.

Each record is a protobuf message. The wire format is read directly, since importing a writer's own protos can bring in
torch or a tracker.
"""

import enum
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from detaudit.contents.blobs import Blob, place_name, text_of
from detaudit.contents.formats.protobuf import Fields, fields_of
from detaudit.contents.parts import FilePart

# A record is the length of its message, a checksum, the message, and another checksum.
RECORD_HEAD = struct.Struct("<Q4x")
CHECKSUM_SIZE = 4


class Encoding(enum.Enum):
    """What a field holds, if that is neither a message with a layout of its own nor floats."""

    WALL_TIME = enum.auto()
    TEXT = enum.auto()
    PLUGIN_DATA = enum.auto()
    ANY_FORMAT = enum.auto()


class ProtoField(NamedTuple):
    """How to read one field of a message."""

    holds: "Encoding | np.dtype[Any] | Layout"
    # A label is added to the names of the field's parts.
    label: str = ""
    # The entries of a map come in any order, and are named by their keys. `holds` then describes their values.
    is_map: bool = False


# A layout describes a message's fields by their numbers. Fields that it does not list are compared too.
Layout = dict[int, ProtoField]

FLOATS = np.dtype("<f4")
DOUBLES = np.dtype("<f8")
WALL_TIME = ProtoField(Encoding.WALL_TIME)
TEXT = ProtoField(Encoding.TEXT)

# These layouts follow TensorBoard's .proto files.
HPARAM_VALUE: Layout = {2: ProtoField(DOUBLES), 3: TEXT}
HPARAMS: Layout = {
    2: ProtoField({3: WALL_TIME}, "experiment"),
    3: ProtoField({1: ProtoField(HPARAM_VALUE, is_map=True), 5: WALL_TIME}, "session start"),
    4: ProtoField({2: WALL_TIME}, "session end"),
}
PLUGIN_DATA: Layout = {1: ProtoField(Encoding.TEXT, "plugin"), 2: ProtoField(Encoding.ANY_FORMAT)}
HPARAMS_PLUGIN_DATA: Layout = {**PLUGIN_DATA, 2: ProtoField(HPARAMS)}
METADATA: Layout = {1: ProtoField(Encoding.PLUGIN_DATA)}
IMAGE: Layout = {4: ProtoField(Encoding.ANY_FORMAT)}
TENSOR: Layout = {5: ProtoField(FLOATS), 6: ProtoField(DOUBLES), 8: TEXT}
HISTOGRAM: Layout = {
    1: ProtoField(DOUBLES, "min"),
    2: ProtoField(DOUBLES, "max"),
    3: ProtoField(DOUBLES, "count"),
    4: ProtoField(DOUBLES, "sum"),
    5: ProtoField(DOUBLES, "sum of squares"),
    6: ProtoField(DOUBLES, "limits"),
    7: ProtoField(DOUBLES, "buckets"),
}
SUMMARY_VALUE: Layout = {
    2: ProtoField(FLOATS),
    4: ProtoField(IMAGE, "image"),
    5: ProtoField(HISTOGRAM),
    8: ProtoField(TENSOR),
    9: ProtoField(METADATA),
}
GRAPH_NODE: Layout = {
    1: ProtoField(Encoding.TEXT, "name"),
    2: ProtoField(Encoding.TEXT, "op"),
    3: ProtoField(Encoding.TEXT, "input"),
    5: ProtoField(Encoding.ANY_FORMAT, is_map=True),
}
GRAPH: Layout = {1: ProtoField(GRAPH_NODE, "node")}
EVENT: Layout = {
    1: WALL_TIME,
    3: ProtoField(Encoding.TEXT, "version"),
    4: ProtoField(GRAPH, "graph"),
    10: ProtoField({1: TEXT}, "source"),
}

# These are the numbers of the fields that the functions below look at themselves.
EVENT_STEP = 2
EVENT_SUMMARY = 5
VALUE_TAG = 1
PLUGIN_NAME = 1
ENTRY_KEY = 1
ENTRY_VALUE = 2


def read(blob: Blob) -> Iterator[FilePart]:
    offset = 0
    while offset < blob.size:
        (length,) = RECORD_HEAD.unpack(blob.read(offset, RECORD_HEAD.size))
        with_checksum = blob.read(offset + RECORD_HEAD.size, length + CHECKSUM_SIZE)
        yield from _event_parts(blob, fields_of(with_checksum[:length]))
        offset += RECORD_HEAD.size + len(with_checksum)


def _event_parts(blob: Blob, event: Fields) -> Iterator[FilePart]:
    step = dict(event).get(EVENT_STEP, 0)
    for number, content in event:
        if number == EVENT_SUMMARY:
            for _, value in fields_of(content):
                yield from _value_parts(blob, step, fields_of(value))
        elif number != EVENT_STEP:
            yield from _message_parts(blob, blob.place_name(f"step {step}"), [(number, content)], EVENT)


def _value_parts(blob: Blob, step: int, value: Fields) -> Iterator[FilePart]:
    """Yield the parts of one value of a summary, named by its tag and step."""
    tag = text_of(dict(value).get(VALUE_TAG, b""))
    name = blob.place_name(f"{tag} at step {step}")
    other_fields = [(number, content) for number, content in value if number != VALUE_TAG]
    yield from _message_parts(blob, name, other_fields, SUMMARY_VALUE)
    # Several fields have no label, so this part tells which of them the value had.
    numbers = [number for number, _ in other_fields]
    yield FilePart(name, f"<fields {numbers}>")


def _message_parts(blob: Blob, name: str, fields: Fields, layout: Layout) -> Iterator[FilePart]:
    """Yield the parts of a message's fields in their order, and then those of its maps in the order of their keys."""
    map_entries = []
    for number, content in fields:
        field = layout.get(number) or ProtoField(Encoding.ANY_FORMAT, f"field {number}")
        if field.is_map:
            entry = dict(fields_of(content))
            key = text_of(entry.get(ENTRY_KEY, b""))
            map_entries.append((key, entry.get(ENTRY_VALUE, b""), field))
        else:
            field_name = place_name(name, field.label) if field.label else name
            yield from _field_parts(blob, field_name, content, field)
    for key, content, field in sorted(map_entries, key=lambda entry: entry[0]):
        yield from _field_parts(blob, place_name(name, key), content, field)


def _field_parts(blob: Blob, name: str, content: int | bytes, field: ProtoField) -> Iterator[FilePart]:
    holds = field.holds
    if holds is Encoding.WALL_TIME:
        return
    if isinstance(content, int):
        yield FilePart(name, np.array(content, np.uint64))
    elif holds is Encoding.TEXT or not content:
        yield FilePart(name, text_of(content))
    elif holds is Encoding.PLUGIN_DATA:
        fields = fields_of(content)
        is_hparams = (PLUGIN_NAME, b"hparams") in fields
        layout = HPARAMS_PLUGIN_DATA if is_hparams else PLUGIN_DATA
        yield from _message_parts(blob, name, fields, layout)
    elif holds is Encoding.ANY_FORMAT:
        yield from blob.holding(content).parts(name)
    elif isinstance(holds, dict):
        yield from _message_parts(blob, name, fields_of(content), holds)
    else:
        yield FilePart(name, np.frombuffer(content, holds).squeeze())
