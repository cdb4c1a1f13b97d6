"""Text formats in which the writer stamps the date: SVG, PostScript, and the properties of an Office document."""

import re
from collections.abc import Iterator

from detaudit.contents.blobs import Blob
from detaudit.contents.formats import plain
from detaudit.contents.parts import FilePart

SVG_DATE = re.compile(r"(?<=<dc:date>)[^<]*")
# matplotlib ends its own ids with ten digits of a salted hash. An id that the user gave is content.
SVG_ID = re.compile(r"""(\bid="|url\(#|href="#)((?:[hmp]|(?:Im_)?image|C[\da-f]+_[\da-f]+_)[\da-f]{10})\b""")
POSTSCRIPT_DATE = re.compile(r"(?<=^%%CreationDate:).*")
OFFICE_DATE = re.compile(r"(<dcterms:(?:created|modified)\b[^>]*>)[^<]*")


def read_svg(blob: Blob) -> Iterator[FilePart]:
    """Yield an SVG's lines without the date, and with matplotlib's ids numbered in order of appearance."""
    numbers: dict[str, int] = {}

    def numbered(found: re.Match[str]) -> str:
        before, identifier = found.groups()
        number = numbers.setdefault(identifier, len(numbers) + 1)
        return f"{before}<id {number}>"

    for name, line in plain.lines(blob):
        without_date = SVG_DATE.sub("", str(line))
        yield FilePart(name, SVG_ID.sub(numbered, without_date))


def read_postscript(blob: Blob) -> Iterator[FilePart]:
    for name, line in plain.lines(blob):
        yield FilePart(name, POSTSCRIPT_DATE.sub("", str(line)))


def read_office_properties(blob: Blob) -> Iterator[FilePart]:
    for name, line in plain.lines(blob):
        yield FilePart(name, OFFICE_DATE.sub(r"\1", str(line)))
