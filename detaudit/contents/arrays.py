"""Turns a NumPy array into the named parts by which files are compared.

An array of objects other than text, bytes and arrays raises an error, and its file is then compared by its bytes.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detaudit.contents.blobs import place_name, text_of
from detaudit.contents.parts import FilePart

# These are NumPy's codes for text, bytes and objects.
KINDS_BY_ELEMENT = "USO"


def array_parts(name: str, array: NDArray[Any]) -> Iterator[FilePart]:
    """Yield an array of numbers as one part. Records go field by field, and strings and objects one by one."""
    if array.dtype.names:
        # The padding between fields is often uninitialised memory.
        for field in array.dtype.names:
            yield from array_parts(place_name(name, f"column {field}"), array[field])
    elif array.dtype.kind in KINDS_BY_ELEMENT:
        if array.dtype.kind == "U":
            _check_characters(array)
        for index in np.ndindex(array.shape):
            element_name = f"{name}{list(index)}" if index else name
            yield from _element_parts(element_name, array[index])
        # A string dtype's width is left out, since it follows the longest string, which may hold a time or an id.
        yield FilePart(name, f"<array of kind {array.dtype.kind} and shape {list(array.shape)}>")
    else:
        yield FilePart(name, array)


def _check_characters(array: NDArray[Any]) -> None:
    """Raise an error if damaged text has a number that is no character.

    NumPy would make a string of it all the same, and Python would fail on that string only once it is shown.
    """
    little_endian = array.astype(array.dtype.newbyteorder("<"), copy=False)
    # Only the error is wanted, and not the text.
    little_endian.tobytes().decode("utf-32-le", errors="surrogatepass")


def _element_parts(name: str, value: object) -> Iterator[FilePart]:
    if isinstance(value, str):
        yield FilePart(name, str(value))
    elif isinstance(value, bytes):
        yield FilePart(name, text_of(value))
    elif isinstance(value, np.ndarray):
        yield from array_parts(name, value)
    else:
        raise TypeError(f"an array holds a {type(value).__name__}")
