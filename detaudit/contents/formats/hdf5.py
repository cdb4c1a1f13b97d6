"""HDF5 files, without their objects' timestamps, chunks and compression."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from detaudit.contents.arrays import array_parts
from detaudit.contents.blobs import Blob, member_name, place_name
from detaudit.contents.parts import FilePart

# A dataset of more bytes than this is read in slices.
BYTES_AT_ONCE = 64 << 20


def read(blob: Blob) -> Iterator[FilePart]:
    import h5py

    with h5py.File(blob.open(), "r") as file:
        yield from _object_parts(blob, blob.name, file["/"], {})


def _object_parts(blob: Blob, name: str, node: Any, seen: dict[Any, str]) -> Iterator[FilePart]:
    """Yield the parts of a group or a dataset. `seen` has the name under which each object was first met."""
    import h5py

    if node.id in seen:
        yield FilePart(name, f"<hard link to /{seen[node.id]}>")
        return
    seen[node.id] = name
    if isinstance(node, h5py.Group):
        yield from _group_parts(blob, name, node, seen)
    elif isinstance(node, h5py.Dataset):
        yield from _dataset_parts(blob, name, node)
    else:
        yield FilePart(name, f"<type {_dtype_words(node.dtype)}>")
    for key in node.attrs:
        place = place_name(name, f"attribute {key}")
        yield from _value_parts(place, node.attrs[key])
        yield FilePart(place, f"<{_dtype_words(node.attrs.get_id(key).dtype)}>")


def _group_parts(blob: Blob, name: str, group: Any, seen: dict[Any, str]) -> Iterator[FilePart]:
    import h5py

    for key in group:
        link = group.get(key, getlink=True)
        if isinstance(link, h5py.HardLink):
            yield from _object_parts(blob, member_name(name, key), group[key], seen)
        else:
            # Other links are not followed. Only one that leads out of the file has a file name.
            filename = getattr(link, "filename", "")
            yield FilePart(member_name(name, key), f"<link to {filename}:{link.path}>")
    yield FilePart(name, "<group>")


def _dataset_parts(blob: Blob, name: str, dataset: Any) -> Iterator[FilePart]:
    if dataset.is_virtual or dataset.external:
        raise ValueError("the data is in other files")
    size = (dataset.size or 0) * dataset.dtype.itemsize
    blob.allowance.spend(size)
    if size <= BYTES_AT_ONCE or not dataset.shape:
        yield from _value_parts(name, dataset[()])
    else:
        rows_at_once = math.ceil(len(dataset) * BYTES_AT_ONCE / size)
        for start in range(0, len(dataset), rows_at_once):
            yield from _value_parts(f"{name}[{start}:]", dataset[start : start + rows_at_once])
    shape = f"shape {dataset.shape} of at most {dataset.maxshape}"
    yield FilePart(name, f"<dataset of {_dtype_words(dataset.dtype)}, {shape}, filled with {dataset.fillvalue}>")


def _value_parts(name: str, value: Any) -> Iterator[FilePart]:
    import h5py

    if isinstance(value, h5py.Empty):
        yield FilePart(name, "<empty>")
    else:
        yield from array_parts(name, np.asarray(value))


def _dtype_words(dtype: np.dtype[Any]) -> str:
    """Describe a dtype with its metadata, where h5py keeps an enum's names and a string's encoding."""
    if not dtype.metadata:
        return str(dtype)
    return f"{dtype} {dict(dtype.metadata)}"
