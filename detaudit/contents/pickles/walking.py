"""Turns a loaded pickle into parts that are named by their key paths.

A container's own part, in angle brackets, follows those of its members. So a missing key is shown by its name, and the
counts still tell one nesting from another.
"""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from detaudit.contents.arrays import array_parts
from detaudit.contents.blobs import Blob, member_name, place_name
from detaudit.contents.parts import FilePart, PartValue
from detaudit.contents.pickles.inert import Inert, Persistent, builder_of
from detaudit.contents.pickles.ndarrays import array_of, builtin_of
from detaudit.contents.pickles.tensors import (
    TENSOR_BUILDERS,
    PickledStorage,
    StorageReader,
    pickled_tensor_part,
    storage_of,
    storage_part,
)

# A shared object is walked wherever it occurs. After this many repeats it is only referred to, or the walk of a graph
# might never end.
MOST_REPEATS = 100_000
INT64 = range(-(2**63), 2**63)
ORDERED_DICT = "collections.OrderedDict"
SUBCLASSED_TENSOR = "torch._tensor._rebuild_from_type_v2"
# These fields are left out, since torch.distributed.checkpoint draws a new id for each save.
DRAWN_IDS = {"torch.distributed.checkpoint.metadata.StorageMeta": {"save_id", "load_id"}}


