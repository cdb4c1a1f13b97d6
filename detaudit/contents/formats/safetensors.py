"""safetensors files, without the order of the header.

The format is parsed here, since its own library needs torch for the dtypes that NumPy lacks.
"""

import json
from collections.abc import Iterator

import numpy as np

from detaudit.contents.blobs import Blob
from detaudit.contents.parts import FilePart
from detaudit.contents.pickles.tensors import tensor_part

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
    length = int.from_bytes(blob.read(0, LENGTH_SIZE), "little")
    header = json.loads(blob.read(LENGTH_SIZE, length))
    metadata = header.pop("__metadata__", None) or {}
    data = blob.slice(LENGTH_SIZE + length, blob.size - LENGTH_SIZE - length)
    spans = sorted(entry["data_offsets"] for entry in header.values())
    has_no_gaps = [start for start, _ in spans] + [data.size] == [0] + [end for _, end in spans]
    if not has_no_gaps:
        raise ValueError("the tensors do not fill the file")
    for key, entry in sorted(header.items()):
        start, end = entry["data_offsets"]
        content = data.read(start, end - start)
        if entry["dtype"] in DTYPES:
            yield tensor_part(blob.below(key), DTYPES[entry["dtype"]], content, entry["shape"])
        else:
            # Some dtypes have several elements in a byte.
            yield FilePart(f"{blob.below(key)} ({entry['dtype']}{entry['shape']})", np.frombuffer(content, np.uint8))
    for key, value in sorted(metadata.items()):
        yield FilePart(blob.at(f"metadata {key}"), str(value))
