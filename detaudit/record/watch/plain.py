"""Prepares the parts of a result that are not tensors: numbers, arrays, text and structure."""

import re
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from detaudit.record.values.fingerprints import digest
from detaudit.tensors import Contents

Leaves = Sequence[tuple[str, object]]
# More numbers than this go into one tensor, and more texts share one hash.
MAX_NAMED = 64
# A float64 holds every integer below this exactly.
_EXACT_INTEGERS = 2**53
# This matches the indices at the end of a path, as in `losses[3][0]`.
_INDICES = re.compile(r"(\[\d+\])+$")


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
    arrays = []
    numbers = []
    texts: list[tuple[str, object]] = []
    for path, leaf in sorted(leaves, key=itemgetter(0)):
        array = np.array(leaf)
        if type(leaf) in (str, bytes):
            # The array would drop the NULs at the end of a string.
            texts.append((path, leaf))
        elif not _fits_a_tensor(array.dtype):
            texts.append((path, array.tolist()))
        elif _fits_a_float(leaf):
            numbers.append((path, array))
        else:
            native_dtype = array.dtype.newbyteorder("=")
            arrays.append((path, array.astype(native_dtype, copy=False)))
    structure = 0
    if found.structure:
        paths = sorted(path for path, _ in (*found.tensors, *numbers, *arrays))
        structure = digest(paths, sorted(found.structure))
    if len(numbers) > MAX_NAMED:
        numbers = [("(numbers)", np.array([number for _, number in numbers], np.float64))]
    tensors = [(path, torch.from_numpy(array)) for path, array in numbers + arrays]
    return Plain(tensors, fingerprints(texts), structure)


def _fits_a_tensor(dtype: np.dtype[Any]) -> bool:
    # These kinds are booleans, signed and unsigned integers, floats and complex numbers.
    return dtype.kind in "biufc" and dtype not in (np.longdouble, np.clongdouble)


def _fits_a_float(leaf: object) -> bool:
    if isinstance(leaf, int):
        return abs(leaf) < _EXACT_INTEGERS
    return isinstance(leaf, float)


def fingerprints(leaves: Leaves) -> dict[str, int]:
    """Return a hash for each value, by name. The items of a list share one."""
    groups: dict[str, list[object]] = {}
    for path, leaf in sorted(leaves, key=itemgetter(0)):
        name = _INDICES.sub("", path)
        if len(groups) >= MAX_NAMED:
            name = "(others)"
        value = leaf.tobytes() if isinstance(leaf, np.ndarray) else leaf
        groups.setdefault(name, []).append((path, value))
    return {name: digest(values) for name, values in groups.items()}
