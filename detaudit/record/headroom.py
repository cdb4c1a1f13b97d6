"""Raises Python's recursion limit by as many frames as the recorder adds to the program's stack."""

import sys

FOR_AN_EVENT = 150  # the frames that recording one event may take, imports included
_STEP = 50
_MOST_FOR_EACH = 8  # frames of the recorder's for one of the program's, so that endless recursion still ends
_LARGEST = 2**31 - 1
_set_true_limit = sys.setrecursionlimit


class Headroom:
    __slots__ = ("granted", "limit", "used")

    def __init__(self) -> None:
        self.limit: int | None = None  # the one that the program sees; None between runs
        self.used = 0  # by the wrappers that are now calling into the program, in all threads
        self.granted = 0

    def set_limit(self, limit: int) -> None:
        self.limit = limit
        self.grow()

    def grow(self) -> None:
        if self.limit is not None:
            self.granted = min(self.used + _STEP, _MOST_FOR_EACH * self.limit)
            _set_true_limit(min(self.limit + self.granted + FOR_AN_EVENT, _LARGEST))

    def give_back(self) -> None:
        if self.limit is not None:
            _set_true_limit(self.limit)
        self.limit = None


headroom = Headroom()
