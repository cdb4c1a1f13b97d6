"""Rebuilds torch's tensors as NumPy arrays, from their inert stand-ins and the bytes of their storages."""

import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from detaudit.contents.blobs import Blob
from detaudit.contents.parts import FilePart
from detaudit.contents.pickles.inert import Inert, Persistent, builder_of
from detaudit.contents.pickles.loading import load
from detaudit.contents.pickles.ndarrays import builtin_of

# Such a function reads from a storage, given its key, an offset and a count of bytes.
StorageReader = Callable[[str, int, int], bytes]

# A file of torch.save's legacy format starts with a pickle of this number.
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
# In that format, each storage follows the count of its elements, which takes this many bytes.
COUNT_SIZE = 8

EMBEDDED_STORAGE = "torch.storage._load_from_bytes"
WITH_OWN_DTYPE = "torch._utils._rebuild_tensor_v3"
# The first arguments of each of these functions are the storage, the offset, the shape and the strides.
TENSOR_BUILDERS = {
    "torch._utils._rebuild_tensor",
    "torch._utils._rebuild_tensor_v2",
    WITH_OWN_DTYPE,
    "torch._utils._rebuild_qtensor",
}
# This gives the dtype of each class of storage, such as `DoubleStorage`, whose name is not simply that of its dtype.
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
# It also lacks those whose names start like this, which are shown as bytes.
ONE_BYTE_PREFIXES = ("float8_", "float4_", "quint8", "bits8")


class PickledStorage(NamedTuple):
    """A tensor's storage in a file. `length` counts elements, and `reader` finds the bytes by the `key`."""

    dtype: str
    device: str
    length: int
    key: str
    reader: StorageReader

    def read(self, offset: int, count: int) -> bytes:
        return self.reader(self.key, offset, count)


def storage_of(value: Any, blob: Blob, reader: StorageReader | None) -> PickledStorage | None:
    """Return the storage that a pickled value refers to, or None if it is something else."""
    if builder_of(value) == EMBEDDED_STORAGE:
        # A plain pickle holds each storage as a whole file of the legacy format.
        blob = blob.holding(builtin_of(value.args[0]))
        stream = blob.open()
        # This skips the magic number.
        load(stream)
        value, reader = load_legacy(blob, stream)
    if reader is None or not _is_storage(value):
        return None
    _, storage_class, key, device, length, *view = value.identity
    if any(view):
        raise ValueError("a view of a storage")
    return PickledStorage(_storage_dtype(storage_class), device, length, key, reader)


def load_legacy(blob: Blob, stream: io.BufferedReader) -> tuple[Any, StorageReader]:
    """Read torch.save's legacy format after its magic number: four more pickles, and then the storages.

    Return the saved value, and a function that reads from its storages.
    """
    # The first two pickles hold the format's version, and the sizes of the writer's C types.
    load(stream)
    load(stream)
    references: list[Persistent] = []
    value = load(stream, references)
    keys = load(stream)

    storage_classes = {}
    for reference in filter(_is_storage, references):
        _, storage_class, key, *_ = reference.identity
        storage_classes[key] = storage_class
    storages = {}
    for key in keys:
        length = int.from_bytes(stream.read(COUNT_SIZE), "little")
        size = length * _element_size(_storage_dtype(storage_classes[key]))
        storages[key] = blob.slice(stream.tell(), size)
        stream.seek(size, io.SEEK_CUR)

    def read_storage(key: str, offset: int, count: int) -> bytes:
        return storages[key].read(offset, count)

    return value, read_storage


def storage_part(name: str, storage: PickledStorage) -> FilePart:
    """Return all the elements of a storage as a part."""
    data = storage.read(0, storage.length * _element_size(storage.dtype))
    return tensor_part(name, storage.dtype, data, [storage.length])


def pickled_tensor_part(name: str, tensor: Inert, storage: PickledStorage) -> FilePart:
    """Return a tensor's elements as a part, reading only the bytes of the storage that it spans."""
    _, offset, shape, strides, *rest = tensor.args
    dtype = storage.dtype
    if tensor.dotted_name == WITH_OWN_DTYPE:
        _requires_grad, _hooks, own_dtype, *_ = rest
        dtype = own_dtype.dotted_name.removeprefix("torch.")
    element_size = _element_size(dtype)
    shape = [_stored_length(length, stride) for length, stride in zip(shape, strides, strict=True)]
    if 0 in shape:
        # Reading no bytes still tells the reader that the storage belongs to a tensor.
        return tensor_part(name, dtype, storage.read(0, 0), shape)

    last_element = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    data = storage.read(offset * element_size, (last_element + 1) * element_size)
    if not data:
        return FilePart(name, f"<{dtype} without data>")
    return tensor_part(name, dtype, data, shape, [stride * element_size for stride in strides])


def _stored_length(length: int, stride: int) -> int:
    """Return how many distinct elements a dimension has. An expanded one repeats one element, however long it is."""
    if stride == 0:
        return min(length, 1)
    return length


def tensor_part(
    name: str, dtype: str, data: bytes, shape: Sequence[int], byte_strides: Sequence[int] | None = None
) -> FilePart:
    """Return bytes as an array part. If NumPy lacks the dtype, the part's name says what it really is."""
    numpy_dtype = _numpy_dtype(dtype)
    if byte_strides is None:
        array = np.frombuffer(data, numpy_dtype).reshape(shape)
    else:
        array = np.ndarray(shape, numpy_dtype, data, strides=byte_strides)
    name = name or "tensor"
    if numpy_dtype.name != dtype:
        name = f"{name} ({dtype})"
    return FilePart(name, array)


def _is_storage(value: Any) -> bool:
    if not isinstance(value, Persistent):
        return False
    return isinstance(value.identity, tuple) and value.identity[:1] == ("storage",)


def _storage_dtype(storage_class: type[Inert]) -> str:
    _, _, class_name = storage_class.dotted_name.rpartition(".")
    word = class_name.removesuffix("Storage")
    return STORAGE_DTYPES.get(word, word.lower())


def _element_size(dtype: str) -> int:
    return _numpy_dtype(dtype).itemsize


def _numpy_dtype(dtype: str) -> np.dtype[Any]:
    """Return the NumPy dtype in which a tensor of torch's `dtype` is shown."""
    if dtype.startswith(ONE_BYTE_PREFIXES):
        return np.dtype("uint8")
    numpy_dtype = np.dtype(SHOWN_AS.get(dtype, dtype))
    # The name comes from the file. Only booleans and numbers are accepted, so that its bytes never become pointers.
    if numpy_dtype.kind not in "biufc":
        raise TypeError(f"a tensor of {dtype}")
    return numpy_dtype
