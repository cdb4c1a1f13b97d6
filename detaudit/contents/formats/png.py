"""PNG images, without their dates and the compression of their pixels."""

import itertools
import struct
from collections.abc import Iterator

from detaudit.contents.blobs import BLOCK, Blob, text_of
from detaudit.contents.formats.compressed import inflated
from detaudit.contents.parts import FilePart

SIGNATURE_SIZE = 8
CHECKSUM_SIZE = 4
CHUNK_HEAD = struct.Struct(">I4s")
IMAGE_HEADER = struct.Struct(">IIBBxxB")
# This gives the number of channels for each of PNG's colour types.
CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
TEXT_CHUNKS = {b"tEXt", b"zTXt", b"iTXt"}
# The first keyword is the standard's, and the others are ImageMagick's.
DATE_KEYWORDS = {b"Creation Time", b"date:create", b"date:modify", b"date:timestamp"}


def read(blob: Blob) -> Iterator[FilePart]:
    row_size = BLOCK
    for kind, group in itertools.groupby(_chunks(blob), key=lambda chunk: chunk[0]):
        contents = (content for _, content in group)
        if kind == b"IDAT":
            yield from _pixel_parts(blob, contents, row_size)
            continue
        for content in contents:
            keyword, _, text = content.partition(b"\0")
            if kind == b"IHDR":
                width, height, bits, colour_type, is_interlaced = IMAGE_HEADER.unpack(content)
                yield FilePart(blob.at("size"), f"{width} x {height}")
                row_size = BLOCK if is_interlaced else 1 + (width * bits * CHANNELS[colour_type] + 7) // 8
            is_date = kind == b"tIME" or (kind in TEXT_CHUNKS and keyword in DATE_KEYWORDS)
            if is_date:
                continue
            if kind in TEXT_CHUNKS:
                yield FilePart(blob.at(f"{text_of(kind)} {text_of(keyword)}"), text_of(text))
            else:
                yield FilePart(blob.at(f"chunk {text_of(kind)}"), content)


def _chunks(blob: Blob) -> Iterator[tuple[bytes, bytes]]:
    offset = SIGNATURE_SIZE
    while offset < blob.size:
        length, kind = CHUNK_HEAD.unpack(blob.read(offset, CHUNK_HEAD.size))
        yield kind, blob.read(offset + CHUNK_HEAD.size, length + CHECKSUM_SIZE)[:length]
        offset += CHUNK_HEAD.size + length + CHECKSUM_SIZE


def _pixel_parts(blob: Blob, contents: Iterator[bytes], row_size: int) -> Iterator[FilePart]:
    """Yield the decompressed rows. PNG's row filters are not undone, since one encoder filters equal pixels alike."""
    with blob.unpacked(inflated(contents)) as pixels:
        for row, offset in enumerate(range(0, pixels.size, row_size)):
            yield FilePart(blob.at(f"pixels, row {row}"), pixels.read(offset, min(row_size, pixels.size - offset)))
