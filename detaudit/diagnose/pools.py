"""Compares the work of threads and process pools as a whole, since who does which task is no difference."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from detaudit.diagnose.origin import Origin, Sign, seeding_sign
from detaudit.trace.events import FINGERPRINT, STORAGE, Event, Kind, Site, Value
from detaudit.trace.reader import Trace

MAX_GROUPS = 50_000  # differences start early, so later work is not grouped


@dataclass(slots=True)
class _Group:
    """Events that should give the same values in both runs, in any order."""

    sign: Sign
    site: Site
    step: int
    trace: Trace
    counts: list[int] = field(default_factory=lambda: [0, 0])
    sums: list[int] = field(default_factory=lambda: [0, 0])
    slots: int = 0

    @property
    def differs(self) -> bool:
        return self.sums[0] != self.sums[1] and (self.counts[0] == self.counts[1] or self.sign is Sign.UNSEEDED)

    def origin(self) -> Origin:
        return Origin(
            sign=self.sign,
            site=self.site,
            step=self.step,
            position=-1,
            process=self.trace.process,
            rank=self.trace.rank,
            slots=set(range(self.slots)),
            first_draw=self.site if self.site.seeding else None,
            escaped=True,
        )


class Pools:
    def __init__(self) -> None:
        self._groups: dict[Hashable, _Group] = {}
        self._results: dict[Hashable, _Group] = {}
        self._unwritten: dict[int, _Group] = {}
        self.worked = False
        self.written: set[int] = set()  # storages of the second run

    def sift(self, trace: Trace, run: int) -> Iterator[Event]:
        """Take in the trace's pooled events, and yield the others."""
        for event in trace.events():
            if event.site.pooled:
                self._add(trace, run, event)
            else:
                yield event

    def _add(self, trace: Trace, run: int, event: Event) -> None:
        site, kind = event.site, event.site.kind

        def count(groups: dict[Hashable, _Group], sign: Sign, given: Hashable, values: list[Value]) -> None:
            key = sign, site.key, trace.rank, given
            if key in groups or len(groups) < MAX_GROUPS:
                group = groups.get(key) or groups.setdefault(key, _Group(sign, site, event.step, trace))
                group.counts[run] += 1
                group.sums[run] += hash(_fingerprints(values))
                group.slots = len(values) if sign is Sign.UNSEEN_WRITE else 0

        if site.seeding:
            count(self._groups, seeding_sign(site), None, event.inputs[-1:])
        if kind is Kind.RESULT and any(_fingerprints(event.inputs)):
            count(self._results, Sign.UNTRACED, None, event.inputs)
        elif kind is Kind.ENTRY:
            count(self._groups, Sign.ENTRY, None, event.outputs)
        elif kind is Kind.EXIT:
            count(self._groups, Sign.UNSEEN_WRITE, _fingerprints(event.outputs), event.inputs)
        elif kind is Kind.OP or kind is Kind.COMPILED:
            self.worked = True
            sign = Sign.KERNEL if site.op.startswith("aten.") else Sign.OPAQUE
            count(self._groups, sign, (event.constants, _fingerprints(event.inputs)), event.outputs)
        if run:
            self._follow_allocations(trace, event)

    def _follow_allocations(self, trace: Trace, event: Event) -> None:
        if event.site.kind is Kind.OP:
            for value in event.inputs:
                if group := self._unwritten.get(value[STORAGE]):
                    self._groups[group.site.key] = group
        for value in event.outputs:
            self.written.add(value[STORAGE])
            self._unwritten.pop(value[STORAGE], None)
            if event.site.kind is Kind.EMPTY and value[FINGERPRINT]:
                self._unwritten[value[STORAGE]] = _Group(Sign.UNINITIALIZED, event.site, event.step, trace, sums=[0, 1])

    @property
    def compared(self) -> int:
        return sum(group.counts[0] for group in self._results.values() if group.counts[0] == group.counts[1])

    def differing_results(self) -> list[tuple[Origin, int]]:
        """Each with a fingerprint of the second run's values."""
        found = [(group.origin(), group.sums[1]) for group in self._results.values() if group.differs]
        for origin, _ in found:
            origin.relevant = True
        return found

    def origins(self) -> list[Origin]:
        places = {(g.sign, g.site.place, g.site.module): g for g in reversed(self._groups.values()) if g.differs}
        return [group.origin() for group in reversed(places.values())]


def _fingerprints(values: Iterable[Value]) -> tuple[int, ...]:
    return tuple(value[FINGERPRINT] for value in values)
