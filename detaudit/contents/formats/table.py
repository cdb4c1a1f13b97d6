"""Picks a format's reader by a file's first bytes. A reader that is given something else raises an error."""

import re
from collections.abc import Callable, Iterator

from detaudit.contents.blobs import Blob
from detaudit.contents.formats import (
    arrow,
    compressed,
    events,
    hdf5,
    markup,
    npy,
    pdf,
    pickled,
    png,
    safetensors,
    sqlite,
    tars,
    zips,
)
from detaudit.contents.parts import FilePart

BlobReader = Callable[[Blob], Iterator[FilePart]]

# A format is recognised by this many of a file's first bytes.
HEAD_SIZE = 1024

# The first three formats start with a name or a length, which can look like another's signature, so they go first.
READERS: dict[bytes, BlobReader] = {
    rb".{257}ustar[\0 ]": tars.read,
    rb".{4}\0{4}.{4}\x09.{8,12}brain\.Event:": events.read,
    rb".{4}\0{4}\{[\"}\s]": safetensors.read,
    rb"PK\x03\x04": zips.read,
    rb"\x1f\x8b\x08": compressed.read_gzip,
    rb"BZh[1-9]": compressed.read_bz2,
    rb"\xfd7zXZ\0": compressed.read_xz,
    rb"\x78[\x01\x5e\x9c\xda]": compressed.read_zlib,
    rb"\x80[\x02-\x05]": pickled.read,
    rb"\x93NUMPY": npy.read,
    rb"PAR1": arrow.read_parquet,
    rb"ARROW1": arrow.read_file,
    rb"\xff{4}..\0\0": arrow.read_stream,
    rb"\x89HDF\r\n\x1a\n": hdf5.read,
    rb"SQLite format 3\0": sqlite.read,
    rb"\x89PNG\r\n\x1a\n": png.read,
    rb"%PDF-": pdf.read,
    rb"%!PS-Adobe": markup.read_postscript,
    rb"(<[?!][^>]*>\s*)*<svg\b": markup.read_svg,
    rb"(<\?[^>]*>\s*)?<(cp:)?coreProperties\b": markup.read_office_properties,
}


def reader_for(head: bytes) -> BlobReader | None:
    """Return the first reader whose pattern matches a file's first bytes, or None if none does."""
    for pattern, reader in READERS.items():
        if re.match(pattern, head, re.DOTALL):
            return reader
    return None
