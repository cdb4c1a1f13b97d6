"""Compares the results of one process in two runs. The verdict depends on these alone."""

from collections import defaultdict
from dataclasses import dataclass, field

from detaudit.trace.events import FINGERPRINT, FORM, STORAGE, Event, Site

# A result's site, step, slot and fingerprint in the second run: the key of its size.
Instance = tuple[int, int, int, int]


@dataclass
class Differences:
    """Results that differ."""

    first_steps: dict[tuple[str, str], int] = field(default_factory=dict)  # by role and name
    instances: list[tuple[tuple[str, str], Instance]] = field(default_factory=list)  # kept only under a tolerance
    unmeasurable: set[tuple[str, str]] = field(default_factory=set)  # not a tensor that both runs have
    taint: int = 0
    signature: int = 0  # equal for two runs that differ from the first alike

    def add(self, site: Site, step: int, slot: int | None, fingerprint: int, taint: int) -> None:
        name = (site.names[slot] or "") if slot is not None and slot < len(site.names) else ""
        self.first_steps.setdefault((site.op, name), step)
        self.taint |= taint
        self.signature += hash((step, fingerprint))
        if slot is None:
            self.unmeasurable.add((site.op, name))

    def absorb(self, other: "Differences") -> None:
        for key, step in other.first_steps.items():
            self.first_steps[key] = min(step, self.first_steps.get(key, step))
        self.instances += other.instances
        self.unmeasurable |= other.unmeasurable
        self.taint |= other.taint
        self.signature += other.signature


class Outcome:
    """In a script, an output or gradient that nothing goes on to use may be a mere warm-up."""

    def __init__(self, script: bool, measured: bool) -> None:
        self._script = script
        self._measured = measured
        self._counted = Differences()
        self._unused: dict[str, Differences] = defaultdict(Differences)
        self.waiting: dict[int, tuple[str, Differences]] = {}  # by storage in the second run
        self._last_output = Differences()
        self._alone: tuple[dict[str, tuple[Event, int]], ...] = {}, {}
        self._sites: tuple[set[str], ...] = set(), set()
        self._sums = [0, 0]
        self.roles: set[str] = set()
        self.compared = 0

    def pair(self, a: Event, b: Event, taints: list[int], other: int) -> None:
        """`other` is the taint of a difference in what is not a tensor, if there is one."""
        site, role = b.site, b.site.op
        self.roles.add(role)
        self.compared += bool(b.constants) + sum(value[FINGERPRINT] != 0 for value in b.inputs)  # 0 is no values
        self._tally(a, b)
        if role == "output":
            self._last_output = Differences()
        if other:
            self._counted.add(site, b.step, None, b.constants + len(b.inputs), other)
        for slot, (x, y, taint) in enumerate(zip(a.inputs, b.inputs, taints, strict=False)):
            if x[FINGERPRINT] == y[FINGERPRINT] and x[FORM] == y[FORM]:
                continue
            found = Differences()
            found.add(site, b.step, slot, y[FINGERPRINT], taint)
            if self._measured:
                found.instances = [(key, (id(site), b.step, slot, y[FINGERPRINT])) for key in found.first_steps]
            if not self._script or role not in ("output", "gradient"):
                self._counted.absorb(found)
                continue
            self._unused[role].absorb(found)
            self.waiting[y[STORAGE]] = role, found
            if role == "output":
                self._last_output.absorb(found)

    def follow(self, event: Event) -> None:
        """Notice when an event of the second run uses a differing result, or writes over it."""
        for value in event.inputs:
            if waiting := self.waiting.pop(value[STORAGE], None):
                self._counted.absorb(waiting[1])
        for value in event.outputs:
            self.waiting.pop(value[STORAGE], None)

    def alone(self, event: Event, run: int, taint: int) -> None:
        """A script may well save or read something in one run only: to fill a cache, or to log by the clock."""
        self._sites[run].add(event.site.key)
        if not self._script or event.site.op in ("gradient", "parameter"):
            self._counted.add(event.site, event.step, None, run, taint)
        else:
            self._alone[run].setdefault(event.site.key, (event, taint))

    def _tally(self, *events: Event) -> None:
        for run, event in enumerate(events):
            self._sites[run].add(event.site.key)
            self._sums[run] += hash(tuple(value[FINGERPRINT] for value in event.inputs))

    def finish(self, pooled: bool) -> Differences:
        """With `pooled` work, results arrive in no fixed order."""
        counted = self._counted
        if self.roles <= {"output"}:
            counted.absorb(self._unused["output"])
        if "parameter" not in self.roles:
            counted.absorb(self._unused["gradient"])
        counted.absorb(self._last_output)
        if pooled and self._sums[0] == self._sums[1] and not counted.unmeasurable:
            counted = Differences()
        # Runs that each end in a branch of their own differ, unless both arrive at the same values.
        own = [[found for key, found in self._alone[run].items() if key not in self._sites[not run]] for run in (0, 1)]
        values = [sorted(value[FINGERPRINT] for event, _ in events for value in event.inputs) for events in own]
        if all(own) and values[0] != values[1]:
            for event, taint in own[0] + own[1]:
                counted.add(event.site, event.step, None, sum(values[1]), taint)
        return counted
