"""Maps autograd's node numbers back to the forward code that made the nodes."""

from bisect import bisect_right
from collections import deque

LIMIT = 1 << 17
MAX_PROVISIONAL = 64
NO_OWNER = -1


class Timeline:
    """Knows which site made each autograd node of one thread.

    A claim gives a site all the numbers from a start onward. Numbers only rise in a thread, so each claim ends where
    the next begins. An owner is the number of a site.
    """

    def __init__(self) -> None:
        # This is the first number that no op has claimed.
        self.unclaimed = 0
        # These are the starts of the latest claims made with gradients off, which may cover another op's node.
        self.provisional: deque[int] = deque(maxlen=MAX_PROVISIONAL)
        # This is a list, since searching an array would make an int at each probe.
        self._starts: list[int] = []
        self._owners: list[int] = []

    def claim(self, start: int, owner: int) -> None:
        self._starts.append(start)
        self._owners.append(owner)

    def reassign(self, number: int, owner: int) -> None:
        """Give the claim that covers `number` to another site."""
        self._owners[bisect_right(self._starts, number) - 1] = owner

    def owner(self, number: int) -> int:
        index = bisect_right(self._starts, number)
        return self._owners[index - 1] if index else NO_OWNER

    def trim(self) -> None:
        """Forget old claims. This is called only between steps, so that one large graph is kept whole."""
        if len(self._starts) > LIMIT:
            del self._starts[: -LIMIT // 2]
            del self._owners[: -LIMIT // 2]
