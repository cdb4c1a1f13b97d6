"""Holds the order of sets of tensors and modules, which hash by address and so have a new order in each run."""

import gc
import itertools
import sys
import weakref
from contextlib import ExitStack

import torch

from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import patch
from detaudit.trace.notes import Hashed


def hash_by_first_use(undo: ExitStack, log: EventLog) -> None:
    """Hash tensors and modules by the order of their first use, and note that the user's code hashes them."""
    numbers: dict[int, int] = {}
    counter = itertools.count(1)

    def remember(item: object, its_hash: int) -> None:
        numbers[id(item)] = its_hash
        weakref.finalize(item, numbers.pop, id(item), None).atexit = False

    def number(item: object) -> int:
        if torch.compiler.is_dynamo_compiling():
            return id(item)
        if log.frames.is_user(sys._getframe(1).f_code.co_filename):
            log.note_once(Hashed())
        if id(item) not in numbers:
            remember(item, next(counter))
        return numbers[id(item)]

    if log.plan.setup.in_callers_process:
        # The caller's objects may already be keys of a dict, and have the same address in every run anyway.
        if gc.get_freeze_count():
            # Frozen objects cannot be listed, so no hash is safe to change.
            return
        for item in gc.get_objects():
            if type(item).__hash__ is not None and issubclass(type(item), torch.Tensor | torch.nn.Module):
                remember(item, hash(item))
    patch(undo, torch.Tensor, "__hash__", number)
    patch(undo, torch.nn.Module, "__hash__", number)
