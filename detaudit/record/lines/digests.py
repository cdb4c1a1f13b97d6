"""Fingerprints any Python value without changing the program.

It runs none of the user's code, consumes no iterator and draws no random number. Containers, arrays, tensors and the
user's objects count by value, and a library's object by what it would be pickled as. Anything else is *opaque*, and
counts by little more than its type.
"""

import io
import itertools
import os
import sys
from _pickle import Pickler
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from types import MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest

from detaudit.record.frames import Frames
from detaudit.record.lines.lookup import is_code, is_instance, own_attributes
from detaudit.record.lines.stable_names import FutureNumbers, TemporaryNames, without_pid

# A value gets no fingerprint if it has more items or bytes than this.
MAX_VALUES = 200_000
MAX_BYTES = 4 << 30
MAX_PARTS = 256
# The user's objects may refer to each other without end, so they are followed only this deep.
MAX_NESTING = 3
MAX_DEPTH = 40
# A longer container is pickled, which is far faster than visiting each item.
MAX_VISITED_ITEMS = 256
# Of such a container, this many items at each end are listed among its parts.
ITEMS_AT_EACH_END = 16
# Pickling is about this many times slower than hashing, so its bytes count that much more towards `MAX_BYTES`.
PICKLING_COST = 16
# An array is hashed in pieces of about this size, since `ravel` may copy.
BYTES_IN_PIECE = 1 << 24
NUMBERS = (int, float, bool, complex, type(None))
IMMUTABLE_TYPES = (*NUMBERS, str, bytes)
_SEQUENCES = (list, tuple, dict, deque)
_FILES = (io.TextIOWrapper, io.BufferedReader, io.FileIO)
_MASK = 2**64 - 1
# Strings are hashed with their own seed, so that "1" and 1 differ.
_STRING_SEED = 1


class Digest(NamedTuple):
    """The fingerprint of one value, and what was learned while taking it."""

    # The fingerprint is None if the value cannot be read.
    fingerprint: int | None
    # Some of the values inside it have these fingerprints.
    parts: tuple[int, ...] = ()
    has_tensors: bool = False
    # A copy can stand in for a plain value. It holds no tensor, no object of the user's, and nothing opaque.
    is_plain: bool = True
    is_opaque: bool = False


class Digests:
    """Takes the digests of one process."""

    def __init__(self, frames: Frames) -> None:
        self._frames = frames
        # This is replaced once torch is being recorded.
        self.of_tensor: Callable[[Any], int] = lambda tensor: 0
        self.temporary_names = TemporaryNames(frames)
        self.future_numbers = FutureNumbers()

    def install(self, undo: ExitStack) -> None:
        self.temporary_names.install(undo)
        self.future_numbers.install(undo)

    def of(self, value: object, *, ordered: bool = True) -> Digest:
        """Return the value's digest. Without `ordered`, the order of its items does not count."""
        if type(value) in NUMBERS:
            return Digest(xxh3_64_intdigest(_as_bytes(value)))
        walk = _Walk(self, ordered)
        try:
            fingerprint = walk.visit(value, 0, 0)
        # The value is too large, unreadable, or being changed by another thread. None of that is the program's error.
        except Exception:
            return Digest(None, is_plain=False)
        # The last of the parts is the value itself.
        parts = tuple(walk.parts[:-1])
        return Digest(fingerprint, parts, walk.has_tensors, walk.is_plain, id(value) in walk.opaque_ids)

    def is_users(self, kind: type) -> bool:
        """Return whether a class is defined in the user's own code."""
        module = sys.modules.get(kind.__module__)
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if isinstance(file, str):
            return self._frames.is_user(file)
        # A class has no module if its file was run by `runpy`.
        return kind.__module__ == "__main__" or (module is None and "__dict__" in dir(kind))


class _TooLarge(Exception):
    pass


