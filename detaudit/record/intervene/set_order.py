"""Holds the order of sets of tensors and modules, which hash by address and so have a new order in each run."""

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

    def number(item: object) -> int:
        if torch.compiler.is_dynamo_compiling():
            return id(item)
        if log.frames.is_user(sys._getframe(1).f_code.co_filename):
            log.note_once(Hashed())
        if id(item) not in numbers:
            numbers[id(item)] = next(counter)
            weakref.finalize(item, numbers.pop, id(item), None).atexit = False
        return numbers[id(item)]

    patch(undo, torch.Tensor, "__hash__", number)
    patch(undo, torch.nn.Module, "__hash__", number)
