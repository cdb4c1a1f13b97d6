"""Rebuilds torch's tensors as NumPy arrays, from their inert stand-ins and the bytes of their storages."""

import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from detaudit.contents.blobs import Blob
from detaudit.contents.parts import FilePart
from detaudit.contents.pickles.inert import Inert, Persistent, origin_of
from detaudit.contents.pickles.loading import load
from detaudit.contents.pickles.ndarrays import plain

# Such a function reads from a storage, given its key, an offset and a count of bytes.
StorageBytes = Callable[[str, int, int], bytes]

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
COUNT_SIZE = 8
EMBEDDED_STORAGE = "torch.storage._load_from_bytes"
WITH_OWN_DTYPE = "torch._utils._rebuild_tensor_v3"
# The first arguments of each of these functions are the storage, the offset, the shape and the strides.
TENSORS = {
    "torch._utils._rebuild_tensor",
    "torch._utils._rebuild_tensor_v2",
    WITH_OWN_DTYPE,
    "torch._utils._rebuild_qtensor",
}
STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
}
# NumPy lacks these dtypes, so they are shown as integers.
SHOWN_AS = {"bfloat16": "uint16", "complex32": "uint32", "bits16": "uint16", "qint32": "int32", "qint8": "int8"}
OF_ONE_BYTE = ("float8_", "float4_", "quint8", "bits8")


class StoredBytes(NamedTuple):
    """A tensor's storage in a file. `length` counts elements, and `source` reads the bytes."""

    dtype: str
    device: str
    length: int
    key: str
    source: StorageBytes


def storage_of(value: Any, blob: Blob, source: StorageBytes | None) -> StoredBytes | None:
    """Return the storage that a pickled value refers to, or None if it is something else."""
    if origin_of(value) == EMBEDDED_STORAGE:
        # A plain pickle holds each storage as a whole file of the legacy format.
        blob = blob.holding(plain(value.args[0]))
        stream = blob.open()
        load(stream)
        value, source = load_legacy(blob, stream)
    if source is None or not _is_storage(value):
        return None
    _, kind, key, device, length, *view = value.identity
    if any(view):
        raise ValueError("a view of a storage")
    return StoredBytes(_storage_dtype(kind), device, length, key, source)


def load_legacy(blob: Blob, stream: io.BufferedReader) -> tuple[Any, StorageBytes]:
    """Read torch.save's legacy format after its magic number: four more pickles, and then the storages.

    Return the saved value, and a function that reads from its storages.
    """
    references: list[Persistent] = []
    # The first two pickles hold the format's version, and the sizes of the writer's C types.
    load(stream)
    load(stream)
    value = load(stream, references)
    kinds = {each.identity[2]: each.identity[1] for each in references if _is_storage(each)}
    storages = {}
    for key in load(stream):
        count = int.from_bytes(stream.read(COUNT_SIZE), "little")
        storages[key] = blob.slice(stream.tell(), count * _numpy_dtype(_storage_dtype(kinds[key])).itemsize)
        stream.seek(storages[key].size, io.SEEK_CUR)
    return value, lambda key, offset, count: storages[key].read(offset, count)


def whole_storage(name: str, storage: StoredBytes) -> FilePart:
    data = storage.source(storage.key, 0, storage.length * _numpy_dtype(storage.dtype).itemsize)
    return tensor_part(name, storage.dtype, data, [storage.length])


def viewed_storage(name: str, tensor: Inert, storage: StoredBytes) -> FilePart:
    """Return a tensor's elements as a part, reading only the bytes of the storage that it spans."""
    _, offset, shape, strides, *rest = tensor.args
    dtype = rest[2].origin.removeprefix("torch.") if tensor.origin == WITH_OWN_DTYPE else storage.dtype
    size = _numpy_dtype(dtype).itemsize
    # An expanded dimension repeats one element, however long it is.
    shape = [length if stride else min(length, 1) for length, stride in zip(shape, strides, strict=True)]
    last = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    start, count = (0, 0) if 0 in shape else (offset * size, (last + 1) * size)
    data = storage.source(storage.key, start, count)
    if count and not data:
        return FilePart(name, f"<{dtype} without data>")
    return tensor_part(name, dtype, data, shape, [stride * size for stride in strides] if count else None)


def tensor_part(
    name: str, dtype: str, data: bytes, shape: Sequence[int], strides: Sequence[int] | None = None
) -> FilePart:
    """Return bytes as an array part. If NumPy lacks the dtype, the part's name says what it really is."""
    shown = _numpy_dtype(dtype)
    if strides is None:
        array = np.frombuffer(data, shown).reshape(shape)
    else:
        array = np.ndarray(shape, shown, data, strides=strides)
    name = name or "tensor"
    return FilePart(name if shown.name == dtype else f"{name} ({dtype})", array)


def _is_storage(value: Any) -> bool:
    return isinstance(value, Persistent) and isinstance(value.identity, tuple) and value.identity[:1] == ("storage",)


def _storage_dtype(kind: type[Inert]) -> str:
    word = kind.origin.rpartition(".")[2].removesuffix("Storage")
    return STORAGE_DTYPES.get(word, word.lower())


def _numpy_dtype(dtype: str) -> np.dtype[Any]:
    found = np.dtype("uint8" if dtype.startswith(OF_ONE_BYTE) else SHOWN_AS.get(dtype, dtype))
    if found.kind not in "biufc":
        raise TypeError(f"a tensor of {dtype}")
    return found
