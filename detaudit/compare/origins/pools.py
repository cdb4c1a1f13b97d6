"""Finds origins in the work of threads and process pools.

Which worker does which task may change from run to run, so these *pooled* events cannot be paired in order. Instead,
events with the same site and the same inputs form a group, and each run's values in a group are hashed and summed. A
group whose sums differ is an origin.
"""

import itertools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from detaudit.causes.origin import Origin, Symptom, seeding_symptom
from detaudit.compare.origins.senders import Senders
from detaudit.terms import Phase, Role
from detaudit.trace.events import FINGERPRINT, FORM, OFFSET, STORAGE, Event, Value, is_partial
from detaudit.trace.reader import Trace
from detaudit.trace.sites import Kind, Site

# Differences start early, so no new groups are made beyond this number.
MAX_GROUPS = 100_000
# After these events, code outside torch can write to a tensor's memory.
_EXPOSING = (Kind.ADOPT, Kind.HANDOVER)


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
        if self.sums[0] == self.sums[1]:
            return False
        # Unequal counts mean that a difference from further up has changed some of the inputs.
        return self.counts[0] == self.counts[1] or self.symptom is Symptom.UNSEEDED

    def origin(self) -> Origin:
        first_draw = self.site if self.site.seeding else None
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
            first_draw=first_draw,
            left_torch=True,
        )


class Pools:
    """Sums up the pooled events of all processes in groups, and finds an origin in each group whose sums differ."""

    def __init__(self, senders: Senders) -> None:
        self.senders = senders
        self.groups: dict[Hashable, _Group] = {}
        # Each allocation that nothing has written yet has a group here, by its storage. It counts once an op reads it.
        self.unwritten: dict[int, _Group] = {}
        # New ids for storages start beyond any real address.
        self.new_ids = itertools.count(1 << 64)
        # These are the new ids of the second run's storages that a pool has written.
        self.written: set[int] = set()
        # The second run's pools ran this many ops, in these phases.
        self.ops = 0
        self.phases: set[Phase] = set()

    def sift(self, trace: Trace, events: Iterable[Event], run: int) -> Iterator[Event]:
        """Take in the pooled events of one process, and yield the others."""
        return _Sieve(self, trace, run).sift(events)

    def origins(self) -> list[Origin]:
        """Return the origin of the first differing group for each symptom, place and module."""
        # Going backward lets the first group of each key replace the later ones.
        first_groups = {}
        for group in reversed(self.groups.values()):
            if group.differs:
                first_groups[group.symptom, group.site.place, group.site.module] = group
        return [group.origin() for group in reversed(first_groups.values())]


class _Exposure(NamedTuple):
    """Memory that code outside torch can write."""

    # This site handed the memory over. It is None if torch adopted the memory from that code.
    handover: Site | None
    # The memory had this value at that time.
    value: Value


