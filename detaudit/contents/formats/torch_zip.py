"""The archives of torch.save, TorchScript, torch.export and torch.package."""

import pickle
import re
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial

from detaudit.contents.blobs import Blob
from detaudit.contents.formats.members import member_of
from detaudit.contents.parts import FilePart
from detaudit.contents.pickles.loading import load
from detaudit.contents.pickles.walking import ObjectWalk

MAIN_PICKLE = "data.pkl"
# This member is left out, since it only identifies one save.
SERIALIZATION_ID = ".data/serialization_id"
SCRIPT_CODE = re.compile(r"(\.data/ts_code/)?code/.*\.py")
CONSTANTS = re.compile(rb"(?m)(^  \w+ : Final\[.*\n)+")


def is_torch_archive(archive: zipfile.ZipFile) -> bool:
    names = archive.namelist()
    root, _, _ = names[0].partition("/")
    has_one_root = all(name.startswith(f"{root}/") for name in names)
    has_repeated_names = len(set(names)) < len(names)
    if has_repeated_names or not has_one_root:
        return False
    paths = set(map(_path_below_root, names))
    has_version = "version" in paths or ".data/version" in paths
    has_own_member = MAIN_PICKLE in paths or SERIALIZATION_ID in paths
    return has_version and has_own_member


def _path_below_root(name: str) -> str:
    """Drop the root folder from a member's name, since it is named for the file that was first written."""
    _, _, path = name.partition("/")
    return path


class TorchArchive:
    """Reads one such archive. `unread` has the members whose content no part has covered yet."""

    def __init__(self, blob: Blob, archive: zipfile.ZipFile) -> None:
        self.blob = blob
        self.archive = archive
        self.members = {_path_below_root(info.filename): info for info in archive.infolist()}
        self.unread = set(self.members) - {SERIALIZATION_ID}

    def parts(self) -> Iterator[FilePart]:
        # Pickles go first, since they tell which members are storages. Those are read through their tensors.
        main_pickle_first = sorted(self.unread, key=lambda path: (path != MAIN_PICKLE, path))
        for path in main_pickle_first:
            if self._is_pickle(path):
                yield from self._pickle_parts(path)
        for path in sorted(self.unread):
            yield from self._member_parts(path)

    def _member(self, path: str) -> AbstractContextManager[Blob]:
        return member_of(self.blob, self.archive, self.members[path])

    def _is_pickle(self, path: str) -> bool:
        """Return whether a member is a pickle. Its name must say so too, since a storage can start with any bytes."""
        if not path.endswith(".pkl"):
            return False
        with self._member(path) as member:
            return member.head(1) == pickle.PROTO

    def _pickle_parts(self, path: str) -> Iterator[FilePart]:
        self.unread.remove(path)
        with self._member(path) as member:
            stream = member.open()
            value = load(stream)
            if stream.read(1):
                raise ValueError("data follows the pickle")
        name = self.blob.name if path == MAIN_PICKLE else self.blob.member_name(path)
        yield from ObjectWalk(self.blob, partial(self._read_storage, path)).parts(name, value)

    def _read_storage(self, pickle_path: str, key: str, offset: int, count: int) -> bytes:
        """Return bytes of a storage that a pickle refers to, and mark its member as read."""
        path = f"{pickle_path.removesuffix('.pkl')}/{key}"
        if path not in self.members:
            # The pickles of a torch.package share their storages.
            path = f".data/{key}.storage"
        self.unread.discard(path)
        with self._member(path) as member:
            if member.size == 0:
                # TorchScript writes empty storages for the inputs that it traced with.
                return b""
            return member.read(offset, count)

    def _member_parts(self, path: str) -> Iterator[FilePart]:
        name = self.blob.member_name(path)
        with self._member(path) as member:
            if SCRIPT_CODE.fullmatch(path):
                code = member.read(0, member.size)
                member = member.holding(_with_sorted_constants(code))
            yield from member.parts(name)
        yield FilePart(name, "<member>")


def _with_sorted_constants(code: bytes) -> bytes:
    """Sort the declarations of a module's constants, which TorchScript writes in the order of a set."""

    def sorted_lines(declarations: re.Match[bytes]) -> bytes:
        return b"".join(sorted(declarations[0].splitlines(keepends=True)))

    return CONSTANTS.sub(sorted_lines, code)
