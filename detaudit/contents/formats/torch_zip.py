"""The archives of torch.save, TorchScript, torch.export and torch.package."""

import re
import zipfile
from collections.abc import Iterator
from functools import partial

from detaudit.contents.blobs import Blob
from detaudit.contents.formats.members import member_of
from detaudit.contents.parts import FilePart
from detaudit.contents.pickles.loading import load
from detaudit.contents.pickles.walking import ObjectWalk

MAIN_PICKLE = "data.pkl"
SERIALIZATION_ID = ".data/serialization_id"
SCRIPT_CODE = re.compile(r"(\.data/ts_code/)?code/.*\.py")
CONSTANTS = re.compile(rb"(?m)(^  \w+ : Final\[.*\n)+")


def is_torch_archive(archive: zipfile.ZipFile) -> bool:
    names = archive.namelist()
    root = names[0].partition("/")[0]
    has_one_root = all(name.startswith(f"{root}/") for name in names)
    has_version = f"{root}/version" in names or f"{root}/.data/version" in names
    has_own_member = f"{root}/{MAIN_PICKLE}" in names or f"{root}/{SERIALIZATION_ID}" in names
    return has_one_root and has_version and has_own_member and len(set(names)) == len(names)


class TorchArchive:
    """Reads one such archive. `unread` has the members whose content no part has covered yet."""

    def __init__(self, blob: Blob, archive: zipfile.ZipFile) -> None:
        self.blob = blob
        self.archive = archive
        # The root folder is named for the file that was first written.
        self.members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        self.unread = set(self.members) - {SERIALIZATION_ID}

    def parts(self) -> Iterator[FilePart]:
        # Pickles go first, since they tell which members are storages. Those are read through their tensors.
        for path in sorted(self.unread, key=lambda path: (path != MAIN_PICKLE, path)):
            if self._is_pickle(path):
                yield from self._pickle_parts(path)
        for path in sorted(self.unread):
            yield from self._member_parts(path)

    def _is_pickle(self, path: str) -> bool:
        """Return whether a member is a pickle. Its name must say so too, since a storage can start with any bytes."""
        if not path.endswith(".pkl"):
            return False
        with member_of(self.blob, self.archive, self.members[path]) as member:
            return member.open().read(1) == b"\x80"

    def _pickle_parts(self, path: str) -> Iterator[FilePart]:
        self.unread.remove(path)
        with member_of(self.blob, self.archive, self.members[path]) as member:
            stream = member.open()
            value = load(stream)
            if stream.read(1):
                raise ValueError("data follows the pickle")
        name = self.blob.name if path == MAIN_PICKLE else self.blob.below(path)
        yield from ObjectWalk(self.blob, partial(self._storage_bytes, path)).parts(name, value)

    def _storage_bytes(self, pickle_path: str, key: str, offset: int, count: int) -> bytes:
        """Return bytes of a storage that a pickle refers to, and mark its member as read."""
        path = f"{pickle_path.removesuffix('.pkl')}/{key}"
        if path not in self.members:
            # The pickles of a torch.package share their storages.
            path = f".data/{key}.storage"
        self.unread.discard(path)
        with member_of(self.blob, self.archive, self.members[path]) as member:
            # TorchScript writes empty storages for the inputs that it traced with.
            return member.read(offset, count) if member.size else b""

    def _member_parts(self, path: str) -> Iterator[FilePart]:
        name = self.blob.below(path)
        with member_of(self.blob, self.archive, self.members[path]) as member:
            if SCRIPT_CODE.fullmatch(path):
                member = member.holding(_with_sorted_constants(member.read(0, member.size)))
            yield from member.parts(name)
        yield FilePart(name, "<member>")


def _with_sorted_constants(code: bytes) -> bytes:
    """Sort the declarations of a module's constants, which TorchScript writes in the order of a set."""
    return CONSTANTS.sub(lambda found: b"".join(sorted(found[0].splitlines(keepends=True))), code)
