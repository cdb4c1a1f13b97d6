"""Parquet and Arrow tables, a column at a time, without their row groups, batches and compression."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detaudit.contents.blobs import Blob, place_name, text_of
from detaudit.contents.parts import FilePart

# Older releases of pyarrow unpickle a file's extension types.
OLDEST_SAFE_RELEASE = 15
ROWS_AT_ONCE = 4096


def read_parquet(blob: Blob) -> Iterator[FilePart]:
    _import_pyarrow()
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(blob.open(), pre_buffer=False)
    schema = file.schema_arrow

    def read_column(index: int) -> Any:
        name = schema.names[index]
        return file.read([name], use_threads=False).column(name)

    yield from _table_parts(blob, schema, read_column)
    metadata = dict(file.metadata.metadata or {})
    # This key holds the schema once more, in an encoding whose bytes hide its strings.
    metadata.pop(b"ARROW:schema", None)
    yield from _metadata_parts(blob.place_name("file"), metadata)
    yield FilePart(blob.place_name("rows"), np.array(file.metadata.num_rows))


def read_file(blob: Blob) -> Iterator[FilePart]:
    """Read Arrow's IPC file format."""
    open_file = _import_pyarrow().ipc.open_file
    yield from _ipc_parts(blob, open_file)
    file = open_file(blob.open())
    batches = map(file.get_batch_with_custom_metadata, range(file.num_record_batches))
    yield from _batch_metadata_parts(blob, batches)
    yield from _metadata_parts(blob.place_name("file"), getattr(file, "metadata", None))


def read_stream(blob: Blob) -> Iterator[FilePart]:
    """Read Arrow's IPC stream format."""
    open_stream = _import_pyarrow().ipc.open_stream
    yield from _ipc_parts(blob, open_stream)
    stream = blob.open()
    yield from _batch_metadata_parts(blob, open_stream(stream).iter_batches_with_custom_metadata())
    if stream.read(1):
        raise ValueError("data follows the stream")


def _batch_metadata_parts(blob: Blob, batches: Iterator[Any]) -> Iterator[FilePart]:
    for index, (_, metadata) in enumerate(batches):
        yield from _metadata_parts(blob.place_name(f"batch {index}"), metadata)


def _import_pyarrow() -> Any:
    """Import pyarrow, and refuse a release that is not safe."""
    import pyarrow

    major_version, _, _ = pyarrow.__version__.partition(".")
    if int(major_version) < OLDEST_SAFE_RELEASE:
        raise ImportError("pyarrow is too old")
    return pyarrow


def _ipc_parts(blob: Blob, open_reader: Callable[..., Any]) -> Iterator[FilePart]:
    def read_column(index: int) -> Any:
        options = _import_pyarrow().ipc.IpcReadOptions(included_fields=[index], use_threads=False)
        return open_reader(blob.open(), options=options).read_all().column(0)

    return _table_parts(blob, open_reader(blob.open()).schema, read_column)


def _table_parts(blob: Blob, schema: Any, read_column: Callable[[int], Any]) -> Iterator[FilePart]:
    """Yield a table's columns and schema. Each column is read only at its turn, so that few are in memory at once."""
    for index, field in enumerate(schema):
        name = blob.place_name(f"column {field.name}")
        values = read_column(index).combine_chunks()
        # Damaged offsets would crash the process.
        values.validate(full=True)
        yield from _column_parts(name, values)
        yield from _field_parts(name, field)
    yield from _metadata_parts(blob.place_name("schema"), schema.metadata)


def _field_parts(name: str, field: Any) -> Iterator[FilePart]:
    """Yield the type and the metadata of a schema's field, and of the fields inside it."""
    type_words = str(field.type)
    if not field.nullable:
        type_words += " not null"
    yield FilePart(place_name(name, "type"), type_words)
    yield from _metadata_parts(name, field.metadata)
    for index in range(field.type.num_fields):
        child = field.type.field(index)
        yield from _field_parts(f"{name}.{child.name}", child)


def _metadata_parts(name: str, metadata: dict[bytes, bytes] | None) -> Iterator[FilePart]:
    for key, value in sorted((metadata or {}).items()):
        yield FilePart(place_name(name, f"metadata {text_of(key)}"), text_of(value))


def _column_parts(name: str, values: Any) -> Iterator[FilePart]:
    """Yield a column's values, taking nested types apart. Nulls get a mask of their own, and count as 0 in numbers."""
    pyarrow = _import_pyarrow()
    types = pyarrow.types
    kind = values.type
    if values.null_count:
        yield FilePart(f"{name} is null", _to_numpy(values.is_null()))
    if isinstance(kind, pyarrow.BaseExtensionType):
        yield from _column_parts(name, values.storage)
    elif types.is_dictionary(kind):
        yield from _column_parts(name, values.dictionary_decode())
        yield from _column_parts(f"{name} (categories)", values.dictionary)
    elif types.is_struct(kind):
        for field, child in zip(kind, values.flatten(), strict=True):
            yield from _column_parts(f"{name}.{field.name}", child)
    elif types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        yield from _column_parts(f"{name} (lengths)", values.value_lengths())
        yield from _column_parts(f"{name} (flattened)", values.flatten())
    elif types.is_temporal(kind) and not types.is_interval(kind):
        # Python's times would lose the nanoseconds.
        yield from _column_parts(name, values.view(f"int{kind.bit_width}"))
    elif types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        yield FilePart(name, _numbers_with_nulls_as_zero(values))
    else:
        yield from _row_parts(name, values)


def _numbers_with_nulls_as_zero(values: Any) -> NDArray[Any]:
    present = _to_numpy(values.drop_null())
    numbers = np.zeros(len(values), present.dtype)
    numbers[_to_numpy(values.is_valid())] = present
    return numbers


def _row_parts(name: str, values: Any) -> Iterator[FilePart]:
    """Yield each value of a column as a part of its own."""
    for start in range(0, len(values), ROWS_AT_ONCE):
        for row, value in enumerate(values.slice(start, ROWS_AT_ONCE).to_pylist(), start):
            if not isinstance(value, str | bytes):
                value = repr(value)
            yield FilePart(place_name(name, f"row {row}"), value)


def _to_numpy(values: Any) -> NDArray[Any]:
    array: NDArray[Any] = values.to_numpy(zero_copy_only=False)
    return array
