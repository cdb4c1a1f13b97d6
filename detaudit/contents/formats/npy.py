"""NumPy's .npy files, which may hold several arrays in a row."""

import io
import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
from numpy.lib import format as npy_format

from detaudit.contents.arrays import array_parts
from detaudit.contents.blobs import Blob
from detaudit.contents.parts import FilePart
from detaudit.contents.pickles.loading import load
from detaudit.contents.pickles.walking import ObjectWalk

# This gives the reader of the header for each version of the format.
HEADER_READERS = {(1, 0): npy_format.read_array_header_1_0, (2, 0): npy_format.read_array_header_2_0}


def read(blob: Blob) -> Iterator[FilePart]:
    stream = blob.open()
    yield from _next_array(blob, stream, blob.name or "array")
    number = 2
    while stream.tell() < blob.size:
        yield from _next_array(blob, stream, blob.place_name(f"array {number}"))
        number += 1


def _next_array(blob: Blob, stream: io.BufferedReader, name: str) -> Iterator[FilePart]:
    version = npy_format.read_magic(stream)
    shape, is_fortran, dtype = HEADER_READERS[version](stream)
    if dtype.hasobject:
        yield from ObjectWalk(blob).parts(name, load(stream))
        return
    data = blob.read(stream.tell(), math.prod(shape) * dtype.itemsize)
    stream.seek(len(data), io.SEEK_CUR)
    order: Literal["F", "C"] = "F" if is_fortran else "C"
    yield from array_parts(name, np.frombuffer(data, dtype).reshape(shape, order=order))
    if is_fortran:
        yield FilePart(name, "<in Fortran order>")
