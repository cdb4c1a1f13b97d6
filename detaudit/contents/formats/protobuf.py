"""Splits protobuf messages into their fields, with no schema. It is no format of its own, but serves `events.py`."""

from typing import Any

# Each field is its number, and an integer or bytes.
Fields = list[tuple[int, Any]]

# These are protobuf's four wire types. The last two have a fixed size in bytes.
VARINT = 0
LENGTH_FIRST = 2
FIXED_SIZES = {1: 8, 5: 4}
LONGEST_VARINT = 10


def fields_of(message: bytes) -> Fields:
    """Return the fields of a message, in the order in which they were written."""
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
    for index, byte in enumerate(message[offset : offset + LONGEST_VARINT]):
        # Each byte has seven bits of the number, lowest first. Its top bit says that another byte follows.
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, offset + index + 1
    raise EOFError("a number does not end")
