"""PDF documents, without their dates and their file identifier."""

import re
from collections.abc import Iterator

from detaudit.contents.blobs import Blob, text_of
from detaudit.contents.parts import FilePart

STREAM = re.compile(rb"(?<=\bstream\n)(.*?)(?=\nendstream)", re.DOTALL)
OBJECT = re.compile(rb"(\d+) \d+ obj\b")
BOOKKEEPING = re.compile(rb"/(CreationDate|ModDate)\s*\(D:[-+\dZ']*\)|/ID\s*\[\s*(<[\da-fA-F]*>\s*){2}\]")


def read(blob: Blob) -> Iterator[FilePart]:
    # Each part is named for the object that it is in.
    name = blob.place_name("header")
    # The pieces are in turn the text between streams, and a stream.
    for index, piece in enumerate(STREAM.split(blob.read(0, blob.size))):
        is_stream = index % 2 == 1
        if is_stream:
            yield from blob.holding(piece).parts(f"{name}, stream")
            continue
        for line in BOOKKEEPING.sub(b"", piece).splitlines(keepends=True):
            if found := OBJECT.match(line):
                name = blob.place_name(f"object {int(found[1])}")
            yield FilePart(name, text_of(line))
