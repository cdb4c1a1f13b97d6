"""Takes a file apart, whatever its format."""

from collections.abc import Iterator
from pathlib import Path

from detaudit.contents.blobs import Allowance, Blob
from detaudit.contents.formats import plain
from detaudit.contents.formats.table import HEAD_SIZE, reader_for
from detaudit.contents.parts import FilePart

# Inside more containers than this, a blob is compared by its bytes.
MAX_NESTING = 8
# A file may unpack to this many bytes, and to this many more for each of its own.
UNPACKED_BYTES = 1 << 30
UNPACKED_RATIO = 100


def parts_of(path: Path) -> Iterator[FilePart]:
    """Yield the file's content in a canonical order. The only error is an `OSError`, if its bytes cannot be read."""
    size = path.stat().st_size
    allowance = Allowance(UNPACKED_BYTES + UNPACKED_RATIO * size)
    with path.open("rb") as file:
        yield from _blob_parts(Blob(file, start=0, size=size, allowance=allowance, reader=_blob_parts))


def _blob_parts(blob: Blob) -> Iterator[FilePart]:
    """Yield the parts of a blob of any format."""
    reader = reader_for(blob.head(HEAD_SIZE))
    if reader is None or blob.depth > MAX_NESTING:
        yield from plain.read(blob)
        return
    try:
        yield from reader(blob)
    except Exception:
        # Libraries raise errors of every kind on damaged data. All the bytes follow, so no difference is lost.
        yield from plain.read(blob)
