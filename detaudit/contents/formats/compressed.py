"""One compressed stream, whose content is that of what it unpacks to."""

import zlib
from collections.abc import Iterable, Iterator

from detaudit.contents.blobs import BLOCK, Blob, blocks_of
from detaudit.contents.parts import FilePart


def read_gzip(blob: Blob) -> Iterator[FilePart]:
    import gzip

    return _unpacked_parts(blob, blocks_of(gzip.GzipFile(fileobj=blob.open())), "gzip")


def read_bz2(blob: Blob) -> Iterator[FilePart]:
    # The import is here because Python can be built without bz2, and without lzma.
    import bz2

    return _unpacked_parts(blob, blocks_of(bz2.BZ2File(blob.open())), "bz2")


def read_xz(blob: Blob) -> Iterator[FilePart]:
    import lzma

    return _unpacked_parts(blob, blocks_of(lzma.LZMAFile(blob.open())), "xz")


def read_zlib(blob: Blob) -> Iterator[FilePart]:
    return _unpacked_parts(blob, inflated(blocks_of(blob.open())), "zlib")


def inflated(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Decompress a zlib stream in blocks of bounded size."""
    inflater = zlib.decompressobj()
    for block in blocks:
        while block and not inflater.unused_data:
            yield inflater.decompress(block, BLOCK)
            block = inflater.unconsumed_tail
    yield inflater.flush()
    if inflater.unused_data or not inflater.eof:
        raise ValueError("the stream and the data do not end together")


def _unpacked_parts(blob: Blob, blocks: Iterable[bytes], method: str) -> Iterator[FilePart]:
    with blob.unpacked(blocks) as inner:
        yield from inner.parts(blob.name)
    yield FilePart(blob.place_name("end"), f"<compressed with {method}>")
