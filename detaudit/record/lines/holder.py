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
from detaudit.record.lines.digests import IMMUTABLE_TYPES, Digest, Digests
from detaudit.record.lines.first_values import FirstValue, FirstValues
from detaudit.record.lines.iterators import Iterators
from detaudit.record.lines.lookup import ABSENT, code_of, is_instance, own_attributes, receiver_of
from detaudit.record.lines.probes import Probe
from detaudit.record.lines.turns import ChangedArguments, TurnDetails, Turns, TurnSeries
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import StandIn, pass_on, transparent
from detaudit.trace.statements import StatementKey

# The methods of these types give equal values for equal inputs.
_DETERMINISTIC_TYPES = (list, tuple, dict, str, bytes, bytearray, int, float)
# These are a call's receiver and arguments, each with its digest from before the call.
Arguments = Sequence[tuple[Any, Digest]]
# These are the arguments that a call left in another state than in the first run, each with that run's state.
DivergedArguments = list[tuple[Any, FirstValue]]


class Holder:
    """The object that rewritten code calls. `call`, `items` and `value` each take the number of their probe."""

    def __init__(self, log: EventLog, digests: Digests, probes: list[Probe], prepared: frozenset[StatementKey]) -> None:
        self._log = log
        self._digests = digests
        self._probes = probes
        self._values = FirstValues(digests)
        self._turns = Turns(log, digests, probes, prepared)
        self._iterators = Iterators(self._turns, digests, self._values)
        # Each probe caches its latest callee, and what was called in its place.
        self._latest_callees: dict[int, tuple[Any, Any]] = {}

    def finish(self) -> None:
        self._turns.finish()

    @transparent
    def call(self, number: int, callee: Any) -> Any:
        """Return what to call in place of `callee`."""
        if patching.is_traced() or not self._turns.is_active(number):
            return callee
        if latest := self._latest_callees.get(number):
            latest_callee, replacement = latest
            if latest_callee is callee:
                return replacement
        receiver = receiver_of(callee)
        replacement = callee
        if self._may_vary(callee, receiver):
            replacement = partial(self._call, number, callee, receiver)
        # Only plain functions are cached, since anything else would keep the program's objects alive.
        if type(callee) in (FunctionType, BuiltinFunctionType, StandIn) and receiver is ABSENT:
            self._latest_callees[number] = (callee, replacement)
        return replacement

    @transparent
    def items(self, number: int, iterable: Any) -> Any:
        """Return what to iterate over in place of `iterable`."""
        turns = self._turns
        if patching.is_traced() or not turns.is_active(number):
            return iterable
        if type(iterable) in (set, frozenset):
            # The set's members are the input, and their order is the value to hold.
            in_order = list(iterable)
            members = turns.run_paused(number, self._digests.of, iterable).fingerprint
            held = turns.run_paused(number, self._hold, TurnDetails(number, is_set=True), "set", members, in_order, ())
            return iterable if held is in_order else held
        if self._probes[number].varies_by_itself and self._is_library_iterator(iterable):
            return self._iterators.held(TurnDetails(number), iterable, None)
        return iterable

    @transparent
    def value(self, number: int, value: Any) -> Any:
        """Return what to use in place of the statement's own value."""
        if patching.is_traced() or not self._turns.is_active(number) or is_instance(value, "torch", "Tensor"):
            return value
        return self._turns.run_paused(number, self._hold, TurnDetails(number), "value", None, value, ())

    def _may_vary(self, callee: Any, receiver: Any) -> bool:
        """Return whether a callee needs a probe. The user's code has its own statements, and torch has its ops."""
        if callee is print or callee is len:
            return False
        if type(callee) is BuiltinFunctionType and type(receiver) in _DETERMINISTIC_TYPES:
            return False
        code = code_of(callee)
        if code and self._log.frames.is_user(code.co_filename):
            return False
        return library_of(callee) != "torch" and not is_instance(receiver, "torch.nn", "Module")

    def _is_library_iterator(self, value: Any) -> bool:
        """Return whether the value is an iterator that may bring in items of its own, as `zip` and its like do not."""
        if type(value) is GeneratorType:
            file = value.gi_code.co_filename
            return not is_own(file) and not self._log.frames.is_user(file)
        return hasattr(type(value), "__next__") and type(value).__module__ not in ("builtins", "itertools")

    def _call(self, number: int, callee: Any, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Make a probed call for the program, and hold its value."""
        thread = self._log.thread()
        passed = [*args, *kwargs.values()]
        if receiver is not ABSENT:
            passed.insert(0, receiver)
        arguments = self._turns.run_paused(number, self._with_digests, passed) if passed else ()
        ops_before = thread.ops
        value = pass_on(callee, args, kwargs)
        inputs = tuple([digest.fingerprint for _, digest in arguments])
        if None in inputs:
            # An argument is too large to tell whether it is the first run's.
            return value
        keywords: tuple[str, ...] = ()
        if kwargs:
            keywords = tuple(name for name, argument in kwargs.items() if argument is not None)
        ran_ops = thread.ops != ops_before
        details = TurnDetails(number, callee, len(args), keywords, ran_ops)
        if self._is_library_iterator(value) and (self._probes[number].is_iterated or _is_only_for_iterating(value)):
            return self._iterators.held(details, value, inputs)
        return self._turns.run_paused(number, self._hold, details, "call", inputs, value, arguments)

    def _with_digests(self, arguments: list[Any]) -> Arguments:
        return [(argument, self._digests.of(argument)) for argument in arguments]

    def _hold(self, details: TurnDetails, role: str, inputs: object, value: Any, arguments: Arguments) -> Any:
        """Store the value in the first run. In a later run, return the first run's value if the inputs match.

        `role` is `call`, `set` or `value`. One probe may act in several of these roles, and each has its own series.
        """
        turns = self._turns
        if turns.gives_up_on(details.probe, value):
            return value
        digest = self._digests.of(value)
        key = turns.key(details.probe, role, inputs)
        if turns.only_stores(details.probe):
            changed = self._changed_in_place(arguments) if arguments else ()
            turns.store(key, inputs, self._values.keep(value, digest), changed)
            return value
        series = turns.series(key)
        turn = series.next()
        if turn is None:
            return value
        first_inputs, stored, changed = turn
        first = FirstValue(*stored)
        if first_inputs != inputs or digest.fingerprint is None or first.fingerprint is None:
            return value
        diverged: DivergedArguments = []
        for position, first_state in changed:
            argument, _ = arguments[position]
            if self._digests.of(argument).fingerprint != first_state.fingerprint:
                diverged.append((argument, first_state))
        if digest.fingerprint != first.fingerprint:
            return self._replace_value(details, series, first, value, digest, diverged)
        if diverged:
            self._restore_arguments(details, series, diverged)
        return value

    def _changed_in_place(self, arguments: Arguments) -> ChangedArguments:
        changed = []
        for position, (argument, before) in enumerate(arguments):
            if _may_change(argument, before):
                after = self._digests.of(argument)
                if after != before:
                    changed.append((position, self._values.keep(argument, after)))
        return tuple(changed)

    def _replace_value(
        self,
        details: TurnDetails,
        series: TurnSeries,
        first: FirstValue,
        value: Any,
        digest: Digest,
        diverged: DivergedArguments,
    ) -> Any:
        """Return the first run's value in place of one that differs, if it and all the arguments can be restored."""
        values = self._values
        held = values.reordered(value, first)
        if held is ABSENT:
            has_new_tensors = digest.has_tensors and not series.first_run_had(digest.fingerprint)
            if details.ran_ops or has_new_tensors:
                # A copy could hide the op that is at fault.
                return value
            held = values.copy(first)
        differs = series.last_note.differs if series.last_note else values.what_differs(value, first)
        is_held = False
        if held is not ABSENT:
            restored = [values.restore(argument, first_state) for argument, first_state in diverged]
            # The first run's value fits only the first run's state of every argument.
            is_held = all(restored)
        series.add_difference(digest.fingerprint, first.fingerprint)
        if self._turns.needs_note(series, is_held=is_held):
            defaults = tuple(differing_defaults(details.callee, value, held, self._digests))
            self._turns.note(series, details._replace(defaults=defaults), differs, value, is_held=is_held)
        return held if is_held else value

    def _restore_arguments(self, details: TurnDetails, series: TurnSeries, diverged: DivergedArguments) -> None:
        """Restore the arguments of a call that gave the first run's value, but changed them in another way."""
        values = self._values
        differs = series.last_note.differs if series.last_note else values.what_differs(*diverged[0])
        restored = [values.restore(argument, first_state) for argument, first_state in diverged]
        # There is no value to replace here, so the hold has acted as soon as one argument is restored.
        is_held = any(restored)
        series.is_changed_in_place = True
        if self._turns.needs_note(series, is_held=is_held):
            self._turns.note(series, details._replace(in_place=True), differs, [], is_held=is_held)


def _may_change(value: object, digest: Digest) -> bool:
    """Return whether to check an argument for changes in place. Tensors are left out, since their ops are recorded."""
    return not (type(value) in IMMUTABLE_TYPES or digest.has_tensors or digest.is_opaque)


def _is_only_for_iterating(iterator: object) -> bool:
    """Return whether a generator could stand in for the iterator anywhere. A file or a cursor has other uses."""
    if type(iterator) is GeneratorType:
        return True
    names = set(own_attributes(iterator))
    for owner in type(iterator).__mro__:
        names.update(vars(owner))
    if "__enter__" in names or "__len__" in names:
        return False
    return all(name.startswith("_") or name == "next" for name in names)
