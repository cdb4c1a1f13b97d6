"""Finds origins in the work of threads and process pools.

Which worker does which task may change from run to run, so these *pooled* events cannot be paired in order. Instead,
events with the same site and the same inputs form a group, and each run's values in a group are hashed and summed. A
group whose sums differ is an origin.
"""

import itertools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from detaudit.causes.origin import Origin, Symptom, seeding_symptom
from detaudit.compare.collectives import Senders
from detaudit.terms import Phase, Role
from detaudit.trace.events import FINGERPRINT, FORM, OFFSET, STORAGE, Event, Value, is_partial
from detaudit.trace.reader import Trace
from detaudit.trace.sites import Kind, Site

# Differences start early, so no new groups are made beyond this number.
MAX_GROUPS = 100_000
_EXPOSING = (Kind.ADOPT, Kind.HANDOVER)
# This maps each storage that code outside torch can write to the site that handed it over and its value then. The site
# is None if torch adopted the memory from that code.
_Outside = dict[int, tuple[Site | None, Value]]


@dataclass(slots=True)
class _Group:
    """Events that should give the same values in both runs, in any order."""

    symptom: Symptom
    site: Site
    step: int
    trace: Trace
    # `counts` and `sums` have one entry for each run.
    counts: list[int] = field(default_factory=lambda: [0, 0])
    sums: list[int] = field(default_factory=lambda: [0, 0])
    slots: Iterable[int] = ()
    handover: Site | None = None

    @property
    def differs(self) -> bool:
        return self.sums[0] != self.sums[1] and (self.counts[0] == self.counts[1] or self.symptom is Symptom.UNSEEDED)

    def origin(self) -> Origin:
        return Origin(
            symptom=self.symptom,
            site=self.site,
            step=self.step,
            position=-1,
            process=self.trace.process,
            rank=self.trace.rank,
            slots=set(self.slots),
            handover=self.handover,
            adopted=self.symptom is Symptom.UNTRACED,
            first_draw=self.site if self.site.seeding else None,
            left_torch=True,
        )


