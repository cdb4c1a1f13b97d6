"""Holds the order of sets of tensors and modules, which hash by address and so have a new order in each run."""

import gc
import itertools
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from detaudit.record.frames import behind_probe
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import patch
from detaudit.trace.notes import ByAddress, Hashed


def _is_users(log: EventLog, caller: FrameType) -> bool:
    return log.frames.is_user(behind_probe(caller).f_code.co_filename)


def note_hashing(undo: ExitStack, log: EventLog) -> None:
    """Note that the user's code hashes a tensor or a module, and leave the hash as it is."""

    def noting(plain_hash: Callable[[Any], int]) -> Callable[[object], int]:
        def hash_of(item: object) -> int:
            if not torch.compiler.is_dynamo_compiling() and _is_users(log, sys._getframe(1)):
                log.note_once(ByAddress())
            return plain_hash(item)

        return hash_of

    for owner in (torch.Tensor, torch.nn.Module):
        patch(undo, owner, "__hash__", noting(owner.__hash__))


def hash_by_first_use(undo: ExitStack, log: EventLog) -> None:
    """Hash tensors and modules by the order of their first use, and note that the user's code hashes them."""
    hashes_by_id: dict[int, int] = {}
    counter = itertools.count(1)

    def remember(item: object, its_hash: int) -> None:
        hashes_by_id[id(item)] = its_hash
        # Another object may get the id once this one is dead.
        finalizer = weakref.finalize(item, hashes_by_id.pop, id(item), None)
        finalizer.atexit = False

    def hash_of(item: object) -> int:
        if torch.compiler.is_dynamo_compiling():
            return id(item)
        if _is_users(log, sys._getframe(1)):
            log.note_once(Hashed())
        if id(item) not in hashes_by_id:
            remember(item, next(counter))
        return hashes_by_id[id(item)]

    if log.plan.setup.in_callers_process:
        # The caller's objects may already be keys of a dict, and have the same address in every run anyway.
        if gc.get_freeze_count():
            # Frozen objects cannot be listed, so no hash is safe to change.
            return
        for item in gc.get_objects():
            if type(item).__hash__ is not None and issubclass(type(item), torch.Tensor | torch.nn.Module):
                remember(item, hash(item))
    patch(undo, torch.Tensor, "__hash__", hash_of)
    patch(undo, torch.nn.Module, "__hash__", hash_of)
