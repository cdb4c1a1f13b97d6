"""Files of one or more pickles, which include joblib's dumps and the legacy format of torch.save."""

from collections.abc import Iterator

from detaudit.contents.blobs import Blob
from detaudit.contents.parts import FilePart
from detaudit.contents.pickles.loading import load
from detaudit.contents.pickles.tensors import LEGACY_MAGIC, load_legacy
from detaudit.contents.pickles.walking import ObjectWalk


def read(blob: Blob) -> Iterator[FilePart]:
    stream = blob.open()
    name = blob.name
    number = 1
    while stream.tell() < blob.size:
        value = load(stream)
        storage_reader = None
        if value == LEGACY_MAGIC and stream.tell() < blob.size:
            value, storage_reader = load_legacy(blob, stream)
        yield from ObjectWalk(blob, storage_reader).parts(name, value)
        number += 1
        name = blob.member_name(f"pickle {number}")
