"""Keeps the differing outputs and gradients of a script until something uses them, since they may be a warm-up's."""

from dataclasses import dataclass, field

from detaudit.compare.differences import Differences
from detaudit.compare.results.libraries import is_in_same_call
from detaudit.compare.results.rules import Unequal
from detaudit.terms import Role
from detaudit.trace.events import NO_STORAGE, STORAGE, Event
from detaudit.trace.sites import Site


@dataclass
class UnusedGroup:
    """The differing results of one kind that nothing has used. `ordered.py` explains the imbalance."""

    example: Unequal
    found: Differences = field(default_factory=Differences)
    count: int = 0
    imbalance: int = 0


@dataclass(eq=False)
class UnusedResult:
    """A differing output or gradient that nothing has used so far."""

    result: Unequal
    group: UnusedGroup
    found: Differences
    imbalance: int
    # The result has been counted as differing after all, and is no longer in its group.
    is_counted: bool = False


class UnusedResults:
    """The unused results of one process."""

    def __init__(self) -> None:
        # Results are grouped by role, and by whether a library made them only to try the model out.
        self.groups: dict[tuple[str, bool], UnusedGroup] = {}
        # These results wait for a use. The key is their storage in the second run.
        self.waiting: dict[int, list[UnusedResult]] = {}
        # These are the differing values of the latest output.
        self.last_output: list[UnusedResult] = []

    def add(self, result: Unequal, storage: int, found: Differences, imbalance: int) -> None:
        """Let a result wait for a use of the storage that holds it in the second run."""
        group = self.groups.setdefault((result.site.op, result.is_trial), UnusedGroup(result))
        group.found.absorb(found)
        group.count += 1
        group.imbalance += imbalance
        unused = UnusedResult(result, group, found, imbalance)
        self.waiting.setdefault(storage, []).append(unused)
        if result.site.op == Role.OUTPUT:
            self.last_output.append(unused)

    def used_by(self, event: Event) -> list[UnusedResult]:
        """Return the results that an event of the second run uses. Those that it writes over stop waiting."""
        used = []
        # A library may check the result of its own trial call. What it computes from it then waits for a use as well.
        passed_on: dict[UnusedResult, None] = {}
        for value in event.inputs:
            waiting = self.waiting.get(value[STORAGE])
            if waiting is None:
                continue
            if all(_is_checked_by_library(unused.result, event.site) for unused in waiting):
                passed_on |= dict.fromkeys(waiting)
            else:
                used += self.waiting.pop(value[STORAGE])
        for value in event.outputs:
            self.waiting.pop(value[STORAGE], None)
            if passed_on and value[STORAGE] != NO_STORAGE:
                self.waiting[value[STORAGE]] = list(passed_on)
        return used


def _is_checked_by_library(result: Unequal, use: Site) -> bool:
    return result.is_trial and is_in_same_call(use, result.site)
