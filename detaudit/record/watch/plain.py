"""Prepares the parts of a result that are not tensors: numbers, arrays, text and structure."""

import re
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch

from detaudit.record.values.fingerprints import digest
from detaudit.tensors import Contents

Leaves = Sequence[tuple[str, object]]
# More numbers than this go into one tensor, and more texts share one hash.
MAX_NAMED = 64


class Plain(NamedTuple):
    """What a result holds beside tensors.

    `numbers` has its numbers and arrays as tensors, so that they are measured as tensors are. `texts` has a hash for
    each other value, and `structure` is a hash of the containers.
    """

    numbers: list[tuple[str, torch.Tensor]]
    texts: dict[str, int]
    structure: int


def prepare(found: Contents, leaves: Leaves) -> Plain:
    """Sort `leaves`, the plain values of `found` that count, into numbers, texts and structure."""
    arrays, numbers, texts = [], [], []
    for path, leaf in sorted(leaves, key=itemgetter(0)):
        array = np.array(leaf)
        if array.dtype.kind not in "biufc" or array.dtype in (np.longdouble, np.clongdouble):
            # NumPy drops the NULs at the end of a string.
            texts.append((path, leaf if type(leaf) in (str, bytes) else array.tolist()))
        elif isinstance(leaf, float) or (isinstance(leaf, int) and abs(leaf) < 2**53):
            numbers.append((path, array))
        else:
            arrays.append((path, array.astype(array.dtype.newbyteorder("="), copy=False)))
    paths = sorted(path for path, _ in (*found.tensors, *numbers, *arrays))
    if len(numbers) > MAX_NAMED:
        numbers = [("(numbers)", np.array([number for _, number in numbers], np.float64))]
    named = [(path, torch.from_numpy(array)) for path, array in numbers + arrays]
    return Plain(named, fingerprints(texts), digest(paths, sorted(found.structure)) if found.structure else 0)


def fingerprints(leaves: Leaves) -> dict[str, int]:
    """Return a hash for each value, by name. The items of a list share one."""
    groups: dict[str, list[object]] = {}
    for path, leaf in sorted(leaves, key=itemgetter(0)):
        name = re.sub(r"(\[\d+\])+$", "", path) if len(groups) < MAX_NAMED else "(others)"
        groups.setdefault(name, []).append((path, leaf.tobytes() if isinstance(leaf, np.ndarray) else leaf))
    return {name: digest(values) for name, values in groups.items()}