class Pools:
    """Sums up pooled events in groups, and finds an origin in each group whose sums differ."""

    def __init__(self, senders: Senders) -> None:
        self._senders = senders
        self._groups: dict[Hashable, _Group] = {}
        self._unwritten: dict[int, _Group] = {}
        # New ids for storages start beyond any real address.
        self._numbers = itertools.count(1 << 64)
        # These are the new ids of the second run's storages that a pool has written.
        self.written: set[int] = set()
        self.ops = 0
        self.phases: set[Phase] = set()

    def sift(self, trace: Trace, events: Iterable[Event], run: int) -> Iterator[Event]:
        """Take in the pooled events, and yield the others."""
        # A storage that a pool has written gets a new id, or it would pass for the dead tensor that last had its own.
        renamed: dict[int, int] = {}
        fresh: set[int] = set()
        outside: _Outside = {}
        # This maps a storage to the value with which a pooled op has filled all of it.
        whole: dict[int, Value] = {}
        for event in events:
            if outside or event.site.kind in _EXPOSING:
                self._follow_outside(trace, run, event, outside)
            if whole or event.site.pooled:
                self._follow_views(trace, run, event, whole)
            if event.site.pooled:
                self._add(trace, run, event)
                if event.site.kind is not Kind.EXIT:
                    fresh.update(value[STORAGE] for value in event.outputs if value[STORAGE] > 0)
                continue
            if not (renamed or fresh):
                yield event
                continue
            for storage in fresh.intersection(value[STORAGE] for value in event.inputs):
                renamed[storage] = next(self._numbers)
                if run == 1:
                    self.written.add(renamed[storage])
            fresh.difference_update(value[STORAGE] for value in (*event.inputs, *event.outputs))
            yield event._replace(inputs=_renamed(event.inputs, renamed), outputs=_renamed(event.outputs, renamed))

    def _add(self, trace: Trace, run: int, event: Event) -> None:
        """Add a pooled event to one group for each symptom that it could show."""
        site, kind, count = event.site, event.site.kind, partial(self._count, trace, run, event)
        if site.seeding:
            count(seeding_symptom(site), None, event.inputs[-1:])
        if kind is Kind.FILE:
            count(Symptom.FILE, None, event.inputs)
        elif kind is Kind.ENTRY:
            count(Symptom.ENTRY, None, event.outputs)
        elif kind is Kind.EXIT:
            count(Symptom.UNSEEN_WRITE, _fingerprints(event.outputs), event.inputs, slots=range(len(event.inputs)))
        elif kind is Kind.DELIVERY and (sent := self._senders.inputs(event, run)) is not None:
            count(Symptom.COLLECTIVE, sent, event.outputs)
        elif kind is Kind.OP or kind is Kind.COMPILED:
            is_torchs = site.op.startswith("aten.")
            inputs = _fingerprints(event.inputs)
            # No race changes a shape, so the shapes of the outputs count among the constants.
            forms = [value[FORM] for value in event.outputs] if is_torchs else []
            constants = hash((event.constants, *forms))
            count(Symptom.KERNEL if is_torchs else Symptom.OPAQUE, (constants, inputs), event.outputs)
            count(Symptom.CONSTANT, inputs, [(constants,)])
        if run:
            self.ops += kind is Kind.OP
            self.phases.add(site.phase)
            self._follow_allocations(trace, event)

    def _count(
        self,
        trace: Trace,
        run: int,
        event: Event,
        symptom: Symptom,
        given: Hashable,
        values: list[Value],
        **details: Any,
    ) -> None:
        """Add an event to its group. For the same `given`, both runs should have the same values."""
        key, groups = (symptom, event.site.key, trace.rank, given), self._groups
        if key in groups or len(groups) < MAX_GROUPS:
            group = groups.get(key) or groups.setdefault(key, _Group(symptom, event.site, event.step, trace, **details))
            group.counts[run] += 1
            group.sums[run] += hash(_fingerprints(values))

    def _follow_outside(self, trace: Trace, run: int, event: Event, outside: _Outside) -> None:
        """Follow memory that other code can write. What it has written shows where it is first read."""
        kind = event.site.kind
        # A handover is also recorded as a read, which must not count as the first use of the memory.
        reads = kind is Kind.OP or (kind is Kind.RESULT and event.site.op != Role.READ)
        for slot, value in enumerate(event.inputs if reads else ()):
            if value[STORAGE] in outside:
                handover, was = outside.pop(value[STORAGE])
                if not event.site.pooled:
                    continue
                if handover is None:
                    self._count(trace, run, event, Symptom.UNTRACED, slot, [value], slots=[slot])
                elif (was[FORM], was[OFFSET]) == (value[FORM], value[OFFSET]) and was != value:
                    given = slot, was[FINGERPRINT]
                    self._count(
                        trace, run, event, Symptom.UNSEEN_WRITE, given, [value], slots=[slot], handover=handover
                    )
        for value in event.outputs:
            outside.pop(value[STORAGE], None)
        if kind is Kind.ADOPT:
            outside |= {value[STORAGE]: (None, value) for value in event.outputs}
        elif kind is Kind.HANDOVER:
            outside |= {value[STORAGE]: (event.site, value) for value in event.inputs}

    def _follow_views(self, trace: Trace, run: int, event: Event, whole: dict[int, Value]) -> None:
        """Group the parts that pooled ops take of a tensor. Of equal tensors, both runs should take the same."""
        is_op = event.site.kind is Kind.OP and event.site.pooled
        for slot, value in enumerate(event.inputs if is_op else ()):
            if (was := whole.get(value[STORAGE])) and (was[FORM], was[OFFSET]) != (value[FORM], value[OFFSET]):
                self._count(trace, run, event, Symptom.VIEW, (slot, was[FINGERPRINT]), [value], slots=[slot])
        for value in event.inputs if event.site.kind is Kind.HANDOVER else ():
            whole.pop(value[STORAGE], None)
        for value in () if event.site.kind is Kind.EXIT else event.outputs:
            whole.pop(value[STORAGE], None)
            if is_op and value[STORAGE] > 0 and not is_partial(value):
                whole[value[STORAGE]] = value

    def _follow_allocations(self, trace: Trace, event: Event) -> None:
        """Add a differing group for each allocation that an op reads before anything has written it."""
        if event.site.kind is Kind.OP:
            for value in event.inputs:
                if group := self._unwritten.get(value[STORAGE]):
                    self._groups[group.site.key] = group
        for value in event.outputs:
            self._unwritten.pop(value[STORAGE], None)
            if event.site.kind is Kind.EMPTY and value[FINGERPRINT]:
                self._unwritten[value[STORAGE]] = _Group(
                    Symptom.UNINITIALIZED, event.site, event.step, trace, sums=[0, 1]
                )

    def origins(self) -> list[Origin]:
        """Return the origin of the first differing group for each symptom, place and module."""
        places = {(g.symptom, g.site.place, g.site.module): g for g in reversed(self._groups.values()) if g.differs}
        return [group.origin() for group in reversed(places.values())]


def _renamed(values: list[Value], storages: dict[int, int]) -> list[Value]:
    return [(value[0], storages.get(value[STORAGE], value[STORAGE]), *value[2:]) for value in values]


def _fingerprints(values: Iterable[Value]) -> tuple[int, ...]:
    return tuple(value[FINGERPRINT] for value in values)
