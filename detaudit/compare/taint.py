"""Follows differences from where they start to the results, through the storages that hold them.

A *taint* is a set of origins, as the bits of an integer. The events of both runs are taken in order, and then:

1. Each storage's taint names the origins of whatever differs in it. A write replaces the taint, or adds to it if it
   covers only part of the storage. A whole write of equal values clears it.
2. A taint counts only where a value is seen to differ. So a difference that has died out blames nothing.
3. No difference is without a taint. One that no tainted input explains starts a new origin, on the spot.

So the taint of a differing result has exactly the origins that reach it through tensors. A difference that leaves
torch, as through `.item()`, starts a new origin where it comes back, and the search links the two by experiment.

Where ops were not recorded, nothing can be followed. Whatever differs there, or may have come from there, gets an
origin that is *unwatched*, and blames no line.
"""

import os
from typing import Any, NamedTuple

from detaudit.causes.origin import Origin, Symptom, seeding_symptom
from detaudit.compare.collectives import Senders
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.events import FINGERPRINT, FORM, NO_STORAGE, OFFSET, STORAGE, Event, Value, is_partial, is_unread
from detaudit.trace.reader import Trace
from detaudit.trace.sites import Kind, Site
from detaudit.trace.tickets import ticket_of

# This taint has every bit set. It is used where differences are not followed.
ANY_ORIGIN = -1
REMEMBERED_STATES = 4096
# After steps without recorded ops, these symptoms may only be the effect of what happened in those steps.
_ECHOES = (Symptom.UNTRACED, Symptom.RECEIVED, Symptom.RESEEDED, Symptom.SHARED)
_RECEIVING = os.path.join("torch", "multiprocessing", "reductions.py")
_WRITERS = (Kind.OP, Kind.COMPILED, Kind.EMPTY, Kind.ENTRY)


class _Drift(NamedTuple):
    """Why a generator's state differs: it already did at `first_draw`, or else the origins in `taint` caused it."""

    first_draw: Site | None = None
    taint: int = 0


class _Sightings:
    """The values that were last seen to differ in each storage, with their taints.

    A new storage often gets the id of a dead one, so `set_` drops the taint of what it adopts. But it may also be given
    memory that is in use. If a read then finds the very values that differed there before, it was such memory.
    """

    def __init__(self) -> None:
        # The keys are the second run's storage, and then the offset in it.
        self._latest: dict[int, dict[int, tuple[Value, int]]] = {}

    def add(self, x: Value, y: Value, taint: int) -> None:
        self._latest.setdefault(y[STORAGE], {})[y[OFFSET]] = self._key(x, y), taint

    def forget(self, storage: int) -> None:
        self._latest.pop(storage, None)

    def taint_of(self, x: Value, y: Value) -> int:
        """Return the taint with which these very values were last seen here, or 0."""
        key, taint = self._latest.get(y[STORAGE], {}).get(y[OFFSET], (None, 0))
        return taint if key == self._key(x, y) else 0

    @staticmethod
    def _key(x: Value, y: Value) -> Value:
        return x[STORAGE], x[FINGERPRINT], y[FINGERPRINT]