class ObjectWalk:
    """One walk over a loaded pickle."""

    def __init__(self, blob: Blob, storage_reader: StorageReader | None = None) -> None:
        self.blob = blob
        self.storage_reader = storage_reader
        # This maps the id of each object that is being walked to its depth, so that cycles can be cut.
        self.ancestors: dict[int, int] = {}
        # This numbers the objects in the order in which they are first met.
        self.numbers: dict[int, int] = {}
        # Holding those objects keeps their ids from being reused.
        self.kept_alive: list[Any] = []
        self.repeats = 0

    def parts(self, name: str, value: Any) -> Iterator[FilePart]:
        """Yield the parts of any value, with names that begin with `name`."""
        leaf = _leaf_value(value)
        if leaf is not None:
            yield FilePart(name, leaf)
            return
        identity = id(value)
        if identity in self.ancestors:
            levels = len(self.ancestors) - self.ancestors[identity]
            yield FilePart(name, f"<the object {levels} levels up>")
            return
        if identity in self.numbers:
            self.repeats += 1
            if self.repeats > MOST_REPEATS:
                yield FilePart(name, f"<object {self.numbers[identity]} again>")
                return
        else:
            self.numbers[identity] = len(self.numbers)
            self.kept_alive.append(value)
        self.ancestors[identity] = len(self.ancestors)
        yield from self._container_parts(name, builtin_of(value))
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
            yield from self._element_parts(name, sorted(value, key=self._sort_key))
        else:
            yield from self._element_parts(name, value)
        yield FilePart(name, f"<{type(value).__name__} of {len(value)}>")

    def _element_parts(self, name: str, elements: Any) -> Iterator[FilePart]:
        """Yield a list of numbers as one array, and any other list element by element."""
        if _are_numbers_of_one_type(elements):
            yield FilePart(name, np.array(elements))
            return
        for index, element in enumerate(elements):
            yield from self.parts(f"{name}[{index}]", element)

    def _entry_parts(self, name: str, entries: Iterable[tuple[Any, Any]]) -> Iterator[FilePart]:
        for index, (key, value) in enumerate(entries):
            if isinstance(key, str):
                place = member_name(name, key)
            elif key is None or isinstance(key, int | float):
                place = f"{name}[{key}]"
            else:
                place = f"{name}[entry {index}]"
                yield from self.parts(place_name(place, "key"), key)
            yield from self.parts(place, value)

    def _object_parts(self, name: str, value: Inert | Persistent) -> Iterator[FilePart]:
        if storage := storage_of(value, self.blob, self.storage_reader):
            yield storage_part(name, storage)
            yield FilePart(name, f"<storage on {storage.device}>")
        elif isinstance(value, Persistent):
            yield from self.parts(place_name(name, "reference"), value.identity)
        elif rebuilt := array_of(value):
            yield from array_parts(name, rebuilt.array)
            yield FilePart(name, rebuilt.description)
        else:
            yield from self._built_parts(name, value)

    def _built_parts(self, name: str, value: Inert) -> Iterator[FilePart]:
        """Yield all that the pickle would have built an object from, and then a part that names its class."""
        yield from self._argument_parts(name, value)
        yield from self._element_parts(name, value.elements)
        entries = value.entries
        # Two ordered dicts are unequal if their orders differ.
        if value.dotted_name != ORDERED_DICT:
            entries = self._sorted_entries(entries)
        yield from self._entry_parts(name, entries)
        state = value.state
        if left_out := DRAWN_IDS.get(value.dotted_name):
            state = {key: field for key, field in state.items() if key not in left_out}
        if state is not None:
            yield from self.parts(name, state)
        yield from self._entry_parts(place_name(name, "keywords"), sorted(value.keywords.items()))
        item_count = len(value.elements) + len(value.entries)
        yield FilePart(name, f"<{value.dotted_name} with {len(value.args)} arguments and {item_count} items>")

    def _argument_parts(self, name: str, value: Inert) -> Iterator[FilePart]:
        """Yield the arguments that an object would have been built from. For a tensor, they include its elements."""
        arguments = list(enumerate(value.args))
        if value.dotted_name == SUBCLASSED_TENSOR:
            # The first argument is a function that builds a plain tensor from the third.
            build, subclass, tensor_arguments, state = value.args
            arguments = list(enumerate([build(*tensor_arguments), subclass, state]))
        elif storage := self._storage_of_tensor(value):
            yield pickled_tensor_part(name, value, storage)
            yield FilePart(place_name(name, "device"), storage.device)
            # The storage and the offset into it are left out, since the tensor's elements stand for them.
            arguments = arguments[2:]
        for index, argument in arguments:
            # A wrapper, such as a parameter or a path, lends its name to what it wraps.
            could_be_wrapped = len(arguments) == 1 or builder_of(argument) in TENSOR_BUILDERS
            if index == 0 and could_be_wrapped:
                yield from self.parts(name, argument)
            else:
                yield from self.parts(place_name(name, f"argument {index}"), argument)

    def _storage_of_tensor(self, value: Inert) -> PickledStorage | None:
        """Return the storage of a tensor, or None if the value is no tensor or its storage cannot be read."""
        if value.dotted_name not in TENSOR_BUILDERS:
            return None
        return storage_of(value.args[0], self.blob, self.storage_reader)

    def _sorted_entries(self, entries: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        return sorted(entries, key=lambda entry: self._sort_key(entry[0]))

    def _sort_key(self, value: Any) -> tuple[int, Any]:
        """Return a sort key for a dict's key or a set's member, which depends on its content alone.

        Strings go first, then integers, and then all else in the order of its hash.
        """
        if isinstance(value, str):
            return 0, value
        if isinstance(value, int):
            return 1, value
        digest = hashlib.sha256()
        for name, content in self.parts("", value):
            described: object = content
            if isinstance(content, np.ndarray):
                described = (content.dtype.str, content.tobytes())
            digest.update(ascii((name, described)).encode())
        return 2, digest.digest()


def _are_numbers_of_one_type(elements: Any) -> bool:
    """Return whether the elements are all floats, or all integers that an array can hold."""
    element_types = set(map(type, elements))
    if element_types == {int}:
        return all(number in INT64 for number in elements)
    return element_types == {float}


def _leaf_value(value: Any) -> PartValue | None:
    """Return the value of the single part that a simple object makes, or None if the object holds others."""
    if isinstance(value, str):
        # A string that starts in these ways is quoted, so that it cannot equal one of the descriptions in angle
        # brackets.
        if value.startswith(("<", "'", '"')):
            return repr(value)
        return value
    if isinstance(value, int) and value not in INT64:
        return f"<integer {value:#x}>"
    if isinstance(value, int | float):
        return np.array(value)
    if isinstance(value, type) and issubclass(value, Inert):
        return f"<{value.dotted_name}>"
    if value is None:
        return "<None>"
    return None
