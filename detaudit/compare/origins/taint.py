"""Follows differences from where they start to the results, through the storages that hold them.

A *taint* is a set of origins, as the bits of an integer. The events of both runs are taken in order, and then:

1. Each storage's taint names the origins of whatever differs in it. A write replaces the taint, or adds to it if it
   covers only part of the storage. A whole write of equal values clears it.
2. A taint counts only where a value is seen to differ. So a difference that has died out blames nothing.
3. Every difference has a taint. One that no tainted input explains starts a new origin, on the spot.

So the taint of a differing result has exactly the origins that reach it through tensors. A difference that leaves
torch, as through `.item()`, starts a new origin where it comes back, and the search links the two by experiment.

Where ops were not recorded, nothing can be followed. Whatever differs there, or may have come from there, gets an
origin with the symptom `UNLOCATED`, which blames no line.
"""

import os

from detaudit.causes.origin import Origin, Symptom, seeding_symptom
from detaudit.compare.origins.found import FoundOrigins, has_origin
from detaudit.compare.origins.generators import Generators
from detaudit.compare.origins.senders import Senders
from detaudit.compare.origins.sightings import Sightings
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.collective_calls import identity_of
from detaudit.trace.events import FINGERPRINT, FORM, NO_STORAGE, OFFSET, STORAGE, Event, Value, is_partial, is_unread
from detaudit.trace.reader import Trace
from detaudit.trace.sites import Kind, Site

# The code in this file unpacks the tensors that another process has sent.
_RECEIVING = os.path.join("torch", "multiprocessing", "reductions.py")
_WRITERS = (Kind.OP, Kind.COMPILED, Kind.EMPTY, Kind.ENTRY)
# An origin with one of these symptoms is reported only if its values were read. Every allocation differs, for example,
# since each run fills it with another value.
_HARMLESS_UNLESS_READ = (Symptom.UNINITIALIZED, Symptom.RECEIVED)