class Taints:
    """The taints of one process. `a` and `x` are the first run's event and value, `b` and `y` the second's."""

    def __init__(self, first: Trace, second: Trace, pooled: set[int], senders: Senders) -> None:
        # A pool has written these storages of the second run at some time.
        self._pooled = pooled
        self._traces, self._senders = (first, second), senders
        self.origins: list[Origin] = []
        # These three taints have the origins that were read into Python or by code outside torch, those that reach a
        # saved value, and those that any event has read.
        self.left_torch = 0
        self._saved = 0
        self.read = 0
        # `incoming` is the taint of the latest event's inputs, and `started` has the origins that begin at that event.
        self.incoming = 0
        self.started = 0
        self._bits: dict[tuple[object, ...], int] = {}
        # Each run has its own map from a storage to its taint.
        self._in_first: dict[int, int] = {}
        self._in_second: dict[int, int] = {}
        # This maps each storage of the first run to the same storage in the second.
        self._partner: dict[int, int] = {}
        # The second run last laid a tensor over outside memory in this storage.
        self._adopted: int | None = None
        self._sightings = _Sightings()
        # Collectives that have yet to deliver are kept by the second run's output storage, and then by call number.
        self._awaited: dict[int, dict[int, Event]] = {}
        # The collectives with these call numbers had differing inputs in this process.
        self._sent_differences: set[int] = set()
        self._handovers: dict[int, Site] = {}
        self._last_handover: Site | None = None
        # Generators whose states differ are kept by their id in the second run, and also by the pair of states.
        self._generators: dict[int, _Drift] = {}
        self._states: dict[tuple[int, int], _Drift] = {}
        self._position = 0
        # While events that only one run has come in a row, this is the taint of their common origin.
        self._parting = 0
        # Some ops have gone unrecorded so far.
        self._has_gap = False

    def in_gap(self, a: Event, b: Event) -> int:
        """Take in a result that either run made while its ops were not recorded, and return its taint."""
        self._position += 1
        self._forget()
        same = a.constants == b.constants and (a.inputs == b.inputs or a.has_inputs_of(b))
        return 0 if same else self._origin(Symptom.UNWATCHED, b)

    def alone_in_gap(self, event: Event, in_first: bool) -> int:
        """Return the taint of a result that only one run has, and whose ops were not recorded."""
        return self._origin(Symptom.UNWATCHED, event, only_in_first=in_first)

    def _forget(self) -> None:
        """Drop what is known of storages and generators, since anything may have been written."""
        self._has_gap = True
        self._sightings = _Sightings()
        for known in (self._in_first, self._in_second, self._partner, self._awaited, self._handovers, self._generators):
            known.clear()

    def pair(self, a: Event, b: Event) -> list[int]:
        """Take in an event of both runs, and return the taint of each input."""
        self._position += 1
        self._parting = self.started = self.incoming = 0
        kind = a.site.kind
        if kind is Kind.DRAW or kind is Kind.FILE:
            if not a.has_inputs_of(b):
                self._origin(Symptom.FILE if kind is Kind.FILE else seeding_symptom(b.site), b, first_draw=b.site)
            return []
        random = a.site.random and b.site.random
        # The last input of a random op is the generator's state, which `_draw` follows.
        count = len(a.inputs) - 1 if random else len(a.inputs)
        taints = [
            self._input(b, slot, x, y) if x[FINGERPRINT] != y[FINGERPRINT] or x[FORM] != y[FORM] else 0
            for slot, x, y in zip(range(count), a.inputs, b.inputs, strict=False)
        ]
        taint = 0
        for each in taints:
            taint |= each
        self.read |= taint
        self.incoming = taint
        if kind in _WRITERS:
            self._write(a, b, taint, random)
        elif kind is Kind.ENTER:
            # A live model's tensors are older than the trace, so no write has paired their storages.
            for x, y in zip(a.inputs, b.inputs, strict=False):
                self._partner.setdefault(x[STORAGE], y[STORAGE])
        elif kind is Kind.READ or kind is Kind.HANDOVER:
            self.left_torch |= taint
            if kind is Kind.HANDOVER:
                self._partner.setdefault(a.inputs[0][STORAGE], b.inputs[0][STORAGE])
                self._handovers[b.inputs[0][STORAGE]] = self._last_handover = b.site
        elif kind is Kind.RESULT and b.site.op == Role.SAVED:
            self._saved |= taint
        elif kind is Kind.ADOPT:
            self._adopt(a, in_first=True)
            self._adopt(b, in_first=False)
        elif kind is Kind.COLLECTIVE:
            self._send(a, b, taint)
        elif kind is Kind.DELIVERY:
            self._deliver(a, b)
        return taints

    def alone(self, event: Event, in_first: bool) -> int:
        """Take in an event that only one run has, and return its taint. Such events in a row share one origin."""
        self._position += 1
        if event.site.kind not in (*_WRITERS, Kind.ADOPT, Kind.RESULT):
            return 0
        self.started = 0
        if any(frame.file.endswith(_RECEIVING) for frame in event.site.stack):
            # What another process sends may be unpacked a step sooner or later. It is compared where it is used.
            self._adopt(event, in_first)
            return 0
        self._parting = self._parting or self._origin(Symptom.PARTING, event, only_in_first=in_first)
        parting = self._only(self._parting)
        if parting.only_in_first != in_first and parting.counterpart is None:
            parting.counterpart = event.site
        storages = self._in_first if in_first else self._in_second
        if _only_moves(event) and (moved := storages.get(event.inputs[0][STORAGE])):
            # A run on another device has copies of its own, which pass on the difference that they are given.
            storages[event.outputs[0][STORAGE]] = moved
            return moved
        for value in event.outputs:
            storages[value[STORAGE]] = self._parting | (storages.get(value[STORAGE], 0) if is_partial(value) else 0)
        return self._parting

    def origins_of(self, taint: int) -> list[Origin]:
        return [origin for index, origin in enumerate(self.origins) if _has(taint, index)]

    def _of(self, x: Value, y: Value) -> int:
        return self._in_first.get(x[STORAGE], 0) | self._in_second.get(y[STORAGE], 0)

    def _only(self, taint: int) -> Origin:
        """Return the origin of a taint that has just one."""
        return self.origins[taint.bit_length() - 1]

    def outside(self, event: Event) -> int:
        """Return the taint of a result that differs in something other than its tensors."""
        return self._origin(Symptom.CONSTANT, event)

    def _input(self, event: Event, slot: int, x: Value, y: Value) -> int:
        """Return the taint of an input that differs: its storage's, or else that of a new origin."""
        # This is scratch memory, which only older recordings have hashed.
        if is_unread(x) or is_unread(y):
            return 0
        stored = x[STORAGE] != NO_STORAGE or y[STORAGE] != NO_STORAGE
        taint = self._of(x, y) if stored else 0
        for call in self._awaited.get(y[STORAGE], {}).values():
            taint |= self._origin(Symptom.RECEIVED, call)
            self._in_first[x[STORAGE]] = self._in_second[y[STORAGE]] = taint
        if taint:
            return taint
        # The storage was adopted as if it were new, but it still holds the values that differed before.
        if taint := self._sightings.taint_of(x, y):
            self._partner[x[STORAGE]] = y[STORAGE]
            self._in_first[x[STORAGE]] = self._in_second[y[STORAGE]] = taint
            return taint
        partner = self._partner.get(x[STORAGE]) if stored else None
        # If a read or a save gets another tensor, the program chose it. Any other result may be a copy made unseen.
        copied = event.site.kind is Kind.RESULT and event.site.op not in READ_OR_SAVED and partner != y[STORAGE]
        if partner is None or copied or (y[STORAGE] in self._pooled and y[STORAGE] not in self._handovers):
            symptom = Symptom.UNTRACED
        elif partner != y[STORAGE]:
            symptom = Symptom.SWAP
        else:
            symptom = Symptom.UNSEEN_WRITE if x[FORM] == y[FORM] and x[OFFSET] == y[OFFSET] else Symptom.VIEW
        taint = self._origin(symptom, event, shapes=self._shapes(x, y), handover=self._handovers.get(y[STORAGE]))
        origin = self._only(taint)
        origin.slots.add(slot)
        origin.adopted |= partner is None and y[STORAGE] == self._adopted
        if stored and symptom is not Symptom.SWAP and symptom is not Symptom.VIEW:
            self._in_first[x[STORAGE]] = self._in_second[y[STORAGE]] = taint
            self._sightings.add(x, y, taint)
        return taint

    def _write(self, a: Event, b: Event, taint: int, random: bool) -> None:
        """Give the outputs that differ the taint of the inputs, and clear those that are equal."""
        if len(a.inputs) != len(b.inputs) and not taint:
            taint = self._origin(Symptom.PARTING, b)
        if random:
            taint |= self._draw(a, b, taint)
        for x, y in zip(a.outputs[:-1] if random else a.outputs, b.outputs, strict=False):
            ours, theirs = x[STORAGE], y[STORAGE]
            self._partner[ours] = theirs
            if self._awaited and not is_partial(y):
                self._awaited.pop(theirs, None)
            differs = x[FINGERPRINT] != y[FINGERPRINT] or x[FORM] != y[FORM]
            if differs and not (is_unread(x) or is_unread(y)):
                taint = taint or self._unexplained(a, b, x, y)
                kept = self._of(x, y) if is_partial(x) else 0
                self._in_first[ours] = self._in_second[theirs] = taint | kept
                self._sightings.add(x, y, taint | kept)
            elif not is_partial(x) and (ours in self._in_first or theirs in self._in_second):
                self._in_first.pop(ours, None)
                self._in_second.pop(theirs, None)
                self._sightings.forget(theirs)
        if self._handovers and b.outputs:
            self._handovers.pop(b.outputs[0][STORAGE], None)

    def _unexplained(self, a: Event, b: Event, x: Value, y: Value) -> int:
        """Start an origin for an output that differs although no input does."""
        site, shapes = b.site, self._shapes(x, y)
        if site.kind is Kind.ENTRY:
            near = self._last_handover
            inside = near and site.boundary and near.boundary == site.boundary
            return self._origin(Symptom.ENTRY, b, shapes=shapes, handover=near if inside else None)
        is_torchs = site.op.startswith("aten.")
        # No race changes a shape. An op such as `zeros_like` takes that from an argument that it does not read.
        has_other_shape = shapes and (is_torchs or site.kind is Kind.EMPTY)
        if a.constants != b.constants or has_other_shape:
            return self._origin(Symptom.CONSTANT, b, shapes=shapes)
        if site.kind is Kind.EMPTY:
            return self._origin(Symptom.UNINITIALIZED, b)
        return self._origin(Symptom.KERNEL if is_torchs else Symptom.OPAQUE, b, shapes=shapes)

    def _draw(self, a: Event, b: Event, taint: int) -> int:
        """Follow a generator through a draw whose other inputs have `taint`, and return the taint that it gives."""
        x, y = a.inputs[-1], b.inputs[-1]
        before, after = (x[FINGERPRINT], y[FINGERPRINT]), (a.outputs[-1][FINGERPRINT], b.outputs[-1][FINGERPRINT])
        differed, differs = before[0] != before[1], after[0] != after[1]
        drift = self._drift(b.site, x, y) if differed else _Drift()
        drawn = drift.taint
        if drift.first_draw:
            drawn = self._origin(seeding_symptom(drift.first_draw), b, first_draw=drift.first_draw)
        self._in_first.pop(x[STORAGE], None)
        self._in_second.pop(y[STORAGE], None)
        if not differs:
            self._generators.pop(y[STORAGE], None)
            return drawn
        # The states were equal before this draw, so the runs drew different amounts.
        if not differed:
            drift = _Drift(taint=taint or self._origin(Symptom.CONSTANT, b))
        self._generators[y[STORAGE]] = self._states[after] = drift
        if differed:
            self._states[before] = drift
        while len(self._states) > REMEMBERED_STATES:
            del self._states[next(iter(self._states))]
        return drawn

    def _drift(self, site: Site, x: Value, y: Value) -> _Drift:
        """Return the reason why the generator states `x` and `y` differ at this draw."""
        # The program may have restored an earlier state, as checkpointing does.
        if restored := self._states.get((x[FINGERPRINT], y[FINGERPRINT])):
            return restored
        if not site.seeding and (continued := self._generators.get(y[STORAGE])):
            return continued
        # The generator itself has a taint if only one run has drawn from it.
        parted = self._of(x, y)
        return _Drift(taint=parted) if parted else _Drift(first_draw=site)

    def _adopt(self, event: Event, in_first: bool) -> None:
        """Take in a tensor that is laid over memory from elsewhere, and drop what was known of that storage id."""
        # The memory is new, whatever had its id before. Only a deep copy adopts what it has just written.
        is_new = not any(frame.function == "__deepcopy__" for frame in event.site.stack[-1:])
        for storage in (value[STORAGE] for value in event.outputs):
            if in_first:
                self._partner.pop(storage, None)
            else:
                self._adopted = storage
            if is_new:
                for known in (self._in_first,) if in_first else (self._in_second, self._awaited):
                    known.pop(storage, None)

    def _send(self, a: Event, b: Event, taint: int) -> None:
        """Take in the call of a collective. Until it delivers, whatever differs in its outputs has been received."""
        # Buffers are padded with unwritten memory. If that does matter, holding the allocation shows so.
        allocations = [index for index, each in enumerate(self.origins) if each.symptom is Symptom.UNINITIALIZED]
        taint &= ~sum(1 << index for index in allocations)
        self.left_torch |= taint
        for event, storages in ((a, self._in_first), (b, self._in_second)):
            for value in event.outputs:
                if value[STORAGE] != NO_STORAGE:
                    storages[value[STORAGE]] = taint | (storages.get(value[STORAGE], 0) if is_partial(value) else 0)
        if (ticket := ticket_of(b)) and taint:
            self._sent_differences.add(ticket.number)
        for value in b.outputs:
            if value[STORAGE] != NO_STORAGE:
                others = self._awaited.get(value[STORAGE], {}) if is_partial(value) else {}
                self._awaited[value[STORAGE]] = others | {ticket.number if ticket else 0: b}

    def _deliver(self, a: Event, b: Event) -> None:
        """Take in the outputs of a collective. It is their origin only if no rank sent anything different."""
        for x, y in zip(a.outputs, b.outputs, strict=False):
            ours, theirs = x[STORAGE], y[STORAGE]
            self._partner[ours] = theirs
            self._awaited.get(theirs, {}).pop(b.constants, None)
            if x[FINGERPRINT] != y[FINGERPRINT] or x[FORM] != y[FORM]:
                self.incoming |= (taint := self._of(x, y))
                if not taint or b.constants not in self._sent_differences:
                    own = x[FORM] == y[FORM] and self._senders.agree(a, b)
                    taint |= self._origin(Symptom.COLLECTIVE if own else Symptom.RECEIVED, b)
                self._in_first[ours] = self._in_second[theirs] = taint
            elif not is_partial(x):
                self._in_first.pop(ours, None)
                self._in_second.pop(theirs, None)

    def _shapes(self, x: Value, y: Value) -> tuple[str, str] | None:
        """Return the labels of both values, such as `f32[2,3]`, or None if they are equal."""
        ours, theirs = (trace.forms.get(value[FORM], "?") for trace, value in zip(self._traces, (x, y), strict=True))
        return None if ours == theirs else (ours, theirs)

    def _origin(self, symptom: Symptom, event: Event, **details: Any) -> int:
        """Return the taint of the origin with this symptom at this event's place, and add the origin if it is new."""
        site, trace = event.site, self._traces[0] if details.get("only_in_first") else self._traces[1]
        draw = details.get("first_draw")
        if self._has_gap and symptom in _ECHOES and site.kind is not Kind.DRAW:
            symptom = Symptom.UNWATCHED
        key = symptom, site.place, draw and draw.place, site.module, site.model
        if key not in self._bits:
            self._bits[key] = 1 << len(self.origins)
            inputs = event.inputs[:-1] if site.random else event.inputs
            tensors = {Kind.OP: inputs, Kind.DELIVERY: event.outputs}.get(site.kind, [])
            self.origins.append(
                Origin(
                    symptom=symptom,
                    site=site,
                    step=event.step,
                    position=self._position,
                    process=trace.process,
                    rank=trace.rank,
                    arguments=tuple(trace.forms.get(value[FORM], "?") for value in tensors[:8]),
                    **details,
                )
            )
        self.started |= self._bits[key]
        return self._bits[key]

    def finish(self, relevant: int) -> list[Origin]:
        """Return the origins, marked by whether they are in `relevant`, the taint of the results that differ."""
        for index, origin in enumerate(self.origins):
            origin.relevant = _has(relevant, index)
            origin.left_torch = _has(self.left_torch, index)
            origin.is_saved = _has(self._saved, index)
        # Every allocation differs, since each run fills it with another value. Only one that is read matters.
        unread = (Symptom.UNINITIALIZED, Symptom.RECEIVED)
        return [o for index, o in enumerate(self.origins) if o.symptom not in unread or _has(self.read, index)]


def _has(taint: int, index: int) -> bool:
    return bool(taint >> index & 1)


def _only_moves(event: Event) -> bool:
    """Return whether the event is a copy with the very bytes of its source, as from one device to another."""
    is_copy = event.site.op == "aten._to_copy" and len(event.inputs) == len(event.outputs) == 1
    return is_copy and event.inputs[0][FINGERPRINT] == event.outputs[0][FINGERPRINT]
