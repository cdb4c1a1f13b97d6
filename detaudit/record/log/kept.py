"""Lists the places for which a first run has kept its values, so that later runs can hold them without a new first run.

Each subject keeps its own values in the same store: see `kept_seeds.py`, `kept_outputs.py` and `lines/turns.py`.
"""

import os
from pathlib import Path

from detaudit.record.store import Store
from detaudit.trace.plan import Hold, HoldKind, Run

# Values that no verdict depends on take at most this share of the disk's free space.
_SHARE_OF_FREE_SPACE = 0.1


class Kept:
    """One process's view of the kept values: its own if it belongs to a first run, and those that it is to repeat."""

    def __init__(self, run: Run) -> None:
        self._added = {(hold.kind, hold.place) for hold in run.added & run.plan.holds}
        self._listed: set[tuple[Hold, bool]] = set()
        self.is_on = run.keeps
        self.own = Store(kept_folder(run.store))
        self.first = Store(run.kept)

    def repeats(self, kind: HoldKind, place: object = None) -> bool:
        """Return whether this hold was added after the first run, and so must give the values that it kept."""
        return (kind, place) in self._added

    def list(self, hold: Hold, *, is_whole: bool = True) -> None:
        """Say that this process has kept what the hold needs, or that something is missing."""
        if self.is_on and (hold, is_whole) not in self._listed:
            self._listed.add((hold, is_whole))
            self.own.add_record((hold, is_whole), at_once=True)
            # The program may close files that it does not know, so none is left open.
            self.own.close()


def kept_folder(store: str | Path) -> Path:
    return Path(store, "kept")


def servable_holds(store: Path) -> frozenset[Hold]:
    """Return the holds for which a first run has kept all values, in all of its processes."""
    listed = list(Store(kept_folder(store)).records())
    incomplete = {hold for hold, is_whole in listed if not is_whole}
    return frozenset(hold for hold, _ in listed) - incomplete


def room_in(store: Store, most_bytes: int) -> int:
    """Return how many bytes of optional values the store may take."""
    disk = os.statvfs(store.folder)
    return min(most_bytes, int(disk.f_bavail * disk.f_frsize * _SHARE_OF_FREE_SPACE))