class Taints:
    """The taints of one process. `a` and `x` are the first run's event and value, `b` and `y` the second's."""

    def __init__(self, first: Trace, second: Trace, written_by_pools: set[int], senders: Senders) -> None:
        self.found = FoundOrigins(first, second)
        self._generators = Generators(self.found)
        self._sightings = Sightings()
        self._senders = senders
        # A pool has written these storages of the second run at some time.
        self._written_by_pools = written_by_pools

        # This is the taint of the latest event's inputs.
        self.incoming = 0
        # This taint has the origins whose values were read into Python, or by code outside torch.
        self.left_torch = 0
        # These two have the origins that reach a saved value, and those that reach any event's input.
        self._saved = 0
        self._read = 0
        # While events that only one run has come in a row, this is the taint of their common origin.
        self._parting = 0

        # Each run has its own map from a storage to its taint.
        self._in_first: dict[int, int] = {}
        self._in_second: dict[int, int] = {}
        # This maps each storage of the first run to the same storage in the second.
        self._partner: dict[int, int] = {}
        # The second run last laid a tensor over outside memory in this storage.
        self._last_adopted: int | None = None
        # This has the site at which each storage of the second run was given to code outside torch.
        self._handovers: dict[int, Site] = {}
        self._last_handover: Site | None = None
        # Collectives that have yet to deliver are kept by the second run's output storage, and then by call number.
        self._awaited: dict[int, dict[int, Event]] = {}
        # The collectives with these call numbers had differing inputs in this process.
        self._sent_differences: set[int] = set()

    def pair(self, a: Event, b: Event) -> list[int]:
        """Take in an event of both runs, and return the taint of each input."""
        self.found.position += 1
        self.found.started = 0
        self.incoming = 0
        self._parting = 0
        kind = a.site.kind
        if kind is Kind.DRAW or kind is Kind.FILE:
            if not a.has_inputs_of(b):
                symptom = Symptom.FILE if kind is Kind.FILE else seeding_symptom(b.site)
                self.found.add(symptom, b, first_draw=b.site)
            return []
        is_draw = a.site.random and b.site.random
        # The last input of a random op is the generator's state, which `_draw` follows.
        inputs = a.inputs[:-1] if is_draw else a.inputs
        taints: list[int] = []
        for x, y in zip(inputs, b.inputs, strict=False):
            taint = 0
            if x[FINGERPRINT] != y[FINGERPRINT] or x[FORM] != y[FORM]:
                taint = self._differing_input(b, len(taints), x, y)
                self.incoming |= taint
                self._read |= taint
            taints.append(taint)
        if kind in _WRITERS:
            self._write(a, b, self.incoming, is_draw)
        else:
            self._other_event(a, b, self.incoming)
        return taints

    def _other_event(self, a: Event, b: Event, taint: int) -> None:
        """Take in an event that is no op or allocation. `taint` is that of its inputs."""
        kind = a.site.kind
        if kind is Kind.ENTER:
            # A live model's tensors are older than the trace, so no write has paired their storages.
            for x, y in zip(a.inputs, b.inputs, strict=False):
                self._partner.setdefault(x[STORAGE], y[STORAGE])
        elif kind is Kind.READ:
            self._leave_torch(taint)
        elif kind is Kind.HANDOVER:
            self._leave_torch(taint)
            storage = b.inputs[0][STORAGE]
            self._partner.setdefault(a.inputs[0][STORAGE], storage)
            self._handovers[storage] = b.site
            self._last_handover = b.site
        elif kind is Kind.RESULT and b.site.op == Role.SAVED:
            self._saved |= taint
        elif kind is Kind.ADOPT:
            self._adopt(a, in_first=True)
            self._adopt(b, in_first=False)
        elif kind is Kind.COLLECTIVE:
            self._send(a, b, taint)
        elif kind is Kind.DELIVERY:
            self._deliver(a, b)

    def _leave_torch(self, taint: int) -> None:
        if new := taint & ~self.left_torch:
            self.left_torch |= new
            for origin in self.found.of(new):
                origin.left_at = self.found.position

    def alone(self, event: Event, in_first: bool) -> int:
        """Take in an event that only one run has, and return its taint. Such events in a row share one origin."""
        self.found.position += 1
        if event.site.kind not in (*_WRITERS, Kind.ADOPT, Kind.RESULT):
            return 0
        self.found.started = 0
        if any(frame.file.endswith(_RECEIVING) for frame in event.site.stack):
            # What another process sends may be unpacked a step sooner or later. It is compared where it is used.
            self._adopt(event, in_first)
            return 0
        if not self._parting:
            self._parting = self.found.add(Symptom.PARTING, event, only_in_first=in_first)
        origin = self.found.only(self._parting)
        if origin.only_in_first != in_first and origin.counterpart is None:
            origin.counterpart = event.site
        storages = self._in_first if in_first else self._in_second
        if _only_moves(event) and storages.get(event.inputs[0][STORAGE]):
            # A run on another device has copies of its own, which pass on the difference that they are given.
            moved = storages[event.inputs[0][STORAGE]]
            storages[event.outputs[0][STORAGE]] = moved
            return moved
        for value in event.outputs:
            _overwrite(storages, value, self._parting)
        return self._parting

    def pair_without_ops(self, a: Event, b: Event) -> int:
        """Take in a result that either run made while its ops were not recorded, and return its taint."""
        self.found.position += 1
        self._forget_memory()
        has_equal_values = a.inputs == b.inputs or a.has_inputs_of(b)
        if has_equal_values and a.constants == b.constants:
            return 0
        return self.found.add(Symptom.UNLOCATED, b)

    def alone_without_ops(self, event: Event, in_first: bool) -> int:
        """Return the taint of a result that only one run has, and whose ops were not recorded."""
        return self.found.add(Symptom.UNLOCATED, event, only_in_first=in_first)

    def _forget_memory(self) -> None:
        """Drop what is known of storages and generators, since anything may have been written."""
        self.found.has_unrecorded_ops = True
        self._sightings = Sightings()
        self._generators.forget()
        for known in (self._in_first, self._in_second, self._partner, self._awaited, self._handovers):
            known.clear()

    def finish(self, relevant: int) -> list[Origin]:
        """Return the origins, marked by whether they are in `relevant`, the taint of the results that differ."""
        kept = []
        for index, origin in enumerate(self.found.origins):
            origin.relevant = has_origin(relevant, index)
            origin.left_torch = has_origin(self.left_torch, index)
            origin.is_saved = has_origin(self._saved, index)
            if origin.symptom not in _HARMLESS_UNLESS_READ or has_origin(self._read, index):
                kept.append(origin)
        return kept

    def _stored_taint(self, x: Value, y: Value) -> int:
        return self._in_first.get(x[STORAGE], 0) | self._in_second.get(y[STORAGE], 0)

    def _store_taint(self, x: Value, y: Value, taint: int) -> None:
        self._in_first[x[STORAGE]] = taint
        self._in_second[y[STORAGE]] = taint

    def _clear_taint(self, x: Value, y: Value) -> None:
        self._in_first.pop(x[STORAGE], None)
        self._in_second.pop(y[STORAGE], None)

    def _differing_input(self, event: Event, slot: int, x: Value, y: Value) -> int:
        """Return the taint of an input that differs: its storage's, or else that of a new origin."""
        # This is scratch memory. It differs only if the other recording is from a release that hashed it.
        if is_unread(x) or is_unread(y):
            return 0
        has_storage = x[STORAGE] != NO_STORAGE or y[STORAGE] != NO_STORAGE
        taint = self._stored_taint(x, y) if has_storage else 0
        for call in self._awaited.get(y[STORAGE], {}).values():
            taint |= self.found.add(Symptom.RECEIVED, call)
            self._store_taint(x, y, taint)
        if taint:
            return taint
        if taint := self._sightings.taint_of(x, y):
            # The storage was adopted as if it were new, but it still holds the values that differed before.
            self._partner[x[STORAGE]] = y[STORAGE]
            self._store_taint(x, y, taint)
            return taint
        return self._unexplained_input(event, slot, x, y, has_storage)

    def _unexplained_input(self, event: Event, slot: int, x: Value, y: Value, has_storage: bool) -> int:
        """Start an origin for an input that differs although no event has written a difference into it."""
        partner = self._partner.get(x[STORAGE]) if has_storage else None
        symptom = self._input_symptom(event.site, x, y, partner)
        handover = self._handovers.get(y[STORAGE])
        taint = self.found.add(symptom, event, shapes=self.found.shapes(x, y), handover=handover)
        origin = self.found.only(taint)
        origin.slots.add(slot)
        if partner is None and y[STORAGE] == self._last_adopted:
            origin.adopted = True
        # If the program only chose other memory, the storages themselves may well be equal.
        if has_storage and symptom not in (Symptom.SWAP, Symptom.VIEW):
            self._store_taint(x, y, taint)
            self._sightings.add(x, y, taint)
        return taint

    def _input_symptom(self, site: Site, x: Value, y: Value, partner: int | None) -> Symptom:
        """Return how an unexplained input came to differ. `partner` is the storage that the second run should have."""
        storage = y[STORAGE]
        is_from_pool = storage in self._written_by_pools and storage not in self._handovers
        if partner is None or is_from_pool:
            return Symptom.UNTRACED
        if partner != storage:
            # If an op, a read or a save gets another tensor, the program chose it. Any other result may be a copy that
            # was made unseen.
            may_be_copy = site.kind is Kind.RESULT and site.op not in READ_OR_SAVED
            return Symptom.UNTRACED if may_be_copy else Symptom.SWAP
        if x[FORM] == y[FORM] and x[OFFSET] == y[OFFSET]:
            return Symptom.UNSEEN_WRITE
        return Symptom.VIEW

    def _write(self, a: Event, b: Event, taint: int, is_draw: bool) -> None:
        """Give the outputs that differ the taint of the inputs, and clear those that are equal."""
        if taint and a.constants != b.constants:
            self.found.add_hidden_constant(b)
        if len(a.inputs) != len(b.inputs) and not taint:
            taint = self.found.add(Symptom.PARTING, b)
        outputs = a.outputs
        if is_draw:
            taint |= self._draw(a, b, taint)
            outputs = outputs[:-1]
        for x, y in zip(outputs, b.outputs, strict=False):
            first_storage = x[STORAGE]
            second_storage = y[STORAGE]
            self._partner[first_storage] = second_storage
            if self._awaited and not is_partial(y):
                self._awaited.pop(second_storage, None)
            differs = x[FINGERPRINT] != y[FINGERPRINT] or x[FORM] != y[FORM]
            if differs and not (is_unread(x) or is_unread(y)):
                if not taint:
                    taint = self._unexplained_output(a, b, x, y)
                kept = self._stored_taint(x, y) if is_partial(x) else 0
                self._store_taint(x, y, taint | kept)
                self._sightings.add(x, y, taint | kept)
            elif (first_storage in self._in_first or second_storage in self._in_second) and not is_partial(x):
                self._clear_taint(x, y)
                self._sightings.forget(second_storage)
        if self._handovers and b.outputs:
            self._handovers.pop(b.outputs[0][STORAGE], None)

    def _unexplained_output(self, a: Event, b: Event, x: Value, y: Value) -> int:
        """Start an origin for an output that differs although no input does."""
        site = b.site
        shapes = self.found.shapes(x, y)
        if site.kind is Kind.ENTRY:
            return self.found.add(Symptom.ENTRY, b, shapes=shapes, handover=self._handover_around(site))
        is_torchs_op = site.op.startswith("aten.")
        # No race changes a shape. An op such as `zeros_like` takes that from an argument that it does not read.
        was_given_other_shape = shapes is not None and (is_torchs_op or site.kind is Kind.EMPTY)
        if a.constants != b.constants or was_given_other_shape:
            return self.found.add(Symptom.CONSTANT, b, shapes=shapes)
        if site.kind is Kind.EMPTY:
            return self.found.add(Symptom.UNINITIALIZED, b)
        symptom = Symptom.KERNEL if is_torchs_op else Symptom.OPAQUE
        return self.found.add(symptom, b, shapes=shapes)

    def _handover_around(self, site: Site) -> Site | None:
        """Return the latest handover, if it is inside the same module or Function as this site."""
        handover = self._last_handover
        if handover and site.boundary and handover.boundary == site.boundary:
            return handover
        return None

    def _draw(self, a: Event, b: Event, taint: int) -> int:
        """Take in a draw whose other inputs have `taint`, and return the taint that the generator gives."""
        x = a.inputs[-1]
        y = b.inputs[-1]
        # The generator itself has a taint if only one run has drawn from it.
        lone_draws_taint = self._stored_taint(x, y)
        self._clear_taint(x, y)
        return self._generators.draw(a, b, taint, lone_draws_taint)

    def _adopt(self, event: Event, in_first: bool) -> None:
        """Take in a tensor that is laid over memory from elsewhere, and drop what was known of that storage id."""
        # The memory is new, whatever had its id before. Only a deep copy adopts what it has just written.
        stack = event.site.stack
        is_new = not stack or stack[-1].function != "__deepcopy__"
        for value in event.outputs:
            storage = value[STORAGE]
            if in_first:
                self._partner.pop(storage, None)
                if is_new:
                    self._in_first.pop(storage, None)
            else:
                self._last_adopted = storage
                if is_new:
                    self._in_second.pop(storage, None)
                    self._awaited.pop(storage, None)

    def _send(self, a: Event, b: Event, taint: int) -> None:
        """Take in the call of a collective. Until it delivers, whatever differs in its outputs has been received."""
        # Buffers are padded with unwritten memory. If that does matter, holding the allocation shows so.
        taint &= ~self.found.with_symptom(Symptom.UNINITIALIZED)
        self._leave_torch(taint)
        number = identity_of(b).number
        if taint:
            self._sent_differences.add(number)
        for x in a.outputs:
            if x[STORAGE] != NO_STORAGE:
                _overwrite(self._in_first, x, taint)
        for y in b.outputs:
            if y[STORAGE] != NO_STORAGE:
                _overwrite(self._in_second, y, taint)
                other_calls = self._awaited.get(y[STORAGE], {}) if is_partial(y) else {}
                self._awaited[y[STORAGE]] = other_calls | {number: b}

    def _deliver(self, a: Event, b: Event) -> None:
        """Take in the outputs of a collective. It is their origin only if no rank sent anything different."""
        number = b.constants
        for x, y in zip(a.outputs, b.outputs, strict=False):
            self._partner[x[STORAGE]] = y[STORAGE]
            self._awaited.get(y[STORAGE], {}).pop(number, None)
            if x[FINGERPRINT] != y[FINGERPRINT] or x[FORM] != y[FORM]:
                taint = self._stored_taint(x, y)
                self.incoming |= taint
                if not taint or number not in self._sent_differences:
                    had_equal_inputs = x[FORM] == y[FORM] and self._senders.agree(a, b)
                    symptom = Symptom.COLLECTIVE if had_equal_inputs else Symptom.RECEIVED
                    taint |= self.found.add(symptom, b)
                self._store_taint(x, y, taint)
            elif not is_partial(x):
                self._clear_taint(x, y)


def _overwrite(storages: dict[int, int], written: Value, taint: int) -> None:
    """Give one run's storage the taint of a write. A write that covers only part of it keeps the earlier taint too."""
    if is_partial(written):
        taint |= storages.get(written[STORAGE], 0)
    storages[written[STORAGE]] = taint


def _only_moves(event: Event) -> bool:
    """Return whether the event is a copy with the very bytes of its source, as from one device to another."""
    is_copy = event.site.op == "aten._to_copy" and len(event.inputs) == len(event.outputs) == 1
    return is_copy and event.inputs[0][FINGERPRINT] == event.outputs[0][FINGERPRINT]
