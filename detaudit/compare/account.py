"""Says what became of every result of two runs: equal, differing, or not compared for a reason."""

from collections import Counter
from enum import Enum

from detaudit.terms import WRITTEN, Role

BOTH = (0, 1)


class Fate(Enum):
    """What became of a result. A reason for not comparing it is worded to follow a count, as in `3 gradients`."""

    EQUAL = "equal"
    DIFFERS = "differing"
    UNPAIRED = "that only one run has"
    OTHER_PROCESS = "of a process that only one run has"
    SKIPPED = "of work that a run skipped or added, having found an earlier run's files"
    CUT_OFF = "made after the other run was stopped"
    READ_AHEAD = "that a DataLoader's worker made in one run only"
    UNREADABLE = "whose values cannot be read"
    UNUSED = "that differed, but that nothing used"
    UNFOLLOWED = "that differed in steps whose ops were not recorded, before anything else did"
    HOUSEKEEPING = "that differed, but that a library made and read for itself"
    UNSHOWN = "that differed, which counts only where it is printed or written"
    LABEL = "that differed, but not in a run with the first one's clock"
    UNSETTLED = "that differed, and may hold the time"
    ALLOWED = "that the allow list covers"
    HELD = "that differed at a place that was held"
    TOO_LARGE = "whose bytes differ, and that are too large to keep within --keep-limit"
    REORDERED = "that came from threads or workers in another order"
    DRAWN_OVER = "that a progress bar drew over"
    OTHER_DEPTH = "that one of the recordings, having another depth, does not hold alike"
    NEWER = "of a kind that the older recording does not hold"
    # The remaining fates arise only between the two sides of `--vary`.
    ONE_SIDE = "that only one side has"
    SHAPE = "whose shapes cannot be matched"
    THREAD = "made in another thread"
    NO_BATCH_AXIS = "with no batch axis"
    CACHE = "in a cache, whose content depends on the padding"
    SPLIT = "made a different number of times, or from a piece of the batch"
    BEFORE_RESUMING = "made before the variant takes over"
    GENERATOR = "with a generator's state, which counts by what is drawn from it"
    SETTING = "that differed only in the varied setting, or in how much work each side did"
    SETUP = "that differed in words or counts, in a progress bar or before any model was called"


class RunningAccount:
    """Counts the results of two runs by fate while they are compared. A report's `Account` sums these up."""

    def __init__(self) -> None:
        # The key is a fate and a role. A result that both runs have counts once.
        self.counts: Counter[tuple[Fate, str]] = Counter()
        self.examples: dict[tuple[Fate, str], str] = {}
        self._totals = [0, 0]

    def add(self, fate: Fate, role: str, count: int, runs: tuple[int, ...] = BOTH, example: str = "") -> None:
        """Count results that have this fate. `runs` are the runs that have them."""
        if not count:
            return
        self.counts[fate, role] += count
        for run in runs:
            self._totals[run] += count
        if example:
            self.examples.setdefault((fate, role), example)

    def move(self, fate: Fate, to: Fate) -> None:
        """Change the fate of all results that have `fate` so far."""
        roles = [role for counted_fate, role in self.counts if counted_fate is fate]
        for role in roles:
            self.counts[to, role] += self.counts.pop((fate, role))
            if example := self.examples.pop((fate, role), ""):
                self.examples.setdefault((to, role), example)

    def close(self, recorded: list[int]) -> None:
        """Check that no rule has lost a result, even under `python -O`. `recorded` is what the readers counted."""
        if self._totals != recorded:
            raise AssertionError(f"the runs have {recorded} results, but {self._totals} are accounted for")


def blocks_pass(fate: Fate, role: str) -> bool:
    """Return whether a result with this fate and role rules out a pass, since it was not compared."""
    if fate in (Fate.SHAPE, Fate.THREAD, Fate.TOO_LARGE):
        return True
    if fate is Fate.ONE_SIDE:
        return role not in WRITTEN
    if fate in (Fate.UNPAIRED, Fate.OTHER_PROCESS, Fate.UNSETTLED):
        return role in (Role.GRADIENT, Role.PARAMETER, Role.SAVED)
    return False
