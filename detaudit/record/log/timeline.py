"""Maps autograd's node numbers back to the forward code that made the nodes."""

from bisect import bisect_right
from collections import deque

LIMIT = 1 << 17
MAX_PROVISIONAL = 64
NO_OWNER = -1


class Timeline:
    """Which site made each node. Numbers only rise in a thread, so a claim covers those up to the next claim."""

    def __init__(self) -> None:
        self.unclaimed = 0  # the first number that no op has claimed
        # Where the latest claims start that were made with gradients off, and so perhaps for another op's node.
        self.provisional: deque[int] = deque(maxlen=MAX_PROVISIONAL)
        self._starts: list[int] = []  # searching an array would make an int at each probe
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
        """Forget old claims. Called between steps, so that one large graph is kept whole."""
        if len(self._starts) > LIMIT:
            del self._starts[: -LIMIT // 2], self._owners[: -LIMIT // 2]
