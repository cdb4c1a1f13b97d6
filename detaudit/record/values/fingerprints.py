"""Turns tensors into the values that a trace holds.

A value is a tuple of the fingerprint (a 64-bit hash), the storage's id, the form and the offset in the storage. The
form is a number that stands for dtype, shape and strides. A fingerprint of 0 means that the tensor could not be read.

A CPU tensor is hashed at once. On a device the hash is only queued, so the fingerprint is then an object whose
`value()` waits for it. `settled` turns those into numbers.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

import torch
from xxhash import xxh3_64_intdigest, xxh32_intdigest

from detaudit.record import internals, tensor_parts
from detaudit.record.device.capture import Capture
from detaudit.record.device.postponed import PostponedFingerprint, PostponedFingerprints
from detaudit.record.device.streams import Streams
from detaudit.record.device.unawaited import Unawaited
from detaudit.record.device.uses import Work
from detaudit.record.internals import PLAIN, data_ptr, is_conj, is_contiguous, storage_id
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.values.expanded import without_repeats
from detaudit.record.values.hashing.device import Hasher, Pending
from detaudit.record.values.hashing.postponed import postponed
from detaudit.record.values.reclaimed import without_reclaimed
from detaudit.tensors import dtype_and_shape
from detaudit.trace.events import FINGERPRINT, FORM, NO_STORAGE, STORAGE
from detaudit.trace.notes import FormLabel, NotCompared, Remark
from detaudit.trace.plan import RecordRun

# Slicing one view of the whole address space is several times faster than making a buffer for each tensor.
_MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(0))
# Each flush of the trace waits for the device, so more events go into one.
DEVICE_BATCH = 8192
# This is the value of None, and of a tensor that has no data yet.
_UNSEEN = (0, NO_STORAGE, 0, 0)
_PLAIN = frozenset(PLAIN)
_device_of = attrgetter("device")


# A form's facts are its number, its size in bytes, that of one element, and whether its elements fill one stretch of
# memory. This is a plain tuple, since a named one is slower to unpack.
Form = tuple[int, int, int, bool]


class PendingCollectives(Protocol):
    """What the hashing needs to know of the collectives that are under way."""

    def before_read(self, tensors: Sequence[Any]) -> None: ...

    def before_op(self, site: LoggedSite, read: Sequence[torch.Tensor], written: Sequence[torch.Tensor]) -> None: ...

    def is_filling(self, tensor: torch.Tensor, result: bool) -> bool: ...


class Combined:
    """The fingerprint of several tensors, some of which may still be on their device."""

    def __init__(self, values: list[Any]) -> None:
        self.values = values

    def value(self) -> int:
        return digest(settled(self.values))


def digest(*parts: object) -> int:
    return xxh3_64_intdigest(repr(parts).encode())


def settled(values: Iterable[Any]) -> list[tuple[int, int]]:
    """Return the fingerprint and form of each value, which can be compared across runs. This waits for the device."""
    pairs = []
    for value in values:
        fingerprint = value[FINGERPRINT]
        if not isinstance(fingerprint, int):
            fingerprint = fingerprint.value()
        pairs.append((fingerprint, value[FORM]))
    return pairs


def in_graph(values: Iterable[Any], capture: Capture) -> Iterator[torch.Tensor | int]:
    """Yield what identifies the values during a capture: numbers, and scalars that each replay fills with a hash."""
    for fingerprint, _, form, *_ in values:
        yield form
        if isinstance(fingerprint, Combined):
            yield from in_graph(fingerprint.values, capture)
        elif isinstance(fingerprint, int):
            yield fingerprint
        elif isinstance(fingerprint, Pending):
            scalar = fingerprint.in_graph(capture.hashes)
            if scalar is not None:
                yield scalar


def _are_in_order(tensors: Sequence[torch.Tensor]) -> bool:
    """Return whether the memory of each holds its values in order. `map` is for speed, as results come in hundreds."""
    try:
        return are_plain(tensors) and all(map(is_contiguous, tensors)) and not any(map(is_conj, tensors))
    except RuntimeError:
        # Some sparse layouts cannot be asked.
        return False


def are_plain(tensors: Iterable[object]) -> bool:
    return _PLAIN.issuperset(map(type, tensors))


class Fingerprints:
    def __init__(self, log: EventLog, streams: Streams) -> None:
        self._log = log
        self._streams = streams
        self.postponed = PostponedFingerprints(streams)
        self._forms: dict[tuple[Any, ...], Form] = {}
        self._hashers: dict[torch.device, Hasher] = {}
        # A portable recording hashes CPU tensors as a device would, so that it can be compared with one from there.
        is_portable = isinstance(log.plan.kind, RecordRun) and log.plan.kind.portable
        self._hashes_on_host = not is_portable
        self.pending_collectives: PendingCollectives | None = None
        self.unawaited = Unawaited(log)

    def of(self, tensor: torch.Tensor) -> Any:
        return self.of_all((tensor,))[0]

    def of_all(self, tensors: Sequence[Any], lone: Work | None = None) -> list[Any]:
        """Return the value of each tensor. A permuted tensor is hashed in the order of its memory.

        `lone` is the work of the lone op whose tensors these are. The spans of dense ones are then added to it.
        """
        if collectives := self.pending_collectives:
            collectives.before_read(tensors)
        if not self._streams.may_race:
            return self._of_ready(tensors, lone)
        with self._streams.looking(tensors):
            values = self._of_ready(tensors)
        if self._streams.delayed:
            self._put_off_delayed_copies(tensors, values)
        return values

    def _put_off_delayed_copies(self, tensors: Sequence[Any], values: list[Any]) -> None:
        """Have each tensor that a delayed copy to the host fills hashed later, since waiting would end the delay."""
        for index, tensor in enumerate(tensors):
            if tensor is None:
                continue
            if postponed := self.postponed.put_off(tensor, self._fingerprint_now):
                values[index] = _with_fingerprint(values[index], postponed)

    def _fingerprint_now(self, tensor: torch.Tensor) -> int:
        [(fingerprint, _)] = settled(self._of_ready((tensor,)))
        return fingerprint

    def _of_ready(self, tensors: Sequence[Any], lone: Work | None = None) -> list[Any]:
        """Like `of_all`, for tensors that no other stream is writing. This runs for every op, so it is in one piece."""
        values: list[Any] = []
        # These are the tensors on a device, their hashes, and the address and the size of each.
        on_device: list[torch.Tensor] = []
        hashes: list[Pending] = []
        extents: list[int] = []
        forms = self._forms
        hashes_on_host = self._hashes_on_host
        for tensor in tensors:
            if type(tensor) in _PLAIN:
                try:
                    pointer = data_ptr(tensor)
                    offset = tensor.storage_offset()
                    strides = None if is_contiguous(tensor) else tensor.stride()
                    key = (tensor.dtype, tensor.shape, strides)
                    form, size, itemsize, is_dense = forms.get(key) or self._add_form(key)
                except RuntimeError:
                    # A sparse tensor, for one, has no address.
                    is_dense = False
                # A storage that was freed, as sharded training does, has address zero.
                if is_dense and pointer != offset * itemsize:
                    storage = storage_id(tensor)
                    if hashes_on_host and tensor.is_cpu:
                        fingerprint = xxh3_64_intdigest(_MEMORY[pointer : pointer + size])
                        values.append((fingerprint, storage, form, offset))
                        continue
                    # The hash is queued below, so that the tensors share a launch.
                    pending = Pending()
                    values.append((pending, storage, form, offset))
                    on_device.append(tensor)
                    hashes.append(pending)
                    extents += (pointer, size)
                    if lone and hashes_on_host:
                        start = offset * itemsize
                        lone.spans.append((storage, start, start + size, 0, 0))
                    continue
            if tensor is None:
                values.append(_UNSEEN)
            else:
                values.append(self._of_unusual(tensor))
        if not on_device:
            return values
        hasher = self._shared_hasher(on_device, lone)
        if hasher and hasher.uses_kernel:
            hasher.launch(extents, hashes)
            return values
        queued = dict(zip(hashes, map(self._queue_hash, on_device), strict=True))
        return [_with_fingerprint(value, queued.get(value[FINGERPRINT], value[FINGERPRINT])) for value in values]

    def at_rest(self, tensors: Sequence[Any], result: bool = False) -> Sequence[Any]:
        """Return `tensors` with None for each that a collective is filling, or whose memory is gone.

        This is for tensors that the program only holds at this point, and does not read.
        """
        tensors = without_reclaimed(tensors)
        if self.unawaited.fillings and (result or not self._streams.tracks):
            tensors = [None if tensor is None or self.unawaited.is_filling(tensor) else tensor for tensor in tensors]
        if collectives := self.pending_collectives:
            return [None if tensor is None or collectives.is_filling(tensor, result) else tensor for tensor in tensors]
        if result or self._streams.tracks:
            return tensors
        return [
            tensor if type(tensor) in PLAIN or not tensor_parts.is_unawaited(tensor) else None for tensor in tensors
        ]

    def in_order(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """Like `of_all`, but equal elements give equal values in any memory layout."""
        values = self.of_all(tensors)
        if _are_in_order(tensors):
            return values
        for index, tensor in enumerate(tensors):
            is_strided = type(tensor) in PLAIN and tensor.layout is torch.strided and not tensor.is_nested
            if not is_strided:
                continue
            is_in_order = tensor.is_contiguous() and not tensor.is_conj()
            was_read = values[index][FINGERPRINT]
            if was_read and not is_in_order:
                values[index] = self._of_ordered_copy(tensor, values[index])
        return values

    def _of_ordered_copy(self, tensor: torch.Tensor, value: Any) -> Any:
        """Return the value of a contiguous copy of `tensor`, with the storage of the tensor's own `value`."""
        if isinstance(value[FINGERPRINT], PostponedFingerprint):
            # The copy cannot be put off, so this waits for the data.
            value[FINGERPRINT].value()
        with internals.plain_torch(), self._streams.looking((tensor,)):
            copy = tensor_parts.unwrap(tensor).detach().resolve_conj().contiguous()
            fingerprint, _, form, _ = self.of(copy)
        return fingerprint, value[STORAGE], form, 0

    def form(self, tensor: torch.Tensor) -> int:
        """Return the number of the form that a contiguous tensor of this dtype and shape has."""
        key = (tensor.dtype, tensor.shape, None)
        number, _, _, _ = self._forms.get(key) or self._add_form(key)
        return number

    def devices(self) -> list[torch.device]:
        """Return the accelerators that tensors were seen on."""
        return [device for device in list(self._hashers) if device.type != "cpu"]

    def forked(self) -> None:
        """Forget the parent's devices, which a child may not touch."""
        self._hashers = {}
        self.postponed = PostponedFingerprints(self._streams)

    def prepare(self, device: torch.device) -> None:
        """Get ready to hash on this device, which cannot be done during a capture."""
        self._hasher(device)

    def of_replay(self, capture: Capture) -> Callable[[list[Any]], list[Any]]:
        """Return a function that turns captured values into those of the replay that has just been queued."""
        copies = self._hasher(capture.device).keep(capture.hashes)
        return partial(_replayed, copies)

    def _shared_hasher(self, tensors: list[torch.Tensor], lone: Work | None) -> Hasher | None:
        """Return the hasher with which these tensors can share launches, which cost more than the work."""
        # A lone op has one device, and a default stream cannot be captured.
        if lone and lone.stream.is_default and self._hashes_on_host:
            return self._hashers.get(lone.stream.device) or self._hasher(lone.stream.device)
        devices = list(map(_device_of, tensors))
        if devices.count(devices[0]) < len(devices) or internals.capturing():
            return None
        return self._hasher(devices[0])

    def _queue_hash(self, tensor: torch.Tensor) -> Any:
        """Start hashing one tensor on its device."""
        if internals.capturing():
            return self._hash_in_capture(tensor)
        return self._hasher(tensor.device).submit(tensor)

    def _hash_in_capture(self, tensor: torch.Tensor) -> Any:
        capture = self._streams.capture
        if tensor.is_cpu:
            return self._hasher(tensor.device).submit(tensor).value()
        if capture is None or tensor.device != capture.device:
            return 0
        capture.claim(tensor)
        return self._hasher(capture.device).submit(tensor, capture.hashes)

    def _hasher(self, device: torch.device) -> Hasher:
        hasher = self._hashers.get(device)
        if hasher is None:
            with internals.plain_torch(), internals.modes_off():
                hasher = Hasher(device, lambda text: self._log.note_once(Remark(text=text)))
            # Another thread may have come first.
            hasher = self._hashers.setdefault(device, hasher)
            self._defer_events()
        return hasher

    def _defer_events(self) -> None:
        """Make the log keep its events until their hashes have been fetched from the device."""
        writer = self._log.writer
        writer.batch = DEVICE_BATCH
        writer.postpone = postponed
        # A flush fetches hashes, and so waits for the device.
        writer.must_wait = lambda: not self._streams.may_wait()

    def _of_unusual(self, tensor: torch.Tensor) -> Any:
        """Return the value of any tensor that is not plain and dense, such as a sparse, sliced or empty one."""
        if torch.nn.parameter.is_lazy(tensor) or internals.is_fake(tensor):
            return _UNSEEN
        with internals.plain_torch():
            inner = tensor_parts.unwrap(tensor)
            if inner is not tensor:
                return self.of(inner)
            parts = tensor_parts.parts(tensor)
            if parts is not None:
                return self._of_parts(tensor, parts)
            if tensor.is_meta or tensor.numel() == 0:
                return 0, NO_STORAGE, self.form(tensor), 0
            has_own_dispatch = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
            if has_own_dispatch and tensor.is_cpu:
                self._log.note_once(NotCompared(text=f"tensors of the class {type(tensor).__name__}"))
                return 0, NO_STORAGE, self.form(tensor), 0

            storage = storage_id(tensor)
            form = self.form(tensor)
            offset = tensor.storage_offset()
            if has_own_dispatch:
                fingerprint = self._queue_hash(tensor.detach().contiguous())
                return fingerprint, storage, form, offset
            is_freed = data_ptr(tensor) == offset * tensor.element_size()
            if is_freed:
                return 0, storage, form, offset
            self._streams.claim(tensor)
            copy = without_repeats(tensor.as_subclass(torch.Tensor).detach()).contiguous()
            return self.of(copy)[FINGERPRINT], storage, form, offset

    def _of_parts(self, tensor: torch.Tensor, parts: Iterable[torch.Tensor]) -> Any:
        """Return the value of a tensor that is made of others. It has the storage of the first."""
        values = [self.of(part) for part in parts]
        storage = values[0][STORAGE] if values else NO_STORAGE
        form = 0 if tensor.is_nested else self.form(tensor)
        return Combined(values), storage, form, 0

    def _add_form(self, key: tuple[Any, ...]) -> Form:
        dtype, shape, strides = key
        name = dtype_and_shape(dtype, shape)
        number = xxh32_intdigest(f"{name}{strides}".encode())
        self._log.note(FormLabel(form=number, label=name))
        form = number, shape.numel() * dtype.itemsize, dtype.itemsize, _is_dense(dtype, shape, strides)
        self._forms[key] = form
        return form


def _is_dense(dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...] | None) -> bool:
    """Return whether a tensor's values are just one stretch of memory. A contiguous one has None for `strides`."""
    is_quantized = str(dtype).startswith(("torch.qint", "torch.quint"))
    if is_quantized or shape.numel() == 0:
        return False
    if strides is None:
        return True
    expected_stride = 1
    for stride, length in sorted(zip(strides, shape, strict=False)):
        if length != 1 and stride != expected_stride:
            return False
        expected_stride *= length
    return True


def _with_fingerprint(value: Any, fingerprint: object) -> Any:
    return fingerprint, *value[STORAGE:]


def _replayed(copies: Any, values: list[Any]) -> list[Any]:
    """Return captured values with the hashes of one replay, which `copies` holds."""
    replayed_values = []
    for value in values:
        fingerprint = value[FINGERPRINT]
        if isinstance(fingerprint, Combined):
            fingerprint = Combined(_replayed(copies, fingerprint.values))
        elif isinstance(fingerprint, Pending):
            fingerprint = fingerprint.replayed(copies)
        replayed_values.append(_with_fingerprint(value, fingerprint))
    return replayed_values
