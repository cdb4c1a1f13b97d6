"""Zip archives, without their members' dates, compression and order."""

import zipfile
from collections.abc import Iterator
from dataclasses import replace

from detaudit.contents.blobs import Blob, text_of
from detaudit.contents.formats.members import member_of
from detaudit.contents.formats.torch_zip import TorchArchive, is_torch_archive
from detaudit.contents.parts import FilePart

# An archive ends in a record with this mark and size, which only its comment follows.
END_MARK = b"PK\x05\x06"
END_RECORD_SIZE = 22


def read(blob: Blob) -> Iterator[FilePart]:
    archives = _archives_in_a_row(blob)
    if len(archives) == 1:
        yield from _archive_parts(archives[0])
        return
    for number, archive in enumerate(archives, 1):
        yield from _archive_parts(replace(archive, name=blob.member_name(f"archive {number}")))


def _archives_in_a_row(blob: Blob) -> list[Blob]:
    """Split a blob into the archives that it holds, working back from its end.

    torch.distributed.checkpoint writes one archive after another, and zipfile sees only the last. A blob that
    cannot be split raises an error, and is then compared by its bytes.
    """
    archives = []
    end = blob.size
    while end:
        with zipfile.ZipFile(blob.slice(0, end).open()) as archive:
            start = min((info.header_offset for info in archive.infolist()), default=end)
            end_record = end - len(archive.comment) - END_RECORD_SIZE
        if start >= end:
            raise ValueError("the archive has no members before its end")
        if blob.read(end_record, len(END_MARK)) != END_MARK:
            raise ValueError("data follows the archive")
        archives.append(blob.slice(start, end - start))
        end = start
    return archives[::-1]


def _archive_parts(blob: Blob) -> Iterator[FilePart]:
    with zipfile.ZipFile(blob.open()) as archive:
        if is_torch_archive(archive):
            yield from TorchArchive(blob, archive).parts()
        else:
            for info in sorted(archive.infolist(), key=lambda info: info.filename):
                yield from _member_parts(blob, archive, info)
        if archive.comment:
            yield FilePart(blob.place_name("comment"), text_of(archive.comment))


def _member_parts(blob: Blob, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Iterator[FilePart]:
    name = blob.member_name(info.filename)
    with member_of(blob, archive, info) as member:
        yield from member.parts(name)
    if info.comment:
        yield FilePart(f"{name}, comment", text_of(info.comment))
    # The upper half of these attributes is the Unix file mode.
    mode = info.external_attr >> 16
    yield FilePart(name, f"<member, mode {mode:o}>")
