"""Fingerprints any Python value without changing the program.

It runs none of the user's code, consumes no iterator and draws no random number. Containers, arrays, tensors and the
user's objects count by value, and a library's object by what it would be pickled as. Anything else is *opaque*, and
counts by little more than its type.
"""

import io
import itertools
import os
import re
import sys
import threading
import weakref
from _pickle import Pickler
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from types import FrameType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest

from detaudit.record.frames import Frames, is_stdlib, true_caller
from detaudit.record.lines.lookup import is_code, own_attributes
from detaudit.record.patching import when_imported, wrap

# A value gets no fingerprint if it has more items or bytes than this.
MAX_VALUES = 200_000
MAX_BYTES = 4 << 30
MAX_PARTS = 256
# The user's objects may refer to each other without end, so they are followed only this deep.
MAX_NESTING = 3
MAX_DEPTH = 40
# A longer container is pickled, which is far faster than walking it.
LONG = 256
MAX_TEMPORARY = 32
NUMBERS = (int, float, bool, complex, type(None))
# A process id needs this many digits to be recognised in a string.
_SHORTEST_PID = 3
_MASK = 2**64 - 1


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
    def __init__(self, frames: Frames) -> None:
        self.frames = frames
        # This is replaced once torch is being recorded.
        self.of_tensor: Callable[[Any], int] = lambda tensor: 0
        self.futures: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._temporary: list[tuple[bytes, bytes]] = []
        self._numbers = itertools.count(1)
        self._numbers_in_threads = itertools.count(1)
        self._numbers_by_executor: weakref.WeakKeyDictionary[object, Iterator[int]] = weakref.WeakKeyDictionary()

    def install(self, undo: ExitStack) -> None:
        when_imported(undo, "tempfile", partial(self._follow_temporary, undo))
        when_imported(undo, "concurrent.futures", lambda module: wrap(undo, module.Future, "__init__", self._number))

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
        return Digest(fingerprint, tuple(walk.parts[:-1]), walk.has_tensors, walk.is_plain, id(value) in walk.opaque)

    def is_users(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if isinstance(file, str):
            return self.frames.is_user(file)
        # A class has no module if its file was run by `runpy`.
        return kind.__module__ == "__main__" or (module is None and "__dict__" in dir(kind))

    def masked(self, data: bytes) -> bytes:
        """Replace the names that `tempfile` has made up with their numbers, which are the same in each run."""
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
        """Number each new future. It counts by that number, since its state depends on when it is looked at."""
        original(future)
        self.futures[future] = next(self._counter_for(true_caller(sys._getframe())))

    def _counter_for(self, maker: FrameType | None) -> Iterator[int]:
        """Return the counter for a future that this frame makes.

        Threads that submit tasks side by side would take numbers in any order, so there each executor has its own.
        """
        if threading.current_thread() is threading.main_thread():
            return self._numbers
        executor = maker.f_locals.get("self") if maker else None
        if not is_instance(executor, "concurrent.futures", "Executor"):
            return self._numbers_in_threads
        return self._numbers_by_executor.setdefault(executor, itertools.count(-1, -1))


def is_instance(value: object, module: str, name: str) -> bool:
    """Like `isinstance`, but it imports nothing, and does not ask a proxy for its class."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(value), kind)


def _without_pid(text: str) -> str:
    """Replace this process's id in a string, so that a name which contains it is equal in each run.

    A short id is left alone, since it could be any other number.
    """
    pid = str(os.getpid())
    is_in_name = len(text) > len(pid) >= _SHORTEST_PID and pid in text
    return re.sub(rf"(?<!\d){pid}(?!\d)", "<pid>", text) if is_in_name else text


def _as_bytes(number: object) -> bytes:
    # Python refuses to write a very long integer in decimal.
    return (hex(number) if type(number) is int else repr(number)).encode()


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
        """Return a value's fingerprint. `depth` counts everything around it, and `nesting` only the user's objects."""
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
            # The value is kept alive, so that no other object gets its id.
            self._known[id(value), nesting] = found, value
        if len(self.parts) < MAX_PARTS or not depth:
            self.parts.append(found)
        return found

    def _whole(self, value: Any, nesting: int, depth: int) -> int:
        kind = type(value)

        def each(items: Iterable[object], inside: int = 0) -> list[int]:
            return [self.visit(item, nesting + inside, depth) for item in items]

        # A set's order is not part of its value. It shows at the statement that iterates over the set.
        if issubclass(kind, set | frozenset):
            return _mixed(
                "set", [sum(each(list((set if issubclass(kind, set) else frozenset).__iter__(value)))) & _MASK]
            )
        if base := next((each for each in (list, tuple, dict, deque) if issubclass(kind, each)), None):
            items = list(_entries(value) if base is dict else base.__iter__(value))
            if not self._ordered:
                return _mixed("items", [sum(each(items)) & _MASK])
            if len(items) <= LONG:
                return _mixed("items", each(items))
            # The items at both ends are visited only to be listed in `parts`.
            each(items[:16] + items[-16:])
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
        # A module's first weight tells it from others, and is cheap enough to hash.
        if is_instance(value, "torch.nn", "Module"):
            self.is_plain = False
            weights = own_attributes(value).get("_parameters", {}).values()
            # The names of its children may have come in a set's order.
            children = own_attributes(value).get("_modules", {})
            return _mixed(" ".join([kind.__name__, *children]), each(itertools.islice(weights, 1)))
        if self._digests.is_users(kind):
            self.is_plain = False
            return _mixed(kind.__name__, each(_state(value), inside=1) if nesting < MAX_NESTING else [])
        if kind is os.DirEntry or is_instance(value, "pathlib", "PurePath"):
            self.is_plain &= kind is not os.DirEntry
            return _mixed("path", each([os.fspath(value)]))
        if id(value) in self._pickling:
            # The value refers to itself.
            return 0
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
            # The array is hashed in pieces, since `ravel` may copy.
            state.update(piece.ravel().view("u1").data)
        return state.intdigest()

    def _pickled(self, value: object, nesting: int, depth: int) -> int | None:
        """Fingerprint a value by the state that it would be pickled with. Return None if that cannot be done."""
        walk, state = self, xxh3_64()

        class Sink:
            def write(self, data: Any) -> None:
                # Pickling is about 16 times slower than hashing.
                walk._count(memoryview(data).nbytes * 16)
                state.update(walk._digests.masked(data) if type(data) is bytes else data)

        class ByValue(Pickler):
            def reducer_override(self, part: object) -> Any:
                return NotImplemented if part is value or part is int else (int, (walk.visit(part, nesting, depth),))

        pickler = ByValue(Sink(), protocol=5)
        # Without the memo, it does not matter which equal values are the same object.
        pickler.fast = True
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
        # An object that holds a lock, a file or a thread is machinery, such as a progress bar. Its state is not data.
        return state.intdigest() if type(value) is list or len(self.opaque) == before else None

    def _count(self, size: int) -> int:
        self._bytes += size
        if self._bytes > MAX_BYTES:
            raise _TooLarge
        return 0


def _entries(mapping: dict[Any, Any]) -> Iterable[object]:
    return list(OrderedDict.items(mapping) if isinstance(mapping, OrderedDict) else dict.items(mapping))


def _state(value: object) -> list[object]:
    """Return the attribute values of one of the user's objects, including those in slots."""
    found = own_attributes(value)
    for owner in type(value).__mro__:
        for name, slot in vars(owner).items():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return [found[name] for name in sorted(found, key=str)]
