"""Shows that an origin changes a result by itself, within a run that holds it.

A *shadow* has the values that the run's tensors would have if that one origin were let go. It begins at the origin's
places. Each op that reads a tensor with other values in the shadow is then run on those values too, beside the real
call. If the shadow comes to a result, the auditor is told. The program never sees a shadow.

Where a shadow cannot be carried on, as through an extension, it is dropped. That costs only a launch, since the search
then lets the origin go for real.
"""

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from detaudit.record import internals
from detaudit.record.device.streams import Streams
from detaudit.record.intervene.provoke import RepeatableCall
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.random.torch_generators import generator_of
from detaudit.record.signatures import Signature
from detaudit.record.values.expanded import copy_without_repeats
from detaudit.record.values.host import is_plain_and_strided, same_bits
from detaudit.record.values.stored import StoredTensor
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.notes import Reached
from detaudit.trace.sites import Place

# All shadows of a process end once they have taken this long, or need this much memory.
MOST_SECONDS = 10.0
MOST_BYTES = 1 << 30
# The shadow of a number from Python is this multiple of it.
_OTHER_SCALE = 1.0625
Tensors = list[torch.Tensor]


class _Twin(NamedTuple):
    """The bytes of one storage: as they are in the shadow, and as they really were when that was worked out."""

    shadow: torch.Tensor
    real: torch.Tensor


