"""Tar archives, without their members' dates, owners and order."""

import tarfile
from collections.abc import Iterator

from detaudit.contents.blobs import Blob, blocks_of
from detaudit.contents.parts import FilePart

# These pax headers are left out. The path and the link are read from the member itself.
BOOKKEEPING = {"mtime", "atime", "ctime", "uid", "gid", "uname", "gname", "path", "linkpath", "size"}


def read(blob: Blob) -> Iterator[FilePart]:
    with tarfile.open(fileobj=blob.open(), mode="r:") as archive:
        members = archive.getmembers()
        # tarfile takes a damaged header for the end of the archive.
        rest = blob.slice(archive.offset, blob.size - archive.offset)
        if any(block.strip(b"\0") for block in blocks_of(rest.open())):
            raise ValueError("data follows the last member")
        for member in sorted(members, key=lambda member: member.name):
            name = blob.member_name(member.name)
            if member.issparse():
                raise ValueError("a sparse member")
            yield from blob.slice(member.offset_data, member.size).parts(name)
            yield FilePart(name, _description(member))


def _description(member: tarfile.TarInfo) -> str:
    words = [f"member of type {member.type.decode()}", f"mode {member.mode:o}"]
    if member.linkname:
        words.append(f"link to {member.linkname}")
    if member.isdev():
        words.append(f"device {member.devmajor}:{member.devminor}")
    words += [f"{key}={value}" for key, value in sorted(member.pax_headers.items()) if key not in BOOKKEEPING]
    return f"<{', '.join(words)}>"