class _Sieve:
    """Goes through the events of one process in one run, and adds the pooled ones to their groups."""

    def __init__(self, pools: Pools, trace: Trace, run: int) -> None:
        self._pools = pools
        self._trace = trace
        self._run = run
        # A pool has written these storages, and no other event has used them since.
        self._just_written: set[int] = set()
        # Such a storage gets a new id, or it would pass for the dead tensor that last had its own.
        self._new_ids: dict[int, int] = {}
        self._exposed: dict[int, _Exposure] = {}
        # This maps a storage to the value with which a pooled op has filled all of it.
        self._whole_values: dict[int, Value] = {}

    def sift(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            site = event.site
            if self._exposed or site.kind in _EXPOSING:
                self._follow_exposed(event)
            if self._whole_values or site.pooled:
                self._follow_views(event)
            if site.pooled:
                self._take(event)
            elif self._new_ids or self._just_written:
                yield self._with_new_ids(event)
            else:
                yield event

    def _take(self, event: Event) -> None:
        """Take in a pooled event."""
        site = event.site
        self._add_to_groups(event)
        if site.kind is not Kind.EXIT:
            self._just_written.update(value[STORAGE] for value in event.outputs if value[STORAGE] > 0)
        if self._run == 1:
            if site.kind is Kind.OP:
                self._pools.ops += 1
            self._pools.phases.add(site.phase)
            self._follow_allocations(event)

    def _with_new_ids(self, event: Event) -> Event:
        """Return an event that is not pooled, with a new id for each storage that a pool has written."""
        for storage in self._just_written.intersection(value[STORAGE] for value in event.inputs):
            self._new_ids[storage] = next(self._pools.new_ids)
            if self._run == 1:
                self._pools.written.add(self._new_ids[storage])
        self._just_written.difference_update(value[STORAGE] for value in (*event.inputs, *event.outputs))
        inputs = _renamed(event.inputs, self._new_ids)
        outputs = _renamed(event.outputs, self._new_ids)
        return event._replace(inputs=inputs, outputs=outputs)

    def _add_to_groups(self, event: Event) -> None:
        """Add a pooled event to one group for each symptom that it could show."""
        site = event.site
        kind = site.kind
        if site.seeding:
            self._add(event, seeding_symptom(site), None, event.inputs[-1:])
        if kind is Kind.FILE:
            self._add(event, Symptom.FILE, None, event.inputs)
        elif kind is Kind.ENTRY:
            self._add(event, Symptom.ENTRY, None, event.outputs)
        elif kind is Kind.EXIT:
            # The outputs of an exit are the values that entered the module, and its inputs those that leave it.
            slots = range(len(event.inputs))
            self._add(event, Symptom.UNSEEN_WRITE, _fingerprints(event.outputs), event.inputs, slots=slots)
        elif kind is Kind.DELIVERY:
            sent = self._pools.senders.inputs(event, self._run)
            if sent is not None:
                self._add(event, Symptom.COLLECTIVE, sent, event.outputs)
        elif kind is Kind.OP or kind is Kind.COMPILED:
            self._add_op(event)

    def _add_op(self, event: Event) -> None:
        inputs = _fingerprints(event.inputs)
        if event.site.op.startswith("aten."):
            symptom = Symptom.KERNEL
            # No race changes a shape, so the shapes of the outputs count among the constants.
            constants = hash((event.constants, *(value[FORM] for value in event.outputs)))
        else:
            symptom = Symptom.OPAQUE
            constants = hash((event.constants,))
        self._add(event, symptom, (constants, inputs), event.outputs)
        self._add(event, Symptom.CONSTANT, inputs, [(constants,)])

    def _add(self, event: Event, symptom: Symptom, given: Hashable, values: list[Value], **details: Any) -> None:
        """Add an event to its group. For the same `given`, both runs should have the same values."""
        groups = self._pools.groups
        key = (symptom, event.site.key, self._trace.rank, given)
        group = groups.get(key)
        if group is None:
            if len(groups) >= MAX_GROUPS:
                return
            group = _Group(symptom, event.site, event.step, self._trace, **details)
            groups[key] = group
        group.counts[self._run] += 1
        group.sums[self._run] += hash(_fingerprints(values))

    def _follow_exposed(self, event: Event) -> None:
        """Follow memory that other code can write. What it has written shows where it is first read."""
        site = event.site
        # A handover is also recorded as a read, which must not count as the first use of the memory.
        if site.kind is Kind.OP or (site.kind is Kind.RESULT and site.op != Role.READ):
            for slot, value in enumerate(event.inputs):
                exposure = self._exposed.pop(value[STORAGE], None)
                if exposure and site.pooled:
                    self._add_exposed_input(event, slot, exposure)
        for value in event.outputs:
            self._exposed.pop(value[STORAGE], None)
        if site.kind is Kind.ADOPT:
            self._exposed |= {value[STORAGE]: _Exposure(None, value) for value in event.outputs}
        elif site.kind is Kind.HANDOVER:
            self._exposed |= {value[STORAGE]: _Exposure(site, value) for value in event.inputs}

    def _add_exposed_input(self, event: Event, slot: int, exposure: _Exposure) -> None:
        value = event.inputs[slot]
        handover, before = exposure
        if handover is None:
            self._add(event, Symptom.UNTRACED, slot, [value], slots=[slot])
        elif _is_same_view(before, value) and before != value:
            given = (slot, before[FINGERPRINT])
            self._add(event, Symptom.UNSEEN_WRITE, given, [value], slots=[slot], handover=handover)

    def _follow_views(self, event: Event) -> None:
        """Group the parts that pooled ops take of a tensor. Of equal tensors, both runs should take the same."""
        kind = event.site.kind
        is_pooled_op = kind is Kind.OP and event.site.pooled
        if is_pooled_op:
            for slot, value in enumerate(event.inputs):
                whole = self._whole_values.get(value[STORAGE])
                if whole and not _is_same_view(whole, value):
                    self._add(event, Symptom.VIEW, (slot, whole[FINGERPRINT]), [value], slots=[slot])
        elif kind is Kind.HANDOVER:
            for value in event.inputs:
                self._whole_values.pop(value[STORAGE], None)
        if kind is not Kind.EXIT:
            for value in event.outputs:
                self._whole_values.pop(value[STORAGE], None)
                if is_pooled_op and value[STORAGE] > 0 and not is_partial(value):
                    self._whole_values[value[STORAGE]] = value

    def _follow_allocations(self, event: Event) -> None:
        """Add a differing group for each allocation that an op reads before anything has written it."""
        unwritten = self._pools.unwritten
        if event.site.kind is Kind.OP:
            for value in event.inputs:
                if group := unwritten.get(value[STORAGE]):
                    self._pools.groups[group.site.key] = group
        for value in event.outputs:
            unwritten.pop(value[STORAGE], None)
            if event.site.kind is Kind.EMPTY and value[FINGERPRINT]:
                group = _Group(Symptom.UNINITIALIZED, event.site, event.step, self._trace, sums=[0, 1])
                unwritten[value[STORAGE]] = group


def _is_same_view(one: Value, other: Value) -> bool:
    return one[FORM] == other[FORM] and one[OFFSET] == other[OFFSET]


def _renamed(values: list[Value], new_ids: dict[int, int]) -> list[Value]:
    return [(value[FINGERPRINT], new_ids.get(value[STORAGE], value[STORAGE]), *value[FORM:]) for value in values]


def _fingerprints(values: Iterable[Value]) -> tuple[int, ...]:
    return tuple(value[FINGERPRINT] for value in values)
