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

from detaudit.record import internals, tensor_parts
from detaudit.record.device.streams import Streams
from detaudit.record.frames import arguments_of, task_of
from detaudit.record.intervene.captured_pins import CapturedPin
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.identity import current_rank
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.thread_state import Scope
from detaudit.record.store import Store
from detaudit.record.values.expanded import copy_without_repeats
from detaudit.record.values.fingerprints import Fingerprints, digest, in_graph, settled
from detaudit.record.values.host import on_host
from detaudit.record.values.sizes import measure
from detaudit.record.values.stored import store_tensor
from detaudit.trace.notes import Pinned
from detaudit.trace.plan import OUTPUTS, HoldKind

# The size of a difference is measured this many times at each site.
_MEASUREMENTS_OF_A_SITE = 2


class CapturedKey(NamedTuple):
    """A key made during a CUDA graph capture, when the inputs have no values yet. Each replay fills `hashes`."""

    number: int
    hashes: list[torch.Tensor]


Key = int | CapturedKey


class Pins:
    def __init__(self, log: EventLog, fingerprints: Fingerprints, store: Store, streams: Streams) -> None:
        self._log = log
        self._fingerprints = fingerprints
        self._store = store
        self._streams = streams
        self._turns: Counter[tuple[object, ...]] = Counter()
        self._differences: Counter[LoggedSite] = Counter()

    def key_for_inputs(self, site: LoggedSite, constants: int, inputs: list[Any]) -> Key:
        """Return the key of an op's outputs. Only equal inputs share one, so no pin hides an earlier difference."""
        if captured_key := self._captured_key(site, OUTPUTS, constants, inputs):
            return captured_key
        values = settled(inputs)
        key = digest(self._owner(site), site.op, constants, values)
        if self._repeats_kept(site):
            # The first run was not pinned, so equal inputs may have given it other outputs each time.
            return digest(key, self._next_turn("repeated", key))
        all_were_read = all(fingerprint for fingerprint, _ in values)
        if all_were_read or site.pooled:
            return key
        # Inputs that cannot be read are not known to be equal, so each turn has a key of its own.
        return digest(key, site.key, self._next_turn(site.key, OUTPUTS))

    def keep(self, site: LoggedSite, constants: int, inputs: list[Any], outputs: Sequence[torch.Tensor]) -> bool:
        """Keep an op's outputs for a run that may hold it later. Return False if its inputs could not all be read."""
        values = settled(inputs)
        if not all(fingerprint for fingerprint, _ in values):
            return False
        key = digest(self._owner(site), site.op, constants, values)
        store = self._log.kept.own
        self._put(store, digest(key, self._next_turn("kept", key)), outputs)
        # The program may close files that it does not know, so none is left open.
        store.close()
        return True

    def _repeats_kept(self, site: LoggedSite) -> bool:
        return self._log.kept.repeats(HoldKind.OUTPUTS, site.place)

    def key_for_turn(self, site: LoggedSite, slot: int, scope: Scope, inputs: Sequence[Any] = ()) -> Key:
        """Return the key of a value with unseen inputs: the nth visit here, with equal inputs to the code around it."""
        seen_inputs = [*scope.inputs, *inputs]
        if captured_key := self._captured_key(site, slot, 0, seen_inputs):
            return captured_key
        turn = self._next_turn(site.key, slot)
        # A pool's tasks start in any order, so their turn cannot tell them apart. What they were given may.
        if site.pooled:
            if seen_inputs:
                return digest(self._owner(site), site.key, slot, settled(seen_inputs))
            if task := self._hash_of_task():
                turn_in_task = self._next_turn(site.key, slot, task)
                return digest(self._log.identity.key(), site.key, slot, turn_in_task, task)
        return digest(self._log.identity.key(), site.key, slot, turn, settled(seen_inputs))

    def _next_turn(self, *counted: object) -> int:
        self._turns[counted] += 1
        return self._turns[counted]

    def _hash_of_task(self) -> int | None:
        """Hash the tensors that the running task of a pool was given. Return None if there are none."""
        task = task_of(sys._getframe())
        if task is None:
            return None
        tensors = [argument for argument in arguments_of(task) if isinstance(argument, torch.Tensor)]
        if not tensors:
            return None
        with self._streams.looking(tensors):
            return digest(settled(self._fingerprints.in_order(tensors)))

    def _captured_key(self, site: LoggedSite, slot: int, constants: int, inputs: list[Any]) -> CapturedKey | None:
        capture = self._streams.capturing()
        if not capture:
            return None
        turn = self._next_turn(site.key, slot)
        with internals.plain_torch():
            parts = list(in_graph(inputs, capture))
        numbers = [part for part in parts if isinstance(part, int)]
        hashes = [part for part in parts if not isinstance(part, int)]
        number = digest(self._log.identity.key(), site.key, slot, turn, constants, numbers)
        return CapturedKey(number, hashes)

    def _owner(self, site: LoggedSite) -> object:
        """Return whose pin this is. Any of a pool's workers may get a task, so they share the pins of their rank."""
        if site.pooled:
            return current_rank()
        return self._log.identity.key()

    def in_place(self, site: LoggedSite, scope: Scope, tensors: Sequence[torch.Tensor]) -> None:
        """Pin the held ones among values that code outside torch has written."""
        for slot in site.slots:
            if 0 <= slot < len(tensors):
                key = self.key_for_turn(site, slot, scope)
                self.pin(site, key, [tensors[slot]], replace=False)

    def pin(
        self, site: LoggedSite, key: Key, tensors: Sequence[torch.Tensor], *, replace: bool
    ) -> dict[int, torch.Tensor] | None:
        """Pin `tensors`. Return None if nothing differed, or else the replacements by the id of what they replace.

        A tensor is overwritten in place where that is possible, unless `replace` is set, and then needs no replacement.
        """
        if isinstance(key, CapturedKey):
            self._pin_in_graph(site, key, [tensor for tensor in tensors if self._streams.is_on_device(tensor)])
            # A graph has no part in the tensors on the host, so those are pinned as usual.
            tensors = [tensor for tensor in tensors if tensor.is_cpu]
            key = key.number
        with self._streams.looking(tensors):
            return self._pin_now(site, key, tensors, replace)

    def _pin_in_graph(self, site: LoggedSite, key: CapturedKey, tensors: list[torch.Tensor]) -> None:
        capture = self._streams.capture
        backend = self._streams.backend
        dense = [tensor_parts.unwrap(tensor) for tensor in tensors if tensor_parts.parts(tensor) is None]
        if not (capture and backend and dense):
            return
        pin = CapturedPin(capture, key.number, self._store, partial(self._note_difference, site))
        with internals.plain_torch():
            chosen = pin.capture(backend, key.hashes, dense)
            for tensor, values in zip(dense, chosen, strict=True):
                _overwrite(tensor, values)

    def _pin_now(
        self, site: LoggedSite, key: int, tensors: Sequence[torch.Tensor], replace: bool
    ) -> dict[int, torch.Tensor] | None:
        repeats_kept = self._repeats_kept(site)
        store = self._log.kept.first if repeats_kept else self._store
        stored = store.get(key)
        first_fingerprints, first_tensors = stored or ([], [])
        if stored is None or len(first_fingerprints) != len(tensors):
            if not repeats_kept:
                self._put(store, key, tensors)
            return None
        fingerprints = settled(self._fingerprints.in_order(tensors))
        if first_fingerprints == fingerprints:
            return None
        replacements = {}
        for index, tensor in enumerate(tensors):
            if fingerprints[index] == first_fingerprints[index]:
                continue
            first = first_tensors[index].load()
            self._note_difference(site, first, tensor)
            with internals.plain_torch():
                if replace or not _can_overwrite(tensor, first):
                    replacements[id(tensor)] = first.to(tensor.device, copy=True)
                else:
                    _overwrite(tensor_parts.unwrap(tensor), first)
        return replacements

    def _put(self, store: Store, key: int, tensors: Sequence[torch.Tensor]) -> None:
        fingerprints = settled(self._fingerprints.in_order(tensors))
        copies = [store_tensor(store, _copy_for_store(tensor)) for tensor in tensors]
        store.put(key, (fingerprints, copies))

    def _note_difference(self, site: LoggedSite, first: torch.Tensor, now: torch.Tensor) -> None:
        self._differences[site] += 1
        if self._differences[site] <= _MEASUREMENTS_OF_A_SITE:
            size, _ = measure(on_host(first), on_host(now))
            self._log.note(Pinned(site=site, step=self._log.step, size=size, sure=site.pin))


def _copy_for_store(tensor: torch.Tensor) -> torch.Tensor:
    is_sparse = tensor.layout is not torch.strided and not tensor.is_nested and not tensor.is_mkldnn
    if is_sparse:
        return tensor.detach().to("cpu", copy=True)
    return on_host(tensor)


def _can_overwrite(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    return values.shape == tensor.shape and tensor.layout is torch.strided


def _overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    # Writing through `.data` keeps autograd from seeing a saved tensor change.
    with torch.inference_mode(tensor.is_inference()):
        copy_without_repeats(tensor.data, values)
    # Autocast may have kept a cast of the old values.
    torch.clear_autocast_cache()
