"""Gives access to the bytes of a zip archive's members."""

import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager

from detaudit.contents.blobs import Blob, blocks_of

# Only the lengths of the name and of the extra field are needed.
LOCAL_HEADER = struct.Struct("<26xHH")


@contextmanager
def member_of(blob: Blob, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Iterator[Blob]:
    """Yield a member of the archive as a blob."""
    if info.compress_type == zipfile.ZIP_STORED:
        # An uncompressed member is read in place. This lets a tensor be read without the rest of its storage, and it
        # skips the checksums, which torch may leave out.
        name_length, extra_length = LOCAL_HEADER.unpack(blob.read(info.header_offset, LOCAL_HEADER.size))
        start = info.header_offset + LOCAL_HEADER.size + name_length + extra_length
        yield blob.slice(start, info.compress_size)
    else:
        with archive.open(info) as stream, blob.unpacked(blocks_of(stream)) as member:
            yield member
