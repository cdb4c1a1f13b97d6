"""A piece of a file's content, and how two of them are compared and shown."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

WIDTH = 160
# This many characters are shown before the first that differs.
LEAD = 60
BYTES_SHOWN = 16
ELEMENTS_SHOWN = 6
ELEMENTS_AT_ONCE = 1 << 20
MISSING = "(nothing)"
COLUMN = re.compile(r"(^|, )column ")


class FilePart(NamedTuple):
    """One named piece of a file. Two files have the same content if their parts are pairwise equal."""

    name: str
    value: str | bytes | NDArray[Any]


def are_equal(a: FilePart, b: FilePart) -> bool:
    """Return whether two parts are equal. Numbers go by their bits: a NaN equals itself, and -0.0 differs from 0.0."""
    if a.name != b.name:
        return False
    first, second = a.value, b.value
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return _kind(first) == _kind(second) and _first_differing_element(first, second) is None
    return type(first) is type(second) and first == second


def shown_pair(a: FilePart | None, b: FilePart | None) -> tuple[str, str, str]:
    """Return where two parts differ, and both versions, each as one short line. None is a part that a file lacks."""
    where, first, second = _versions(a, b)
    first, second = _windows(first, second)
    return _window(_visible(where or "top level"), 0), first, second


def _versions(a: FilePart | None, b: FilePart | None) -> tuple[str, str, str]:
    if a is None:
        return ("", MISSING, MISSING) if b is None else (b.name, MISSING, _summary(b.value))
    if b is None:
        return a.name, _summary(a.value), MISSING
    if a.name != b.name:
        return a.name or b.name, _with_name(a), _with_name(b)
    first, second = a.value, b.value
    if isinstance(first, str) and isinstance(second, str):
        return a.name, *_texts(first, second)
    if isinstance(first, bytes) and isinstance(second, bytes):
        return a.name, *_bytes(first, second)
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return _arrays(a.name, first, second)
    return a.name, _with_kind(first), _with_kind(second)


def _texts(first: str, second: str) -> tuple[str, str]:
    differ_in_their_ends = first.rstrip() == second.rstrip()
    if differ_in_their_ends:
        return repr(first), repr(second)
    return _summary(first), _summary(second)


def _bytes(first: bytes, second: bytes) -> tuple[str, str]:
    start = _shared_length(np.frombuffer(first, np.uint8), np.frombuffer(second, np.uint8))

    def shown(data: bytes) -> str:
        return f"at +{start}: {data[start : start + BYTES_SHOWN].hex(' ') or MISSING}"

    return shown(first), shown(second)


def _arrays(name: str, first: NDArray[Any], second: NDArray[Any]) -> tuple[str, str, str]:
    position = _first_differing_element(first, second) if _kind(first) == _kind(second) else None
    if position is None:
        return name, _with_kind(first), _with_kind(second)
    index = np.unravel_index(position, first.shape)
    if first.ndim == 1 and COLUMN.search(name):
        name = f"{name}, row {position}"
    elif first.ndim:
        name = f"{name}[{', '.join(map(str, index))}]"
    one, other = first[index], second[index]
    if str(one) == str(other):
        # NaNs print alike whatever their bits, so the bytes are shown too.
        return name, f"{one} (bytes {one.tobytes().hex()})", f"{other} (bytes {other.tobytes().hex()})"
    return name, str(one), str(other)


def _first_differing_element(first: NDArray[Any], second: NDArray[Any]) -> int | None:
    """Return the flat index of the first element whose bits differ. It works in blocks, to need little memory."""
    first, second = first.reshape(-1), second.reshape(-1)
    for start in range(0, first.size, ELEMENTS_AT_ONCE):
        block = slice(start, start + ELEMENTS_AT_ONCE)
        one, other = first[block].tobytes(), second[block].tobytes()
        if one != other:
            shared = _shared_length(np.frombuffer(one, np.uint8), np.frombuffer(other, np.uint8))
            return start + shared // first.itemsize
    return None


def _shared_length(first: NDArray[Any], second: NDArray[Any]) -> int:
    """Return the length of the common prefix."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def _kind(value: str | bytes | NDArray[Any]) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape) or ''}"
    return "text" if isinstance(value, str) else "bytes"


def _summary(value: str | bytes | NDArray[Any]) -> str:
    if isinstance(value, str):
        return value.rstrip("\r\n") or repr(value)
    if isinstance(value, bytes):
        return value[:BYTES_SHOWN].hex(" ") + " ..." * (len(value) > BYTES_SHOWN)
    return ", ".join(map(str, value.flat[:ELEMENTS_SHOWN])) + ", ..." * (value.size > ELEMENTS_SHOWN)


def _with_kind(value: str | bytes | NDArray[Any]) -> str:
    return f"{_kind(value)}: {_summary(value)}"


def _with_name(part: FilePart) -> str:
    return f"{part.name}: {_summary(part.value)}" if part.name else _summary(part.value)


def _windows(first: str, second: str) -> tuple[str, str]:
    """Cut two texts down to a line each, around their first difference."""
    pairs = enumerate(zip(first, second, strict=False))
    shared = next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
    # Escapes lengthen a text, so the lead is measured after them.
    lead = _visible(first[max(shared - WIDTH, 0) : shared])
    first = lead + _visible(first[shared : shared + WIDTH + 1])
    second = lead + _visible(second[shared : shared + WIDTH + 1])
    both_fit = shared < WIDTH and max(len(first), len(second)) <= WIDTH
    start = 0 if both_fit else max(len(lead) - LEAD, 0)
    return _window(first, start), _window(second, start)


def _window(text: str, start: int) -> str:
    text = "..." + text[start:] if start else text
    return text if len(text) <= WIDTH else text[: WIDTH - 3] + "..."


def _visible(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
