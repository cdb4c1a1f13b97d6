"""safetensors files, without the order of the header.

The format is parsed here, since its own library needs torch for the dtypes that NumPy lacks.
"""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from detaudit.contents.blobs import Blob
from detaudit.contents.parts import FilePart
from detaudit.contents.pickles.tensors import tensor_part

# A file starts with the length of its header, which takes this many bytes.
LENGTH_SIZE = 8
DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def read(blob: Blob) -> Iterator[FilePart]:
    header_size = int.from_bytes(blob.read(0, LENGTH_SIZE), "little")
    header = json.loads(blob.read(LENGTH_SIZE, header_size))
    metadata = header.pop("__metadata__", None) or {}
    data_start = LENGTH_SIZE + header_size
    data = blob.slice(data_start, blob.size - data_start)
    spans = [entry["data_offsets"] for entry in header.values()]
    if not _cover_exactly(spans, data.size):
        raise ValueError("the tensors do not fill the file")
    for key, entry in sorted(header.items()):
        yield _entry_part(blob.member_name(key), entry, data)
    for key, value in sorted(metadata.items()):
        yield FilePart(blob.place_name(f"metadata {key}"), str(value))


def _cover_exactly(spans: list[list[int]], size: int) -> bool:
    """Return whether pairs of a start and an end cover `size` bytes, with no gap and no overlap."""
    covered = 0
    for start, end in sorted(spans):
        if start != covered:
            return False
        covered = end
    return covered == size


def _entry_part(name: str, entry: dict[str, Any], data: Blob) -> FilePart:
    """Return the tensor that one entry of the header describes."""
    start, end = entry["data_offsets"]
    content = data.read(start, end - start)
    dtype = entry["dtype"]
    shape = entry["shape"]
    if dtype in DTYPES:
        return tensor_part(name, DTYPES[dtype], content, shape)
    # Any other tensor is shown as bytes, since some dtypes have several elements in a byte.
    return FilePart(f"{name} ({dtype}{shape})", np.frombuffer(content, np.uint8))
