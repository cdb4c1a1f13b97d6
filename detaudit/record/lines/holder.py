"""Holds the values of probed statements: a call with the first run's arguments gives the first run's value.

The first run stores each value. A later run still makes the call, and replaces its value only if that differs.
"""

from collections.abc import Sequence
from functools import partial
from types import BuiltinFunctionType, FunctionType, GeneratorType
from typing import Any

from detaudit.record import patching
from detaudit.record.frames import is_own
from detaudit.record.lines.callees import differing_defaults, library_of
from detaudit.record.lines.digests import NUMBERS, Digest, Digests, is_instance
from detaudit.record.lines.iterators import Iterators
from detaudit.record.lines.keeping import FirstValue, FirstValues
from detaudit.record.lines.lookup import ABSENT, code_of, own_attributes, receiver_of
from detaudit.record.lines.probes import Probe
from detaudit.record.lines.turns import Occasion, Turns, TurnSeries
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import StandIn, pass_on, transparent

# The methods of these types give equal values for equal inputs.
_STEADY = (list, tuple, dict, str, bytes, bytearray, int, float)
_IMMUTABLE = (*NUMBERS, str, bytes)
# These are a call's receiver and arguments, each with its digest from before the call.
Given = Sequence[tuple[Any, Digest]]


class Holder:
    """The object that rewritten code calls. `call`, `items` and `value` each take the number of their probe."""

    def __init__(self, log: EventLog, digests: Digests, probes: list[Probe]) -> None:
        self._log, self._digests, self._probes, self._values = log, digests, probes, FirstValues(digests)
        self._turns = Turns(log, digests, probes)
        self._iterators = Iterators(self._turns, digests, self._values)
        # Each probe caches its latest callee, and what was called in its place.
        self._callees: dict[int, tuple[Any, Any]] = {}
        self.finish = self._turns.finish

    @transparent
    def call(self, number: int, callee: Any) -> Any:
        """Return what to call in place of `callee`."""
        if patching.is_traced() or not self._turns.is_open(number):
            return callee
        known = self._callees.get(number)
        if known is None or known[0] is not callee:
            probed = partial(self._call, number, callee, receiver_of(callee)) if self._may_vary(callee) else callee
            known = callee, probed
            if type(callee) in (FunctionType, BuiltinFunctionType, StandIn) and receiver_of(callee) is ABSENT:
                # Only plain functions are cached, since anything else would keep the program's objects alive.
                self._callees[number] = known
        return known[1]

    @transparent
    def items(self, number: int, iterable: Any) -> Any:
        """Return what to iterate over in place of `iterable`."""
        if patching.is_traced() or not self._turns.is_open(number):
            return iterable
        if type(iterable) in (set, frozenset):
            items, inputs = list(iterable), self._turns.aside(number, self._digests.of, iterable).fingerprint
            held = self._turns.aside(number, self._hold, Occasion(number, is_set=True), "set", inputs, items, ())
            return iterable if held is items else held
        if self._probes[number].is_root and self._is_outside_iterator(iterable):
            return self._iterators.held(Occasion(number), iterable, None)
        return iterable

    @transparent
    def value(self, number: int, value: Any) -> Any:
        """Return what to use in place of the statement's own value."""
        if patching.is_traced() or not self._turns.is_open(number) or is_instance(value, "torch", "Tensor"):
            return value
        return self._turns.aside(number, self._hold, Occasion(number), "value", None, value, ())

    def _may_vary(self, callee: Any) -> bool:
        """Return whether a callee needs a probe. The user's code has its own statements, and torch has its ops."""
        receiver = receiver_of(callee)
        if callee is print or callee is len or (type(callee) is BuiltinFunctionType and type(receiver) in _STEADY):
            return False
        if (code := code_of(callee)) and self._log.frames.is_user(code.co_filename):
            return False
        return library_of(callee) != "torch" and not is_instance(receiver, "torch.nn", "Module")

    def _is_outside_iterator(self, value: Any) -> bool:
        if type(value) is GeneratorType:
            file = value.gi_code.co_filename
            return not is_own(file) and not self._log.frames.is_user(file)
        return hasattr(type(value), "__next__") and type(value).__module__ not in ("builtins", "itertools")

    def _call(self, number: int, callee: Any, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
        thread, turns = self._log.thread(), self._turns
        given = [*([] if receiver is ABSENT else [receiver]), *args, *kwargs.values()]
        before = given and turns.aside(number, lambda: [(each, self._digests.of(each)) for each in given])
        ops = thread.ops
        value = pass_on(callee, args, kwargs)
        inputs = tuple([digest.fingerprint for _, digest in before])
        if None in inputs:
            return value
        keywords = tuple(name for name, each in kwargs.items() if each is not None) if kwargs else ()
        occasion = Occasion(number, callee, len(args), keywords, thread.ops != ops)
        if self._is_outside_iterator(value) and (self._probes[number].is_walked or _only_iterates(value)):
            return self._iterators.held(occasion, value, inputs)
        return turns.aside(number, self._hold, occasion, "call", inputs, value, before)

    def _hold(self, occasion: Occasion, part: str, inputs: object, value: Any, given: Given) -> Any:
        """Store the value in the first run. In a later run, return the first run's value if the inputs match."""
        turns, values = self._turns, self._values
        digest, key = self._digests.of(value), turns.key(occasion.probe, part, inputs)
        if turns.is_first:
            changed = self._changed(given) if given else ()
            turns.keep(key, inputs, values.keep(value, digest), changed)
            return value
        series = turns.series(key)
        turn = series.next()
        if turn is None or turn[0] != inputs or digest.fingerprint is None or turn[1][0] is None:
            return value
        first = FirstValue(*turn[1])
        # An argument has strayed if the call changed it in the first run, and it now has another state.
        strayed = [(given[i][0], kept) for i, kept in turn[2] if self._digests.of(given[i][0])[0] != kept.fingerprint]
        if digest.fingerprint != first.fingerprint or strayed:
            return self._replace(occasion, series, first, value, digest, strayed)
        return value

    def _changed(self, given: Given) -> tuple[tuple[int, FirstValue], ...]:
        """Return the position and new state of each argument that the call has changed in place."""
        exposed = [(index, each, was) for index, (each, was) in enumerate(given) if _may_change(each, was)]
        after = [(index, each, was, self._digests.of(each)) for index, each, was in exposed]
        return tuple((index, self._values.keep(each, now)) for index, each, was, now in after if now != was)

    def _replace(
        self,
        occasion: Occasion,
        series: TurnSeries,
        first: FirstValue,
        value: Any,
        digest: Digest,
        strayed: list[tuple[Any, FirstValue]],
    ) -> Any:
        """Return the first run's value in place of one that differs, and restore the arguments that have strayed."""
        values, differs = self._values, digest.fingerprint != first.fingerprint
        held = values.reordered(value, first) if differs else value
        if held is ABSENT and (occasion.ran_ops or (digest.has_tensors and not series.has(digest.fingerprint))):
            # A copy could hide the op that is at fault.
            return value
        how = series.told.differs if series.told else values.what_differs(*((value, first) if differs else strayed[0]))
        held = values.copy(first) if held is ABSENT else held
        restored = [] if held is ABSENT else [values.restore(each, kept) for each, kept in strayed]
        is_held = held is not ABSENT and (all(restored) if differs else any(restored))
        series.balance += (digest.fingerprint or 0) - (first.fingerprint or 0) if differs else 1
        if self._turns.is_news(series, is_held):
            defaults = tuple(differing_defaults(occasion.callee, (value, held), self._digests))
            occasion = occasion._replace(in_place=not differs, defaults=defaults)
            self._turns.tell(series, occasion, how, value if differs else [], is_held)
        return held if is_held else value


def _may_change(value: object, digest: Digest) -> bool:
    return not (type(value) in _IMMUTABLE or digest.has_tensors or digest.is_opaque)


def _only_iterates(iterator: object) -> bool:
    """Return whether a generator could stand in for the iterator anywhere. A file or a cursor has other uses."""
    names = {name for owner in type(iterator).__mro__ for name in vars(owner)} | own_attributes(iterator).keys()
    others = {name for name in names if not name.startswith("_") or name in ("__enter__", "__len__")} - {"next"}
    return type(iterator) is GeneratorType or not others
