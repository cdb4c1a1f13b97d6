"""Keeps apart the *doubtful* differences, which cannot be told from harmless ones while their ops are not recorded.

An output may be that of a warm-up, and a library may read a value of its own. Runs that were recorded at different
depths may round differently. Such a difference neither passes nor fails until the auditor has looked closer.
"""

from collections import Counter
from dataclasses import dataclass, field

from detaudit.compare.differences import Differences


@dataclass
class Tally:
    """Differences, with their number by role."""

    found: Differences = field(default_factory=Differences)
    counts: Counter[str] = field(default_factory=Counter)

    def absorb(self, other: "Tally") -> None:
        self.found.absorb(other.found)
        self.counts.update(other.counts)


class Doubts:
    """The doubtful differences of one process."""

    def __init__(self) -> None:
        # These steps have had a doubtful difference.
        self.steps: set[int] = set()
        self._latest_step = -1
        self._earlier = Tally()
        self._latest = Tally()

    def add(self, found: Differences, role: str, step: int) -> None:
        if step != self._latest_step:
            self._earlier.absorb(self._latest)
            self._latest_step = step
            self._latest = Tally()
        self.steps.add(step)
        self._latest.found.absorb(found)
        self._latest.counts[role] += 1

    def take_step(self, step: int) -> Tally:
        """Remove and return the doubtful differences of this step, since a sure difference has followed them."""
        if step != self._latest_step:
            return Tally()
        taken = self._latest
        self._latest = Tally()
        return taken

    def rest(self) -> Tally:
        """Return all doubtful differences that `take_step` has not removed."""
        self._earlier.absorb(self.take_step(self._latest_step))
        return self._earlier
