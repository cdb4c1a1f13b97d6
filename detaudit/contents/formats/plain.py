"""The reader for any other file: text as lines, and all else as blocks of bytes. Neither drops a byte."""

import codecs
from collections.abc import Iterator

from detaudit.contents.blobs import Blob, blocks_of, text_of
from detaudit.contents.parts import FilePart

# This many of a file's first bytes decide whether it is text.
SAMPLE = 8192
# A line of more bytes than this becomes several parts with one name.
LONGEST_LINE = 16 << 20


def read(blob: Blob) -> Iterator[FilePart]:
    if looks_like_text(blob.head(SAMPLE)):
        return lines(blob)
    return blocks(blob)


def looks_like_text(sample: bytes) -> bool:
    try:
        # The decoder is incremental because the sample may end within a character.
        codecs.getincrementaldecoder("utf-8")().decode(sample)
    except UnicodeDecodeError:
        return False
    return b"\0" not in sample


def lines(blob: Blob) -> Iterator[FilePart]:
    stream = blob.open()
    number = 1
    while line := stream.readline(LONGEST_LINE):
        yield FilePart(blob.place_name(f"line {number}"), text_of(line))
        if line.endswith(b"\n"):
            number += 1


def blocks(blob: Blob) -> Iterator[FilePart]:
    offset = 0
    for block in blocks_of(blob.open()):
        yield FilePart(blob.place_name(f"bytes from {offset}"), block)
        offset += len(block)
