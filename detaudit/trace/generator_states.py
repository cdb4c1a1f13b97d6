"""Recognises the state of a random generator by its value, whatever it is saved as."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The state of a Mersenne Twister has this many words. Torch, NumPy and `random` all use that algorithm.
WORDS = 624
TORCH_BYTES = 5056
# In torch's state, these words come before the twister's: the seed, two counts and the position.
_TORCH_HEAD = 3
# NumPy writes one of these beside the numbers of a state.
ALGORITHMS = frozenset({"MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"})


def is_generator_state(array: NDArray[Any], known: Collection[bytes] = ()) -> bool:
    """Return whether the array looks like the state of a random generator.

    Some states, such as a GPU's, are too short to be recognised by their bits. Those must be listed in `known`.
    """
    if array.ndim != 1 or array.dtype.kind not in "iu":
        return False
    if array.dtype == np.uint8 and array.size == TORCH_BYTES:
        words = np.frombuffer(array.tobytes(), np.uint64)
        return _is_twister(words[_TORCH_HEAD : _TORCH_HEAD + WORDS])
    if array.dtype == np.uint8:
        return array.size < TORCH_BYTES and array.tobytes() in known
    has_position = array.size == WORDS + 1 and 0 <= array[-1] <= WORDS
    return (array.size == WORDS or has_position) and _is_twister(array[:WORDS])


def _is_twister(words: NDArray[Any]) -> bool:
    """Return whether these look like random 32-bit words: each bit is set in about half of them."""
    if words.min() < 0 or words.max() >= 2**32:
        return False
    bits = np.unpackbits(words.astype(np.uint32).view(np.uint8)).reshape(WORDS, 32)
    share_set = bits.mean(axis=0)
    return bool((abs(share_set - 0.5) < 0.15).all())
