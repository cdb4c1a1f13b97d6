"""Turns a loaded pickle into parts that are named by their key paths.

A container's own part, in angle brackets, follows those of its members. So a missing key is shown by its name, and the
counts still tell one nesting from another.
"""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from detaudit.contents.arrays import array_parts
from detaudit.contents.blobs import Blob, at, below
from detaudit.contents.parts import FilePart
from detaudit.contents.pickles.inert import Inert, Persistent, origin_of
from detaudit.contents.pickles.ndarrays import array_of, plain
from detaudit.contents.pickles.tensors import TENSORS, StorageBytes, storage_of, viewed_storage, whole_storage

# A shared object is walked wherever it occurs. After this many repeats it is only referred to, or the walk of a graph
# might never end.
MOST_REPEATS = 100_000
INT64 = range(-(2**63), 2**63)
ORDERED = "collections.OrderedDict"
SUBCLASSED_TENSOR = "torch._tensor._rebuild_from_type_v2"
# These fields are left out, since torch.distributed.checkpoint draws a new id for each save.
DRAWN_IDS = {"torch.distributed.checkpoint.metadata.StorageMeta": {"save_id", "load_id"}}


class ObjectWalk:
    """One walk over a loaded pickle."""

    def __init__(self, blob: Blob, storage_bytes: StorageBytes | None = None) -> None:
        self.blob = blob
        self.storage_bytes = storage_bytes
        # This maps the id of each object that is being walked to its depth, so that cycles can be cut.
        self.ancestors: dict[int, int] = {}
        # This maps each id to a serial number and the object. Holding the object keeps its id from being reused.
        self.seen: dict[int, tuple[int, Any]] = {}
        self.repeats = 0

    def parts(self, name: str, value: Any) -> Iterator[FilePart]:
        if (leaf := _leaf(value)) is not None:
            yield FilePart(name, leaf)
            return
        identity = id(value)
        if identity in self.ancestors:
            yield FilePart(name, f"<the object {len(self.ancestors) - self.ancestors[identity]} levels up>")
            return
        if identity in self.seen:
            self.repeats += 1
            if self.repeats > MOST_REPEATS:
                yield FilePart(name, f"<object {self.seen[identity][0]} again>")
                return
        self.seen.setdefault(identity, (len(self.seen), value))
        self.ancestors[identity] = len(self.ancestors)
        yield from self._container_parts(name, plain(value))
        del self.ancestors[identity]

    def _container_parts(self, name: str, value: Any) -> Iterator[FilePart]:
        if isinstance(value, Inert | Persistent):
            yield from self._object_parts(name, value)
            return
        if isinstance(value, bytes | bytearray | memoryview):
            yield from self.blob.holding(bytes(value)).parts(name)
            yield FilePart(name, f"<{type(value).__name__}>")
            return
        if isinstance(value, dict):
            yield from self._entry_parts(name, self._sorted_entries(value.items()))
        elif isinstance(value, set | frozenset):
            yield from self._element_parts(name, sorted(value, key=self._rank))
        else:
            yield from self._element_parts(name, value)
        yield FilePart(name, f"<{type(value).__name__} of {len(value)}>")

    def _element_parts(self, name: str, elements: Any) -> Iterator[FilePart]:
        """Yield a list of numbers as one array, and any other list element by element."""
        kinds = set(map(type, elements))
        are_numbers = kinds == {float} or (kinds == {int} and all(each in INT64 for each in elements))
        if are_numbers:
            yield FilePart(name, np.array(elements))
            return
        for index, element in enumerate(elements):
            yield from self.parts(f"{name}[{index}]", element)

    def _entry_parts(self, name: str, entries: Iterable[tuple[Any, Any]]) -> Iterator[FilePart]:
        for index, (key, value) in enumerate(entries):
            if isinstance(key, str):
                place = below(name, key)
            elif key is None or isinstance(key, int | float):
                place = f"{name}[{key}]"
            else:
                place = f"{name}[entry {index}]"
                yield from self.parts(at(place, "key"), key)
            yield from self.parts(place, value)

    def _object_parts(self, name: str, value: Inert | Persistent) -> Iterator[FilePart]:
        if storage := storage_of(value, self.blob, self.storage_bytes):
            yield whole_storage(name, storage)
            yield FilePart(name, f"<storage on {storage.device}>")
        elif isinstance(value, Persistent):
            yield from self.parts(at(name, "reference"), value.identity)
        elif found := array_of(value):
            yield from array_parts(name, found[0])
            yield FilePart(name, found[1])
        else:
            yield from self._built_parts(name, value)

    def _built_parts(self, name: str, value: Inert) -> Iterator[FilePart]:
        """Yield all that the pickle would have built an object from, and then a part that names its class."""
        yield from self._argument_parts(name, value)
        yield from self._element_parts(name, value.elements)
        # Two ordered dicts are unequal if their orders differ.
        entries = value.entries if value.origin == ORDERED else self._sorted_entries(value.entries)
        yield from self._entry_parts(name, entries)
        state = value.state
        if value.origin in DRAWN_IDS:
            state = {key: each for key, each in state.items() if key not in DRAWN_IDS[value.origin]}
        if state is not None:
            yield from self.parts(name, state)
        yield from self._entry_parts(at(name, "keywords"), sorted(value.keywords.items()))
        counts = f"{len(value.args)} arguments and {len(value.elements) + len(value.entries)} items"
        yield FilePart(name, f"<{value.origin} with {counts}>")

    def _argument_parts(self, name: str, value: Inert) -> Iterator[FilePart]:
        arguments = list(enumerate(value.args))
        if value.origin == SUBCLASSED_TENSOR:
            rebuild, kind, inner_arguments, state = value.args
            arguments = list(enumerate([rebuild(*inner_arguments), kind, state]))
        elif value.origin in TENSORS and (storage := storage_of(value.args[0], self.blob, self.storage_bytes)):
            yield viewed_storage(name, value, storage)
            yield FilePart(at(name, "device"), storage.device)
            # The storage and the offset into it are left out, since the tensor's elements stand for them.
            arguments = arguments[2:]
        for index, argument in arguments:
            # A wrapper, such as a parameter or a path, lends its name to what it wraps.
            is_wrapped = index == 0 and (len(arguments) == 1 or origin_of(argument) in TENSORS)
            yield from self.parts(name if is_wrapped else at(name, f"argument {index}"), argument)

    def _sorted_entries(self, entries: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        return sorted(entries, key=lambda entry: self._rank(entry[0]))

    def _rank(self, value: Any) -> tuple[int, Any]:
        """Return a sort key for a dict's key or a set's member, which depends on its content alone."""
        if isinstance(value, str):
            return 0, value
        if isinstance(value, int):
            return 1, value
        digest = hashlib.sha256()
        for name, content in self.parts("", value):
            described = (content.dtype.str, content.tobytes()) if isinstance(content, np.ndarray) else content
            digest.update(ascii((name, described)).encode())
        return 2, digest.digest()


def _leaf(value: Any) -> Any:
    """Return the value of the single part that a simple object makes, or None if the object holds others."""
    if isinstance(value, str):
        # A string that starts in these ways is quoted, so that it cannot equal one of the descriptions in angle
        # brackets.
        could_be_mistaken = value.startswith(("<", "'", '"'))
        return repr(value) if could_be_mistaken else value
    if isinstance(value, int) and value not in INT64:
        return f"<integer {value:#x}>"
    if isinstance(value, int | float):
        return np.array(value)
    if isinstance(value, type) and issubclass(value, Inert):
        return f"<{value.origin}>"
    return "<None>" if value is None else None