class _Shadow:
    """The storages that one origin would have changed."""

    def __init__(self, number: int, places: frozenset[Place]) -> None:
        self.number = number
        self.places = places
        # Torch keeps a storage's Python object for as long as the storage lives.
        self._twins: weakref.WeakKeyDictionary[torch.UntypedStorage, _Twin] = weakref.WeakKeyDictionary()
        # These storages hold a model's output that differs in the shadow.
        self.outputs: weakref.WeakKeyDictionary[torch.UntypedStorage, LoggedSite] = weakref.WeakKeyDictionary()

    @property
    def size(self) -> int:
        return sum(2 * twin.real.nbytes for twin in self._twins.values())

    def differing(self, tensors: Sequence[torch.Tensor]) -> Tensors:
        """Return those of the tensors that have other values in the shadow."""
        return [tensor for tensor in self.twinned(tensors) if not same_bits(tensor, self.values_of(tensor))]

    def twinned(self, tensors: Sequence[torch.Tensor]) -> Tensors:
        """Return those of the tensors whose storage has other values in the shadow, if only in another part."""
        for tensor in tensors:
            self._forget_if_written_unseen(tensor.untyped_storage())
        return [tensor for tensor in tensors if tensor.untyped_storage() in self._twins]

    def _forget_if_written_unseen(self, storage: torch.UntypedStorage) -> None:
        twin = self._twins.get(storage)
        if twin is not None and not torch.equal(twin.real, _bytes_of(storage)):
            del self._twins[storage]

    def values_of(self, tensor: torch.Tensor) -> torch.Tensor:
        twin = self._twins.get(tensor.untyped_storage())
        return tensor if twin is None else _laid_over(twin.shadow, like=tensor)

    def write(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """Give a tensor that has just been written these values in the shadow."""
        storage = tensor.untyped_storage()
        fits = values.shape == tensor.shape and values.dtype == tensor.dtype
        if not fits:
            values = tensor
        twin = self._twins.pop(storage, None)
        if twin is None and same_bits(tensor, values):
            return
        real = _bytes_of(storage).clone()
        shadow = twin.shadow if twin and twin.shadow.shape == real.shape else real.clone()
        copy_without_repeats(_laid_over(shadow, like=tensor), values)
        if not torch.equal(shadow, real):
            self._twins[storage] = _Twin(shadow, real)


@dataclass
class ShadowCall:
    """What one op does in one shadow."""

    shadow: _Shadow
    # This is None if the op gives the real outputs, as far as is known.
    outputs: Tensors | None = None
    # The shadow gets the outputs that the op has made itself, before they are pinned.
    takes_unpinned: bool = False


class Shadows:
    """Keeps a shadow for each group of places in `Plan.followed`, until it has come to a result."""

    def __init__(self, log: EventLog, streams: Streams) -> None:
        self._log = log
        self._streams = streams
        self._shadows = [_Shadow(number, places) for number, places in enumerate(log.plan.followed)]
        self._seconds_left = MOST_SECONDS
        self._drawing_threads: set[object] = set()

    def before_op(
        self, op: Signature, site: LoggedSite, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[ShadowCall]:
        """Run an op in the shadows. That must come first, since the real call may change its arguments."""
        calls: list[ShadowCall] = []
        if op.draws(args, kwargs):
            self._drawing_threads.add(self._log.thread().root)
        read, _ = op.read(args, kwargs)
        written = op.written_by(args, kwargs)
        if not self._can_follow(site, [*read, *written]):
            return calls
        with self._working():
            for shadow in list(self._shadows):
                differing = shadow.differing(read)
                overwritten = shadow.twinned(written)
                self._note_uses(shadow, differing)
                if differing or site.place in shadow.places:
                    calls.append(self._call(shadow, op, site, args, kwargs, has_other_inputs=bool(differing)))
                elif overwritten:
                    calls.append(ShadowCall(shadow))
        return calls

    def _call(
        self,
        shadow: _Shadow,
        op: Signature,
        site: LoggedSite,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        has_other_inputs: bool,
    ) -> ShadowCall:
        # Only ATen's ops are sure to have no side effects.
        can_run_again = op.builtin and not op.opaque
        if not can_run_again or (site.pin and not has_other_inputs):
            return ShadowCall(shadow, takes_unpinned=site.pin)
        is_origin = site.place in shadow.places and not site.pin
        draws = op.draws(args, kwargs)
        # Among several numbers, the one that differs is not known.
        numbers = [value for value in (*args, *kwargs.values()) if not isinstance(value, torch.Tensor | None)]
        has_other_number = is_origin and not draws and len(numbers) == 1

        def in_shadow(value: object) -> object:
            if isinstance(value, torch.Tensor):
                return shadow.values_of(value)
            if isinstance(value, float) and has_other_number:
                return value * _OTHER_SCALE
            return value

        call = RepeatableCall(op, _mapped(in_shadow, args), _mapped(in_shadow, kwargs))
        if not draws:
            return ShadowCall(shadow, _outputs_of(call))
        # The generator is borrowed for a moment, in which no other thread may draw.
        if len(self._drawing_threads) > 1:
            return ShadowCall(shadow)
        generator = generator_of(args, kwargs)
        state = generator.get_state()
        try:
            if is_origin:
                generator.manual_seed(self._log.writer.count)
            return ShadowCall(shadow, _outputs_of(call))
        finally:
            generator.set_state(state)

    def before_pin(self, calls: list[ShadowCall], made: Tensors) -> None:
        if all(map(is_plain_and_strided, made)):
            with self._working():
                for call in calls:
                    if call.takes_unpinned:
                        call.outputs = [tensor.clone() for tensor in made]

    def after_op(self, calls: list[ShadowCall], made: Tensors) -> None:
        if not all(map(is_plain_and_strided, made)):
            return
        with self._working():
            for call in calls:
                for tensor, values in zip(made, call.outputs or made, strict=False):
                    call.shadow.write(tensor, values)
            if sum(shadow.size for shadow in self._shadows) > MOST_BYTES:
                self._shadows.clear()

    def entry(self, site: LoggedSite, tensor: torch.Tensor, other: StoredTensor) -> None:
        """Begin a shadow at a tensor that is made from Python data, with the `other` values that another run had."""
        shadows = [shadow for shadow in self._shadows if site.place in shadow.places]
        if not shadows or not self._can_follow(site, [tensor]):
            return
        with self._working():
            for shadow in shadows:
                shadow.write(tensor, other.load().to(tensor.device))

    def result(self, site: LoggedSite, tensors: Sequence[torch.Tensor]) -> None:
        """Tell the auditor of each shadow in which this result differs."""
        tensors = list(filter(is_plain_and_strided, tensors))
        if not self._can_follow(site, tensors):
            return
        with self._working():
            for shadow in list(self._shadows):
                if differing := shadow.differing(tensors):
                    self._note_uses(shadow, differing)
                    self._note_result(shadow, site, differing)

    def _note_result(self, shadow: _Shadow, site: LoggedSite, differing: Tensors) -> None:
        spellings = _spellings(differing[0]) if site.op == Role.READ and not site.incidental else ()
        self._log.note_once(Reached(site=site, followed=shadow.number, spellings=spellings))
        if not site.is_main or site.op in READ_OR_SAVED:
            return
        # A program's output or gradient may belong to a warm-up, so there the shadow goes on.
        if site.op == Role.PARAMETER or not self._log.plan.infers_steps:
            self._end(shadow)
        elif site.op == Role.OUTPUT:
            shadow.outputs.update((tensor.untyped_storage(), site) for tensor in differing)

    def _note_uses(self, shadow: _Shadow, differing: Tensors) -> None:
        for tensor in differing:
            if output := shadow.outputs.get(tensor.untyped_storage()):
                self._log.note_once(Reached(site=output, followed=shadow.number, is_used=True))
                # A library may only be trying the model out, so there the shadow goes on to the parameters.
                if output.stack and output.stack[-1].user:
                    self._end(shadow)

    def _end(self, shadow: _Shadow) -> None:
        self._shadows = [other for other in self._shadows if other is not shadow]

    def _can_follow(self, site: LoggedSite, tensors: Tensors) -> bool:
        if not self._shadows or site.pooled:
            return False
        return self._streams.may_read_values() and all(map(is_plain_and_strided, tensors))

    def forked(self) -> None:
        internals.keep_for_good(self._shadows)
        self._shadows = []

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Keep the work on shadows out of the trace, and end them all if it fails or has taken too long."""
        started = time.perf_counter()
        try:
            with self._log.thread().pause(), internals.plain_torch(), internals.syncs_allowed():
                yield
        # The device may be out of memory, or a dtype may lack an op.
        except RuntimeError:
            self._shadows = []
        self._seconds_left -= time.perf_counter() - started
        if self._seconds_left < 0:
            self._shadows = []


def _outputs_of(call: RepeatableCall) -> Tensors | None:
    try:
        return call.again()
    # The shadow's values may not fit those that the program has worked out in Python from the real ones.
    except (RuntimeError, IndexError, ValueError):
        return None


def _mapped(function: Callable[[object], object], value: Any) -> Any:
    """Return an op's arguments, with the function applied to each tensor and number in them."""
    if isinstance(value, dict):
        return {name: _mapped(function, item) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_mapped(function, item) for item in value)
    if isinstance(value, list):
        return [_mapped(function, item) for item in value]
    return function(value)


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _laid_over(memory: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Return the tensor that lies in these bytes as `like` does in its own storage."""
    tensor = torch.empty(0, dtype=like.dtype, device=like.device)
    return tensor.set_(memory.untyped_storage(), like.storage_offset(), like.shape, like.stride())


def _spellings(tensor: torch.Tensor) -> tuple[str, ...]:
    """Return the ways to print all bits of a single floating-point number."""
    if tensor.numel() != 1 or not tensor.is_floating_point():
        return ()
    number = float(tensor)
    return repr(number), number.hex()
