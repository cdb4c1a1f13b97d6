"""PNG images, without their dates and the compression of their pixels."""

import itertools
import struct
from collections.abc import Iterator

from detaudit.contents.blobs import BLOCK, Blob, text_of
from detaudit.contents.formats.compressed import inflated
from detaudit.contents.parts import FilePart

SIGNATURE_SIZE = 8
CHECKSUM_SIZE = 4
# A chunk starts with the length of its content, and its kind.
CHUNK_HEAD = struct.Struct(">I4s")
IMAGE_HEADER = struct.Struct(">IIBBxxB")
# This gives the number of channels for each of PNG's colour types.
CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
TEXT_CHUNKS = {b"tEXt", b"zTXt", b"iTXt"}
# The first keyword is the standard's, and the others are ImageMagick's.
DATE_KEYWORDS = {b"Creation Time", b"date:create", b"date:modify", b"date:timestamp"}


def read(blob: Blob) -> Iterator[FilePart]:
    row_size = BLOCK
    for kind, chunks in itertools.groupby(_chunks(blob), key=lambda chunk: chunk[0]):
        contents = (content for _, content in chunks)
        if kind == b"IDAT":
            # The pixels are one compressed stream, which may be cut into any number of chunks.
            yield from _pixel_parts(blob, contents, row_size)
            continue
        for content in contents:
            if kind == b"IHDR":
                width, height, *_ = IMAGE_HEADER.unpack(content)
                yield FilePart(blob.place_name("size"), f"{width} x {height}")
                row_size = _row_size(content)
            yield from _chunk_parts(blob, kind, content)


def _chunks(blob: Blob) -> Iterator[tuple[bytes, bytes]]:
    """Yield the kind and the content of each chunk."""
    offset = SIGNATURE_SIZE
    while offset < blob.size:
        length, kind = CHUNK_HEAD.unpack(blob.read(offset, CHUNK_HEAD.size))
        # The checksum is read too, so that a file which ends within it is an error.
        with_checksum = blob.read(offset + CHUNK_HEAD.size, length + CHECKSUM_SIZE)
        yield kind, with_checksum[:length]
        offset += CHUNK_HEAD.size + len(with_checksum)


def _chunk_parts(blob: Blob, kind: bytes, content: bytes) -> Iterator[FilePart]:
    """Yield a chunk that holds no pixels, unless it is a date."""
    if kind in TEXT_CHUNKS:
        keyword, _, text = content.partition(b"\0")
        if keyword not in DATE_KEYWORDS:
            yield FilePart(blob.place_name(f"{text_of(kind)} {text_of(keyword)}"), text_of(text))
    elif kind != b"tIME":
        yield FilePart(blob.place_name(f"chunk {text_of(kind)}"), content)


def _row_size(image_header: bytes) -> int:
    """Return the number of bytes in a decompressed row of pixels."""
    width, _, bits_per_channel, colour_type, is_interlaced = IMAGE_HEADER.unpack(image_header)
    if is_interlaced:
        # The rows of an interlaced image differ in length, so it is read in blocks.
        return BLOCK
    bits: int = width * bits_per_channel * CHANNELS[colour_type]
    # A row starts with one byte that names its filter, and is padded to whole bytes.
    return 1 + (bits + 7) // 8


def _pixel_parts(blob: Blob, contents: Iterator[bytes], row_size: int) -> Iterator[FilePart]:
    """Yield the decompressed rows. PNG's row filters are not undone, since one encoder filters equal pixels alike."""
    with blob.unpacked(inflated(contents)) as pixels:
        for row, offset in enumerate(range(0, pixels.size, row_size)):
            size = min(row_size, pixels.size - offset)
            yield FilePart(blob.place_name(f"pixels, row {row}"), pixels.read(offset, size))