class _Walk:
    """Fingerprints one value.

    In each method, `depth` counts everything around the value, and `nesting` counts only the user's objects.
    """

    def __init__(self, digests: Digests, ordered: bool) -> None:
        self._digests = digests
        self._ordered = ordered
        self.parts: list[int] = []
        self.has_tensors = False
        self.is_plain = True
        self.opaque_ids: set[int] = set()
        # An object that was visited is listed by its id and nesting. It is kept alive, so that no other gets its id.
        self._visited: dict[tuple[int, int], tuple[int, object]] = {}
        self._ids_being_pickled: list[int] = []
        self._value_count = 0
        self._byte_count = 0

    def visit(self, value: Any, nesting: int, depth: int) -> int:
        """Return a value's fingerprint, and list it among the parts."""
        self._value_count += 1
        if self._value_count > MAX_VALUES:
            raise _TooLarge
        kind = type(value)
        if kind in NUMBERS:
            fingerprint = xxh3_64_intdigest(_as_bytes(value))
        elif kind is str:
            text = without_pid(value).encode(errors="surrogatepass")
            fingerprint = xxh3_64_intdigest(self._digests.temporary_names.masked(text), _STRING_SEED)
        elif depth > MAX_DEPTH:
            fingerprint = 0
        elif visited := self._visited.get((id(value), nesting)):
            return visited[0]
        else:
            fingerprint = self._of_object(value, nesting, depth + 1)
            self._visited[id(value), nesting] = (fingerprint, value)
        if len(self.parts) < MAX_PARTS or depth == 0:
            self.parts.append(fingerprint)
        return fingerprint

    def _visit_all(self, items: Iterable[object], nesting: int, depth: int) -> list[int]:
        return [self.visit(item, nesting, depth) for item in items]

    def _of_object(self, value: Any, nesting: int, depth: int) -> int:
        kind = type(value)
        if issubclass(kind, _SEQUENCES):
            return self._of_items(_items_of(value), nesting, depth)
        # A set's order is not part of its value. It shows at the statement that iterates over the set.
        if issubclass(kind, (set, frozenset)):
            return _mixed_in_any_order("set", self._visit_all(_items_of(value), nesting, depth))
        if kind in (bytes, bytearray):
            self._count_bytes(len(value))
            return xxh3_64_intdigest(value)
        if is_instance(value, "torch", "Tensor"):
            self.has_tensors = True
            self.is_plain = False
            return self._digests.of_tensor(value)
        if is_instance(value, "numpy", "ndarray"):
            return self._of_array(sys.modules["numpy"].asarray(value), nesting, depth)
        if is_code(value):
            return _mixed(str(getattr(value, "__name__", "")), [])
        if is_instance(value, "torch.nn", "Module"):
            return self._of_module(value, nesting, depth)
        if self._digests.is_users(kind):
            self.is_plain = False
            attributes = _attribute_values(value) if nesting < MAX_NESTING else []
            return _mixed(kind.__name__, self._visit_all(attributes, nesting + 1, depth))
        if kind is os.DirEntry or is_instance(value, "pathlib", "PurePath"):
            # A folder's entry cannot be copied.
            if kind is os.DirEntry:
                self.is_plain = False
            return _mixed("path", [self.visit(os.fspath(value), nesting, depth)])
        if id(value) in self._ids_being_pickled:
            # The value refers to itself.
            return 0
        is_iterator = hasattr(kind, "__next__")
        fingerprint = None if is_iterator else self._by_pickling(value, nesting, depth)
        return fingerprint or self._of_opaque(value, nesting, depth)

    def _of_items(self, items: list[object], nesting: int, depth: int) -> int:
        if not self._ordered:
            return _mixed_in_any_order("items", self._visit_all(items, nesting, depth))
        if len(items) > MAX_VISITED_ITEMS:
            # The items at both ends are visited only to be listed in `parts`.
            self._visit_all(items[:ITEMS_AT_EACH_END] + items[-ITEMS_AT_EACH_END:], nesting, depth)
            if fingerprint := self._by_pickling(items, nesting, depth):
                return fingerprint
        return _mixed("items", self._visit_all(items, nesting, depth))

    def _of_array(self, array: Any, nesting: int, depth: int) -> int:
        if array.dtype.hasobject:
            return _mixed("objects", [self.visit(array.tolist(), nesting, depth)])
        if not self._ordered and array.ndim:
            rows = array.tolist() if array.ndim == 1 else array
            return _mixed_in_any_order("rows", self._visit_all(rows, nesting, depth))
        self._count_bytes(array.nbytes)
        state = xxh3_64(repr((array.dtype, array.shape)).encode())
        pieces = [array]
        if array.ndim and array.nbytes > BYTES_IN_PIECE:
            rows_in_piece = max(1, BYTES_IN_PIECE * len(array) // array.nbytes)
            pieces = [array[start : start + rows_in_piece] for start in range(0, len(array), rows_in_piece)]
        for piece in pieces:
            state.update(piece.ravel().view("u1").data)
        return state.intdigest()

    def _of_module(self, module: object, nesting: int, depth: int) -> int:
        """Fingerprint a `torch.nn.Module`. Its first weight tells it from others, and is cheap enough to hash."""
        self.is_plain = False
        attributes = own_attributes(module)
        first_weight = itertools.islice(attributes.get("_parameters", {}).values(), 1)
        # The names of its children count too, since they may have come in a set's order.
        names = [type(module).__name__, *attributes.get("_modules", {})]
        return _mixed(" ".join(names), self._visit_all(first_weight, nesting, depth))

    def _of_opaque(self, value: object, nesting: int, depth: int) -> int:
        self.is_plain = False
        self.opaque_ids.add(id(value))
        kind = type(value)
        if is_instance(value, "concurrent.futures", "Future"):
            return _mixed("future", self._digests.future_numbers.of(value))
        if kind in _FILES:
            return _mixed(kind.__name__, [self.visit(getattr(value, "name", None), nesting, depth)])
        return _mixed(kind.__name__, [])

    def _by_pickling(self, value: object, nesting: int, depth: int) -> int | None:
        """Fingerprint a value by the state that it would be pickled with. Return None if that cannot be done."""
        walk = self
        state = xxh3_64()

        class HashingFile:
            def write(self, data: Any) -> None:
                walk._count_bytes(memoryview(data).nbytes * PICKLING_COST)
                if type(data) is bytes:
                    data = walk._digests.temporary_names.masked(data)
                state.update(data)

        class ShallowPickler(Pickler):
            """Pickles each object inside the value as its fingerprint, so that none of the user's code is run."""

            def reducer_override(self, part: object) -> Any:
                if part is value or part is int:
                    return NotImplemented
                return int, (walk.visit(part, nesting, depth),)

        pickler = ShallowPickler(HashingFile(), protocol=5)
        # Without the memo, it does not matter which equal values are the same object.
        pickler.fast = True
        self._ids_being_pickled.append(id(value))
        opaque_before = len(self.opaque_ids)
        try:
            pickler.dump(value)
        except _TooLarge:
            raise
        except Exception:
            return None
        finally:
            self._ids_being_pickled.pop()
        # An object that holds a lock, a file or a thread is machinery, such as a progress bar. Its state is not data.
        is_machinery = type(value) is not list and len(self.opaque_ids) > opaque_before
        return None if is_machinery else state.intdigest()

    def _count_bytes(self, size: int) -> None:
        self._byte_count += size
        if self._byte_count > MAX_BYTES:
            raise _TooLarge


def _as_bytes(number: object) -> bytes:
    # Python refuses to write a very long integer in decimal.
    text = hex(number) if type(number) is int else repr(number)
    return text.encode()


def _mixed(kind: str, parts: Iterable[int | str]) -> int:
    return xxh3_64_intdigest(repr((kind, *parts)).encode())


def _mixed_in_any_order(kind: str, fingerprints: Iterable[int]) -> int:
    return _mixed(kind, [sum(fingerprints) & _MASK])


def _items_of(container: Any) -> list[object]:
    """Return a built-in container's items through the built-in class, since a subclass's own methods must not run."""
    kind = type(container)
    for base in (list, tuple, set, frozenset, deque):
        if issubclass(kind, base):
            return list(base.__iter__(container))
    if issubclass(kind, OrderedDict):
        return list(OrderedDict.items(container))
    return list(dict.items(container))


def _attribute_values(value: object) -> list[object]:
    """Return the attribute values of one of the user's objects, including those in slots."""
    attributes = own_attributes(value)
    for owner in type(value).__mro__:
        for name, slot in vars(owner).items():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    attributes[name] = slot.__get__(value)
    return [attributes[name] for name in sorted(attributes, key=str)]
