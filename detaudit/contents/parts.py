"""A piece of a file's content, and how two of them are compared and shown."""

import re
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

# A part is shown in at most this many characters.
WIDTH = 160
# This many characters are shown before the first that differs.
LEAD = 60
BYTES_SHOWN = 16
ELEMENTS_SHOWN = 6
# Arrays are compared this many elements at a time.
ELEMENTS_AT_ONCE = 1 << 20
MISSING = "(nothing)"
# This matches the name of a table's column, whose elements are called rows.
COLUMN = re.compile(r"(^|, )column ")

PartValue: TypeAlias = str | bytes | NDArray[Any]


class FilePart(NamedTuple):
    """One named piece of a file. Two files have the same content if their parts are pairwise equal."""

    name: str
    value: PartValue


def are_equal(first: FilePart, second: FilePart) -> bool:
    """Return whether two parts are equal. Numbers go by their bits: a NaN equals itself, and -0.0 differs from 0.0."""
    if first.name != second.name:
        return False
    one = first.value
    other = second.value
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return _kind(one) == _kind(other) and _first_differing_element(one, other) is None
    return type(one) is type(other) and one == other


def shown_pair(first: FilePart | None, second: FilePart | None) -> tuple[str, str, str]:
    """Return where two parts differ, and both versions, each as one short line. None is a part that a file lacks."""
    where, first_text, second_text = _describe_parts(first, second)
    first_line, second_line = _cut_around_difference(first_text, second_text)
    return _cut(_escaped(where or "top level")), first_line, second_line


def _describe_parts(first: FilePart | None, second: FilePart | None) -> tuple[str, str, str]:
    """Return where two parts differ, and a text of any length for each."""
    if first is None:
        if second is None:
            return "", MISSING, MISSING
        return second.name, MISSING, _summary(second.value)
    if second is None:
        return first.name, _summary(first.value), MISSING
    if first.name != second.name:
        return first.name or second.name, _summary_with_name(first), _summary_with_name(second)
    return _describe_values(first.name, first.value, second.value)


def _describe_values(name: str, first: PartValue, second: PartValue) -> tuple[str, str, str]:
    if isinstance(first, str) and isinstance(second, str):
        differ_in_trailing_space = first.rstrip() == second.rstrip()
        if differ_in_trailing_space:
            return name, repr(first), repr(second)
        return name, _summary(first), _summary(second)
    if isinstance(first, bytes) and isinstance(second, bytes):
        start = _common_byte_count(first, second)
        return name, _bytes_at(first, start), _bytes_at(second, start)
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return _describe_arrays(name, first, second)
    return name, _summary_with_kind(first), _summary_with_kind(second)


def _bytes_at(data: bytes, start: int) -> str:
    digits = data[start : start + BYTES_SHOWN].hex(" ")
    return f"at +{start}: {digits or MISSING}"


def _describe_arrays(name: str, first: NDArray[Any], second: NDArray[Any]) -> tuple[str, str, str]:
    """Describe the first element that differs, or the whole arrays if their dtypes or shapes do."""
    position = None
    if _kind(first) == _kind(second):
        position = _first_differing_element(first, second)
    if position is None:
        return name, _summary_with_kind(first), _summary_with_kind(second)
    index = np.unravel_index(position, first.shape)
    if first.ndim == 1 and COLUMN.search(name):
        name = f"{name}, row {position}"
    elif first.ndim:
        name = f"{name}[{', '.join(map(str, index))}]"
    one = first[index]
    other = second[index]
    if str(one) == str(other):
        # NaNs print alike whatever their bits, so the bytes are shown too.
        return name, f"{one} (bytes {one.tobytes().hex()})", f"{other} (bytes {other.tobytes().hex()})"
    return name, str(one), str(other)


def _first_differing_element(first: NDArray[Any], second: NDArray[Any]) -> int | None:
    """Return the flat index of the first element whose bits differ. It works in blocks, to need little memory."""
    first = first.reshape(-1)
    second = second.reshape(-1)
    for start in range(0, first.size, ELEMENTS_AT_ONCE):
        block = slice(start, start + ELEMENTS_AT_ONCE)
        first_bytes = first[block].tobytes()
        second_bytes = second[block].tobytes()
        if first_bytes != second_bytes:
            return start + _common_byte_count(first_bytes, second_bytes) // first.itemsize
    return None


def _common_byte_count(first: bytes, second: bytes) -> int:
    """Return the length of the common prefix."""
    length = min(len(first), len(second))
    differs = np.frombuffer(first, np.uint8)[:length] != np.frombuffer(second, np.uint8)[:length]
    if differs.any():
        return int(differs.argmax())
    return length


def _kind(value: PartValue) -> str:
    """Name the kind of a value. For an array, that is its dtype and its shape."""
    if isinstance(value, str):
        return "text"
    if isinstance(value, bytes):
        return "bytes"
    if not value.shape:
        return str(value.dtype)
    return f"{value.dtype}{list(value.shape)}"


def _summary(value: PartValue) -> str:
    """Return a text without its line ending, or the first few bytes or elements of anything else."""
    if isinstance(value, str):
        return value.rstrip("\r\n") or repr(value)
    if isinstance(value, bytes):
        shown = value[:BYTES_SHOWN].hex(" ")
        if len(value) > BYTES_SHOWN:
            shown += " ..."
        return shown
    shown = ", ".join(map(str, value.flat[:ELEMENTS_SHOWN]))
    if value.size > ELEMENTS_SHOWN:
        shown += ", ..."
    return shown


def _summary_with_kind(value: PartValue) -> str:
    return f"{_kind(value)}: {_summary(value)}"


def _summary_with_name(part: FilePart) -> str:
    if not part.name:
        return _summary(part.value)
    return f"{part.name}: {_summary(part.value)}"


def _cut_around_difference(first: str, second: str) -> tuple[str, str]:
    """Cut two texts down to a line each, around their first difference."""
    common = _common_character_count(first, second)
    # Escapes lengthen a text, so the lead is measured after them.
    lead = _escaped(first[max(common - WIDTH, 0) : common])
    first = lead + _escaped(first[common : common + WIDTH + 1])
    second = lead + _escaped(second[common : common + WIDTH + 1])
    both_fit = common < WIDTH and max(len(first), len(second)) <= WIDTH
    if both_fit:
        return first, second
    start = max(len(lead) - LEAD, 0)
    return _cut(first, start), _cut(second, start)


def _common_character_count(first: str, second: str) -> int:
    """Return the length of the common prefix."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


def _cut(text: str, start: int = 0) -> str:
    """Return at most `WIDTH` characters from `start` on, with dots in place of what is left out."""
    if start:
        text = "..." + text[start:]
    if len(text) > WIDTH:
        text = text[: WIDTH - 3] + "..."
    return text


def _escaped(text: str) -> str:
    """Replace each character that cannot be printed with its escape, such as `\\n`."""
    return "".join(map(_escaped_character, text))


def _escaped_character(character: str) -> str:
    if character.isprintable():
        return character
    return repr(character).strip("'")
