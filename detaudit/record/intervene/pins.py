"""Holds origins fixed by pinning: the first value seen at a held place replaces all later ones.

Values go into the round's store under a key that is the same in every run. An op's outputs are keyed by its inputs. A
value whose inputs cannot be seen, such as one that outside code wrote, is keyed by its turn: how often its site has
been reached. If a later value under the same key differs, the difference is measured and the first is put back.
"""

import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from detaudit.record import internals
from detaudit.record.device.streams import Streams
from detaudit.record.frames import arguments_of, task_of
from detaudit.record.intervene.captured_pins import CapturedPin
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.identity import current_rank
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.thread_state import Scope
from detaudit.record.values.fingerprints import Fingerprints, digest, in_graph, settled, without_repeats
from detaudit.record.values.sizes import measure, on_host
from detaudit.record.values.store import Store
from detaudit.trace.notes import Pinned
from detaudit.trace.plan import OUTPUTS


class CapturedKey(NamedTuple):
    """A key made during a CUDA graph capture, when the inputs have no values yet. Each replay fills `hashes`."""

    number: int
    hashes: list[torch.Tensor]


Key = int | CapturedKey


class Pins:
    def __init__(self, log: EventLog, fingerprints: Fingerprints, store: Store, streams: Streams) -> None:
        self._log, self._fingerprints, self._store, self._streams = log, fingerprints, store, streams
        self._counts: Counter[tuple[object, ...]] = Counter()
        self._measured: Counter[LoggedSite] = Counter()

    def key_for_inputs(self, site: LoggedSite, constants: int, inputs: list[Any]) -> Key:
        """Return the key of an op's outputs. Only equal inputs share one, so no pin hides an earlier difference."""
        if captured := self._captured_key(site, OUTPUTS, constants, inputs):
            return captured
        values, turn = settled(inputs), 0
        if not site.pooled and not all(fingerprint for fingerprint, _ in values):
            # Inputs that cannot be read are not known to be equal.
            turn = self._counts[site.key, OUTPUTS] = self._counts[site.key, OUTPUTS] + 1
        return digest(self._owner(site), site.op, constants, values, turn and (site.key, turn))

    def key_for_turn(self, site: LoggedSite, slot: int, scope: Scope, inputs: Sequence[Any] = ()) -> Key:
        """Return the key of a value with unseen inputs: the nth visit here, with equal inputs to the code around it."""
        if captured := self._captured_key(site, slot, 0, [*scope.inputs, *inputs]):
            return captured
        self._counts[site.key, slot] += 1
        if site.pooled and (scope.inputs or inputs):
            return digest(self._owner(site), site.key, slot, settled([*scope.inputs, *inputs]))
        if site.pooled and (data := self._data_of_task()):
            self._counts[site.key, slot, data] += 1
            return digest(self._log.identity.key(), site.key, slot, self._counts[site.key, slot, data], data)
        turn = self._counts[site.key, slot]
        return digest(self._log.identity.key(), site.key, slot, turn, settled([*scope.inputs, *inputs]))

    def _data_of_task(self) -> int | None:
        """Hash the tensors that a pool's task was given. Tasks start in any order, so a turn cannot tell them apart."""
        task = task_of(sys._getframe())
        tensors = [each for each in arguments_of(task) if isinstance(each, torch.Tensor)] if task else []
        if not tensors:
            return None
        with self._streams.looking(tensors):
            return digest(settled(self._fingerprints.in_order(tensors)))

    def _captured_key(self, site: LoggedSite, slot: int, constants: int, inputs: list[Any]) -> CapturedKey | None:
        if not (capture := self._streams.capturing()):
            return None
        self._counts[site.key, slot] += 1
        with internals.plain_torch():
            parts = list(in_graph(inputs, capture))
        numbers = [part for part in parts if isinstance(part, int)]
        number = digest(self._log.identity.key(), site.key, slot, self._counts[site.key, slot], constants, numbers)
        return CapturedKey(number, [part for part in parts if not isinstance(part, int)])

    def _owner(self, site: LoggedSite) -> object:
        """Return whose pin this is. Any of a pool's workers may get a task, so they share the pins of their rank."""
        return current_rank() if site.pooled else self._log.identity.key()

    def in_place(self, site: LoggedSite, scope: Scope, tensors: Sequence[torch.Tensor]) -> None:
        """Pin the held ones among values that code outside torch has written."""
        for slot in site.slots:
            if 0 <= slot < len(tensors):
                self.pin(site, self.key_for_turn(site, slot, scope), [tensors[slot]], replace=False)

    def pin(
        self, site: LoggedSite, key: Key, tensors: Sequence[torch.Tensor], *, replace: bool
    ) -> dict[int, torch.Tensor] | None:
        """Pin `tensors`. Return None if nothing differed, or else the replacements by the id of what they replace.

        A tensor is overwritten in place where that is possible, unless `replace` is set, and then needs no replacement.
        """
        if isinstance(key, CapturedKey):
            self._pin_in_graph(site, key, [tensor for tensor in tensors if self._streams.is_on_device(tensor)])
            key, tensors = key.number, [tensor for tensor in tensors if tensor.is_cpu]
        with self._streams.looking(tensors):
            return self._pin(site, key, tensors, replace)

    def _pin_in_graph(self, site: LoggedSite, key: CapturedKey, tensors: list[torch.Tensor]) -> None:
        capture, backend = self._streams.capture, self._streams.backend
        dense = [internals.unwrap(tensor) for tensor in tensors if internals.parts(tensor) is None]
        if capture and backend and dense:
            pin = CapturedPin(capture, key.number, self._store, partial(self._measure, site))
            with internals.plain_torch():
                for tensor, value in zip(dense, pin.capture(backend, key.hashes, dense), strict=True):
                    _overwrite(tensor, value)

    def _pin(
        self, site: LoggedSite, key: int, tensors: Sequence[torch.Tensor], replace: bool
    ) -> dict[int, torch.Tensor] | None:
        fingerprints = [list(pair) for pair in settled(self._fingerprints.in_order(tensors))]
        first = self._store.get(key)
        if first is None or len(first[0]) != len(tensors):
            self._store.put(key, (fingerprints, [_stored(tensor) for tensor in tensors]))
            return None
        if first[0] == fingerprints:
            return None
        replacements = {}
        for tensor, now, before, value in zip(tensors, fingerprints, *first, strict=True):
            if now == before:
                continue
            self._measure(site, value, tensor)
            with internals.plain_torch():
                if replace or value.shape != tensor.shape or tensor.layout is not torch.strided:
                    replacements[id(tensor)] = value.to(tensor.device, copy=True)
                else:
                    _overwrite(internals.unwrap(tensor), value)
        return replacements

    def _measure(self, site: LoggedSite, first: torch.Tensor, now: torch.Tensor) -> None:
        self._measured[site] += 1
        if self._measured[site] <= 2:
            size, _ = measure(on_host(first), on_host(now))
            self._log.note(Pinned(site=site, step=self._log.step, size=size, sure=site.pin))


def _stored(tensor: torch.Tensor) -> torch.Tensor:
    sparse = tensor.layout is not torch.strided and not tensor.is_nested and not tensor.is_mkldnn
    return tensor.detach().to("cpu", copy=True) if sparse else on_host(tensor)


def _overwrite(tensor: torch.Tensor, value: torch.Tensor) -> None:
    # Writing through `.data` keeps autograd from seeing a saved tensor change.
    with torch.inference_mode(tensor.is_inference()):
        target = without_repeats(tensor.data)
        target.copy_(value[tuple(slice(0, length) for length in target.shape)])
    torch.clear_autocast_cache()
