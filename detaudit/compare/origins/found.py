"""Lists the origins that have been found in one process, and gives each its bit in a taint."""

from typing import Any

from detaudit.causes.origin import Origin, Symptom
from detaudit.trace.events import FORM, Event, Value
from detaudit.trace.reader import Trace
from detaudit.trace.sites import Kind, Place

# This taint has every bit set. It is used where differences are not followed.
ANY_ORIGIN = -1
# After steps without recorded ops, these symptoms may only be the effect of what happened in those steps.
_POSSIBLE_EFFECTS = (Symptom.UNTRACED, Symptom.RECEIVED, Symptom.RESEEDED, Symptom.SHARED)
_MOST_ARGUMENTS = 8


class FoundOrigins:
    """The origins of one process. A *taint* is a set of them: an integer whose nth bit stands for the nth origin."""

    def __init__(self, first: Trace, second: Trace) -> None:
        self._first = first
        self._second = second
        self.origins: list[Origin] = []
        # This counts the events that have been taken in. It orders the origins.
        self.position = 0
        # This taint has the origins that begin at the latest event.
        self.started = 0
        self.has_unrecorded_ops = False
        self.hidden_constants: dict[Place, Origin] = {}
        self._taints: dict[tuple[object, ...], int] = {}

    def add(self, symptom: Symptom, event: Event, **details: Any) -> int:
        """Return the taint of the origin with this symptom at this event's place, and add the origin if it is new.

        `details` are further fields of the `Origin`.
        """
        site = event.site
        if self.has_unrecorded_ops and symptom in _POSSIBLE_EFFECTS and site.kind is not Kind.DRAW:
            symptom = Symptom.UNLOCATED
        first_draw = details.get("first_draw")
        first_draw_place = first_draw.place if first_draw else None
        key = (symptom, site.place, first_draw_place, site.module, site.model)
        if key not in self._taints:
            self._taints[key] = 1 << len(self.origins)
            self.origins.append(self._new_origin(symptom, event, details))
        self.started |= self._taints[key]
        return self._taints[key]

    def add_hidden_constant(self, event: Event) -> None:
        """List an op whose other arguments differ as well as its tensors. It gets no bit in a taint."""
        if event.site.place not in self.hidden_constants:
            self.hidden_constants[event.site.place] = self._new_origin(Symptom.CONSTANT, event, {})

    def _new_origin(self, symptom: Symptom, event: Event, details: dict[str, Any]) -> Origin:
        trace = self._first if details.get("only_in_first") else self._second
        tensors = _arguments(event)[:_MOST_ARGUMENTS]
        return Origin(
            symptom=symptom,
            site=event.site,
            step=event.step,
            position=self.position,
            process=trace.process,
            rank=trace.rank,
            arguments=tuple(_label(trace, value) for value in tensors),
            **details,
        )

    def of(self, taint: int) -> list[Origin]:
        """Return the origins in a taint."""
        return [origin for index, origin in enumerate(self.origins) if has_origin(taint, index)]

    def only(self, taint: int) -> Origin:
        """Return the origin of a taint that has just one."""
        return self.origins[taint.bit_length() - 1]

    def with_symptom(self, symptom: Symptom) -> int:
        """Return the taint of all origins that have this symptom."""
        return sum(1 << index for index, origin in enumerate(self.origins) if origin.symptom is symptom)

    def shapes(self, x: Value, y: Value) -> tuple[str, str] | None:
        """Return the labels of both runs' values, such as `f32[2,3]`, or None if they are equal."""
        first_label = _label(self._first, x)
        second_label = _label(self._second, y)
        if first_label == second_label:
            return None
        return first_label, second_label


def has_origin(taint: int, index: int) -> bool:
    """Return whether a taint has the origin at this index."""
    return bool(taint >> index & 1)


def _label(trace: Trace, value: Value) -> str:
    return trace.forms.get(value[FORM], "?")


def _arguments(event: Event) -> list[Value]:
    """Return the tensors that a finding shows as the arguments of this event."""
    if event.site.kind is Kind.DELIVERY:
        return event.outputs
    if event.site.kind is not Kind.OP:
        return []
    # The last input of a random op is the generator's state.
    return event.inputs[:-1] if event.site.random else event.inputs
