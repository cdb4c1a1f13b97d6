"""The reader for any other file: text as lines, and all else as blocks of bytes. Neither drops a byte."""

import codecs
from collections.abc import Iterator

from detaudit.contents.blobs import Blob, blocks_of, text_of
from detaudit.contents.parts import FilePart

SAMPLE = 8192
LONGEST_LINE = 16 << 20


def read(blob: Blob) -> Iterator[FilePart]:
    is_text = looks_like_text(blob.read(0, min(SAMPLE, blob.size)))
    return lines(blob) if is_text else blocks(blob)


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
        yield FilePart(blob.at(f"line {number}"), text_of(line))
        number += line.endswith(b"\n")


def blocks(blob: Blob) -> Iterator[FilePart]:
    offset = 0
    for block in blocks_of(blob.open()):
        yield FilePart(blob.at(f"bytes from {offset}"), block)
        offset += len(block)
