"""Raises Python's recursion limit by as many frames as the recorder adds to the program's stack.

Those extra frames are the headroom. Without them, a deep recursion that works unrecorded could fail under an audit.
"""

import sys

# Recording one event may take this many frames, imports included.
_FOR_AN_EVENT = 150
# This many frames are granted beyond those in use, so that the limit need not change at each call.
_STEP = 50
# The recorder gets at most this many frames for each of the program's, so that endless recursion still ends.
_MOST_FOR_EACH = 8
# Python accepts no higher limit than this.
_LARGEST = 2**31 - 1
# This is kept from before the recorder replaces the function.
_set_true_limit = sys.setrecursionlimit


class Headroom:
    """Keeps Python's true limit above the one that the program sees."""

    __slots__ = ("granted", "limit", "used")

    def __init__(self) -> None:
        # This is the limit that the program sees. It is None between runs.
        self.limit: int | None = None
        # Wrappers that are calling into the program, in any thread, add their frames to `used` and call `grow` when
        # that passes `granted`.
        self.used = 0
        self.granted = 0

    def set_limit(self, limit: int) -> None:
        self.limit = limit
        self.grow()

    def grow(self) -> None:
        if self.limit is not None:
            self.granted = min(self.used + _STEP, _MOST_FOR_EACH * self.limit)
            _set_true_limit(min(self.limit + self.granted + _FOR_AN_EVENT, _LARGEST))

    def give_back(self) -> None:
        """End a run, and leave the true limit at the one that the program has set."""
        if self.limit is not None:
            _set_true_limit(self.limit)
        self.limit = None


headroom = Headroom()
