"""Turns tensors into the values that a trace holds.

A value is a tuple of the fingerprint (a 64-bit hash), the storage's id, the form and the offset in the storage. The
form is a number that stands for dtype, shape and strides. A fingerprint of 0 means that the tensor could not be read.

A CPU tensor is hashed at once. On a device the hash is only queued, so the fingerprint is then an object whose
`value()` waits for it. `settled` turns those into numbers.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from xxhash import xxh3_64_intdigest, xxh32_intdigest

from detaudit.record import internals
from detaudit.record.device.capture import Capture
from detaudit.record.device.landings import Landing, Landings
from detaudit.record.device.streams import Streams
from detaudit.record.device.unawaited import Unawaited
from detaudit.record.internals import PLAIN, data_ptr, is_conj, is_contiguous, storage_id
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.values.hashing.device import Hasher, Pending
from detaudit.record.values.hashing.postponed import postponed
from detaudit.record.values.reclaimed import without_reclaimed
from detaudit.tensors import label
from detaudit.trace.notes import FormLabel, NotCompared, Remark
from detaudit.trace.plan import RecordRun

# Slicing one view of the whole address space is several times faster than making a buffer for each tensor.
_MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(0))
# Each flush of the trace waits for the device, so more events go into one.
DEVICE_BATCH = 8192
UNSEEN = (0, 0, 0, 0)
_PLAIN = frozenset(PLAIN)


# A form's facts are its number, its size in bytes, that of one element, and whether its elements fill one stretch of
# memory. This is a plain tuple, since a named one is slower to unpack.
Form = tuple[int, int, int, bool]


class Awaited(Protocol):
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
    return [(value[0] if isinstance(value[0], int) else value[0].value(), value[2]) for value in values]


def in_graph(values: Iterable[Any], capture: Capture) -> Iterator[torch.Tensor | int]:
    """Yield what identifies the values during a capture: numbers, and scalars that each replay fills with a hash."""
    for fingerprint, _, form, *_ in values:
        yield form
        if isinstance(fingerprint, Combined):
            yield from in_graph(fingerprint.values, capture)
        elif isinstance(fingerprint, int):
            yield fingerprint
        elif isinstance(fingerprint, Pending) and (scalar := fingerprint.in_graph(capture.hashes)) is not None:
            yield scalar


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of an expanded tensor that has each element only once."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]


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
        self._log, self._streams = log, streams
        self.landings = Landings(streams)
        self._forms: dict[tuple[Any, ...], Form] = {}
        self._hashers: dict[torch.device, Hasher] = {}
        # A portable recording hashes CPU tensors as a device would, so that it can be compared with one from there.
        self._on_host = not (isinstance(log.plan.kind, RecordRun) and log.plan.kind.portable)
        self.awaited: Awaited | None = None
        self.unawaited = Unawaited(log)

    def of(self, tensor: torch.Tensor) -> Any:
        return self.of_all((tensor,))[0]

    def of_all(self, tensors: Sequence[Any]) -> list[Any]:
        """Return the value of each tensor. A permuted tensor is hashed in the order of its memory."""
        if awaited := self.awaited:
            awaited.before_read(tensors)
        if not self._streams.several:
            return self._of_ready(tensors)
        with self._streams.looking(tensors):
            values = self._of_ready(tensors)
        if self._streams.delayed:
            for index, tensor in enumerate(tensors):
                # Waiting for a delayed copy to the host would end the delay, so such a tensor is hashed later.
                if tensor is not None and (landing := self.landings.put_off(tensor, self._settled)):
                    values[index] = landing, *values[index][1:]
        return values

    def _settled(self, tensor: torch.Tensor) -> int:
        return settled(self._of_ready((tensor,)))[0][0]

    def _of_ready(self, tensors: Sequence[Any]) -> list[Any]:
        """Like `of_all`, for tensors that no other stream is writing."""
        values: list[Any] = []
        on_device: list[int] = []
        forms, on_host = self._forms, self._on_host
        for tensor in tensors:
            if type(tensor) in _PLAIN:
                try:
                    pointer, offset = data_ptr(tensor), tensor.storage_offset()
                    key = (tensor.dtype, tensor.shape, None if is_contiguous(tensor) else tensor.stride())
                    number, size, itemsize, dense = forms.get(key) or self._add_form(key)
                except RuntimeError:
                    dense = False
                # A storage that was freed, as sharded training does, has address zero.
                if dense and pointer != offset * itemsize:
                    if on_host and tensor.is_cpu:
                        hashed = xxh3_64_intdigest(_MEMORY[pointer : pointer + size])
                        values.append((hashed, storage_id(tensor), number, offset))
                    else:
                        on_device.append(len(values))
                        values.append((storage_id(tensor), number, offset))
                    continue
            values.append(UNSEEN if tensor is None else self._unusual(tensor))
        if on_device:
            for index, hashed in zip(on_device, self._on_device([tensors[i] for i in on_device]), strict=True):
                values[index] = (hashed, *values[index])
        return values

    def at_rest(self, tensors: Sequence[Any], result: bool = False) -> Sequence[Any]:
        """Return `tensors` with None for each that a collective is filling, or whose memory is gone.

        This is for tensors that the program only holds at this point, and does not read.
        """
        tensors = without_reclaimed(tensors)
        if self.unawaited.fillings and (result or not self._streams.tracks):
            tensors = [None if each is None or self.unawaited.is_filling(each) else each for each in tensors]
        if awaited := self.awaited:
            return [None if each is None or awaited.is_filling(each, result) else each for each in tensors]
        if result or self._streams.tracks:
            return tensors
        return [each if type(each) in PLAIN or not internals.is_unawaited(each) else None for each in tensors]

    def in_order(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """Like `of_all`, but equal elements give equal values in any memory layout."""
        values = self.of_all(tensors)
        if _are_in_order(tensors):
            return values
        for index, tensor in enumerate(tensors):
            dense = type(tensor) in PLAIN and tensor.layout is torch.strided and not tensor.is_nested
            if dense and (not tensor.is_contiguous() or tensor.is_conj()) and values[index][0]:
                if isinstance(values[index][0], Landing):
                    # The copy below cannot be put off, so this waits for the data.
                    values[index][0].value()
                with internals.plain_torch(), self._streams.looking((tensor,)):
                    fingerprint, _, form, _ = self.of(internals.unwrap(tensor).detach().resolve_conj().contiguous())
                values[index] = fingerprint, values[index][1], form, 0
        return values

    def form(self, tensor: torch.Tensor) -> int:
        key = (tensor.dtype, tensor.shape, None)
        return (self._forms.get(key) or self._add_form(key))[0]

    def devices(self) -> list[torch.device]:
        """Return the accelerators that tensors were seen on."""
        return [device for device in list(self._hashers) if device.type != "cpu"]

    def forked(self) -> None:
        """Forget the parent's devices, which a child may not touch."""
        self._hashers, self.landings = {}, Landings(self._streams)

    def prepare(self, device: torch.device) -> None:
        """Get ready to hash on this device, which cannot be done during a capture."""
        self._hasher(device)

    def of_replay(self, capture: Capture) -> Callable[[list[Any]], list[Any]]:
        """Return a function that turns captured values into those of the replay that has just been queued."""
        return partial(_replayed, self._hasher(capture.device).keep(capture.hashes))

    def _on_device(self, tensors: list[torch.Tensor]) -> list[Any]:
        """Start hashing tensors on their devices. Those of one device share launches, which cost more than the work."""
        if internals.capturing():
            return [self._captured(tensor) for tensor in tensors]
        devices = [tensor.device for tensor in tensors]
        if devices.count(devices[0]) == len(devices):
            return self._hasher(devices[0]).submit_many(tensors)
        return [self._hasher(device).submit(tensor) for device, tensor in zip(devices, tensors, strict=True)]

    def _captured(self, tensor: torch.Tensor) -> Any:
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
            self._log.writer.batch, self._log.writer.deferred = DEVICE_BATCH, True
            self._log.postponed = postponed
            # A flush fetches hashes, and so waits for the device.
            self._log.writer.must_wait = lambda: not self._streams.may_wait()
        return hasher

    def _unusual(self, tensor: torch.Tensor) -> Any:
        """Return the value of any tensor that is not plain and dense, such as a sparse, sliced or empty one."""
        if torch.nn.parameter.is_lazy(tensor) or internals.is_fake(tensor):
            return UNSEEN
        with internals.plain_torch():
            inner = internals.unwrap(tensor)
            if inner is not tensor:
                return self.of(inner)
            if (parts := internals.parts(tensor)) is not None:
                values = [self.of(part) for part in parts]
                shaped = 0 if tensor.is_nested else self.form(tensor)
                return Combined(values), values[0][1] if values else 0, shaped, 0
            if tensor.is_meta or tensor.numel() == 0:
                return 0, 0, self.form(tensor), 0
            wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
            if wrapper and tensor.is_cpu:
                self._log.note_once(NotCompared(text=f"tensors of the class {type(tensor).__name__}"))
                return 0, 0, self.form(tensor), 0
            place = storage_id(tensor), self.form(tensor), tensor.storage_offset()
            if wrapper:
                return *self._on_device([tensor.detach().contiguous()]), *place
            if data_ptr(tensor) == tensor.storage_offset() * tensor.element_size():
                return 0, *place
            self._streams.claim(tensor)
            return self.of(without_repeats(tensor.as_subclass(torch.Tensor).detach()).contiguous())[0], *place

    def _add_form(self, key: tuple[Any, ...]) -> Form:
        dtype, shape, strides = key
        expected, dense = 1, shape.numel() > 0 and not str(dtype).startswith(("torch.qint", "torch.quint"))
        for stride, length in sorted(zip(strides or (), shape, strict=False)):
            dense = dense and (length == 1 or stride == expected)
            expected *= length
        name = label(dtype, shape)
        number = xxh32_intdigest(f"{name}{strides}".encode())
        self._log.note(FormLabel(form=number, label=name))
        form = self._forms[key] = number, shape.numel() * dtype.itemsize, dtype.itemsize, dense
        return form


def _replayed(copies: Any, values: list[Any]) -> list[Any]:
    def replayed(fingerprint: object) -> object:
        if isinstance(fingerprint, Combined):
            return Combined(_replayed(copies, fingerprint.values))
        return fingerprint.replayed(copies) if isinstance(fingerprint, Pending) else fingerprint

    return [(replayed(value[0]), *value[1:]) for value in values]
