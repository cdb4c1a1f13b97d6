"""Fingerprints any Python value. It runs none of the user's code, consumes no iterator and draws nothing."""

import io
import itertools
import os
import re
import sys
import weakref
from _pickle import Pickler
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from types import MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest

from detaudit.record.frames import Frames, is_stdlib
from detaudit.record.lines.lookup import is_code, own_attributes
from detaudit.record.patching import when_imported, wrap

MAX_VALUES = 200_000  # that are looked at one by one
MAX_BYTES = 4 << 30
MAX_PARTS = 256
MAX_NESTING = 3  # of the user's objects, which may refer to each other without end
MAX_DEPTH = 40
LONG = 256  # a longer container is pickled, which is far faster than walking it
MAX_TEMPORARY = 32
NUMBERS = (int, float, bool, complex, type(None))
_SHORTEST_PID = 3  # digits
_MASK = 2**64 - 1


class Digest(NamedTuple):
    fingerprint: int | None  # None if the value cannot be read
    parts: tuple[int, ...] = ()
    has_tensors: bool = False
    is_plain: bool = True  # a copy would do as well: it holds no object of the user's, and nothing that is opaque
    is_opaque: bool = False  # only its type is known


class Digests:
    def __init__(self, frames: Frames) -> None:
        self.frames = frames
        self.of_tensor: Callable[[Any], int] = lambda tensor: 0  # until torch is recorded
        self.futures: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._temporary: list[tuple[bytes, bytes]] = []
        self._numbers = itertools.count(1)

    def install(self, undo: ExitStack) -> None:
        when_imported(undo, "tempfile", partial(self._follow_temporary, undo))
        when_imported(undo, "concurrent.futures", lambda module: wrap(undo, module.Future, "__init__", self._number))

    def of(self, value: object, *, ordered: bool = True) -> Digest:
        if type(value) in NUMBERS:
            return Digest(xxh3_64_intdigest(_as_bytes(value)))
        walk = _Walk(self, ordered)
        try:
            fingerprint = walk.visit(value, 0, 0)
        except Exception:  # too large, unreadable, or changed by another thread: none of which is the program's error
            return Digest(None, is_plain=False)
        return Digest(fingerprint, tuple(walk.parts[:-1]), walk.has_tensors, walk.is_plain, id(value) in walk.opaque)

    def is_users(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if isinstance(file, str):
            return self.frames.is_user(file)
        return kind.__module__ == "__main__" or (module is None and "__dict__" in dir(kind))  # as under `runpy`

    def masked(self, data: bytes) -> bytes:
        """With the names that `tempfile` has made up replaced by their numbers, which are the same in each run."""
        for name, mask in self._temporary:
            data = data.replace(name, mask)
        return data

    def unmasked(self, data: bytes) -> bytes:
        for name, mask in self._temporary:
            data = data.replace(mask, name)
        return data

    def _follow_temporary(self, undo: ExitStack, module: ModuleType) -> None:
        for name in ("mkdtemp", "mkstemp", "NamedTemporaryFile"):
            wrap(undo, module, name, self._make_temporary)

    def _make_temporary(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        name = os.fsencode(os.path.basename(made[1] if isinstance(made, tuple) else getattr(made, "name", made)))
        callers = (frame for frame in self.frames.stack(sys._getframe())[::-1] if not is_stdlib(frame.file))
        if (caller := next(callers, None)) and caller.user and len(self._temporary) < MAX_TEMPORARY:
            self._temporary.append((name, f"~{len(self._temporary)}".encode().ljust(len(name), b"~")))
        return made

    def _number(self, original: Callable[..., None], future: object, /) -> None:
        """A future is known by when it was made, since its state depends on when it is looked at."""
        original(future)
        self.futures[future] = next(self._numbers)


def is_instance(value: object, module: str, name: str) -> bool:
    """As `isinstance`, which would ask a proxy for its class."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(value), kind)


def _without_pid(text: str) -> str:
    """A name with the process id in it is the same name in each run. A short id could be any other number."""
    pid = str(os.getpid())
    is_in_name = len(text) > len(pid) >= _SHORTEST_PID and pid in text
    return re.sub(rf"(?<!\d){pid}(?!\d)", "<pid>", text) if is_in_name else text


def _as_bytes(number: object) -> bytes:
    return (hex(number) if type(number) is int else repr(number)).encode()  # a long integer has no decimal form


def _mixed(kind: str, fingerprints: Iterable[int]) -> int:
    return xxh3_64_intdigest(repr((kind, *fingerprints)).encode())


class _TooLarge(Exception):
    pass


class _Walk:
    """Fingerprints one value."""

    def __init__(self, digests: Digests, ordered: bool) -> None:
        self._digests, self._ordered = digests, ordered
        self.parts: list[int] = []
        self.has_tensors, self.is_plain = False, True
        self.opaque: set[int] = set()
        self._known: dict[tuple[int, int], tuple[int, object]] = {}
        self._pickling: list[int] = []
        self._values = self._bytes = 0

    def visit(self, value: Any, nesting: int, depth: int) -> int:
        self._values += 1
        if self._values > MAX_VALUES:
            raise _TooLarge
        kind = type(value)
        if kind in NUMBERS:
            found = xxh3_64_intdigest(_as_bytes(value))
        elif kind is str:
            found = xxh3_64_intdigest(self._digests.masked(_without_pid(value).encode(errors="surrogatepass")), 1)
        elif depth > MAX_DEPTH:
            found = 0
        elif known := self._known.get((id(value), nesting)):
            return known[0]
        else:
            found = self._whole(value, nesting, depth + 1)
            self._known[id(value), nesting] = found, value  # kept, so that its id goes to no other
        if len(self.parts) < MAX_PARTS or not depth:
            self.parts.append(found)
        return found

    def _whole(self, value: Any, nesting: int, depth: int) -> int:
        kind = type(value)

        def each(items: Iterable[object], inside: int = 0) -> list[int]:
            return [self.visit(item, nesting + inside, depth) for item in items]

        if issubclass(kind, set | frozenset):  # its order is no part of it, and shows where it is walked through
            return _mixed(
                "set", [sum(each(list((set if issubclass(kind, set) else frozenset).__iter__(value)))) & _MASK]
            )
        if base := next((each for each in (list, tuple, dict, deque) if issubclass(kind, each)), None):
            items = list(_entries(value) if base is dict else base.__iter__(value))
            if not self._ordered:
                return _mixed("items", [sum(each(items)) & _MASK])
            if len(items) <= LONG:
                return _mixed("items", each(items))
            each(items[:16] + items[-16:])  # for the parts
            return self._pickled(items, nesting, depth) or _mixed("items", each(items))
        if kind in (bytes, bytearray):
            return xxh3_64_intdigest(value, self._count(len(value)))
        if is_instance(value, "torch", "Tensor"):
            self.has_tensors, self.is_plain = True, False
            return self._digests.of_tensor(value)
        if is_instance(value, "numpy", "ndarray"):
            return self._array(sys.modules["numpy"].asarray(value), each)
        if is_code(value):
            return _mixed(str(getattr(value, "__name__", "")), [])
        if is_instance(value, "torch.nn", "Module"):  # its first weight tells it from others, and is cheap enough
            self.is_plain = False
            weights = own_attributes(value).get("_parameters", {}).values()
            children = own_attributes(value).get("_modules", {})  # their names may have come in a set's order
            return _mixed(" ".join([kind.__name__, *children]), each(itertools.islice(weights, 1)))
        if self._digests.is_users(kind):
            self.is_plain = False
            return _mixed(kind.__name__, each(_state(value), inside=1) if nesting < MAX_NESTING else [])
        if kind is os.DirEntry or is_instance(value, "pathlib", "PurePath"):
            self.is_plain &= kind is not os.DirEntry
            return _mixed("path", each([os.fspath(value)]))
        if id(value) in self._pickling:
            return 0  # it refers to itself
        if not hasattr(kind, "__next__") and (found := self._pickled(value, nesting, depth)):
            return found
        self.is_plain = False
        self.opaque.add(id(value))
        if is_instance(value, "concurrent.futures", "Future"):
            return _mixed("future", [self._digests.futures.get(value, 0)])
        is_file = kind in (io.TextIOWrapper, io.BufferedReader, io.FileIO)
        return _mixed(kind.__name__, each([getattr(value, "name", None)] if is_file else []))

    def _array(self, array: Any, each: Callable[[Iterable[object]], list[int]]) -> int:
        if array.dtype.hasobject:
            return _mixed("objects", each([array.tolist()]))
        if not self._ordered and array.ndim:
            return _mixed("rows", [sum(each(array.tolist() if array.ndim == 1 else array)) & _MASK])
        state = xxh3_64(repr((array.dtype, array.shape)).encode(), self._count(array.nbytes))
        rows = max(1, (1 << 24) * len(array) // array.nbytes) if array.ndim and array.nbytes else 0
        for piece in (array[start : start + rows] for start in range(0, len(array), rows)) if rows else [array]:
            state.update(piece.ravel().view("u1").data)  # a piece at a time, since `ravel` may copy
        return state.intdigest()

    def _pickled(self, value: object, nesting: int, depth: int) -> int | None:
        """A library's object, by the state that it would be saved with. None if it cannot be."""
        walk, state = self, xxh3_64()

        class Sink:
            def write(self, data: Any) -> None:
                walk._count(memoryview(data).nbytes * 16)  # pickling is that much slower than hashing
                state.update(walk._digests.masked(data) if type(data) is bytes else data)

        class ByValue(Pickler):
            def reducer_override(self, part: object) -> Any:
                return NotImplemented if part is value or part is int else (int, (walk.visit(part, nesting, depth),))

        pickler = ByValue(Sink(), protocol=5)
        pickler.fast = True  # or else it would matter which equal values are one object
        self._pickling.append(id(value))
        before = len(self.opaque)
        try:
            pickler.dump(value)
        except _TooLarge:
            raise
        except Exception:
            return None
        finally:
            self._pickling.pop()
        # What holds a lock, a file or a thread is machinery, such as a progress bar, whose state is no data.
        return state.intdigest() if type(value) is list or len(self.opaque) == before else None

    def _count(self, size: int) -> int:
        self._bytes += size
        if self._bytes > MAX_BYTES:
            raise _TooLarge
        return 0


def _entries(mapping: dict[Any, Any]) -> Iterable[object]:
    return list(OrderedDict.items(mapping) if isinstance(mapping, OrderedDict) else dict.items(mapping))


def _state(value: object) -> list[object]:
    """The attributes of one of the user's objects."""
    found = own_attributes(value)
    for owner in type(value).__mro__:
        for name, slot in vars(owner).items():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return [found[name] for name in sorted(found, key=str)]
