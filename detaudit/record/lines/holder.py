"""Holds the values of probed statements: a call with the first run's arguments gives the first run's value."""

import itertools
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import BuiltinFunctionType, FrameType, GeneratorType
from typing import Any, NamedTuple

from detaudit.record import patching
from detaudit.record.frames import true_caller
from detaudit.record.lines.callees import library_of, unused_seed_argument
from detaudit.record.lines.digests import NUMBERS, Digest, Digests, is_instance
from detaudit.record.lines.keeping import FirstValue, FirstValues, kind_of_items
from detaudit.record.lines.lookup import ABSENT, code_of, receiver_of
from detaudit.record.lines.probes import Probe
from detaudit.record.lines.spool import Spool
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import pass_on, transparent
from detaudit.terms import Differs
from detaudit.trace.notes import Items, Probed
from detaudit.trace.sites import Kind, Site
from detaudit.trace.visits import records_in

SECONDS_FOR_ONE = 5.0  # after which a probe is given up, if it also takes this long each time:
SLOW_S = 0.001
_STEADY = (list, tuple, dict, str, bytes, bytearray, int, float)  # their own methods give equal values
_END = FirstValue(None)  # of an iterator
Key = tuple[Any, ...]  # the probe, which part of it, and whose work it is


class Turn(NamedTuple):
    """What one call or item was in the first run."""

    inputs: object
    value: FirstValue
    changed: tuple[tuple[int, FirstValue], ...] = ()  # the arguments that the call changed, by position


@dataclass
class _Turns:
    """The turns under one key, as far as this run has come."""

    first: list[Turn]
    count: int = 0
    balance: int = 0  # zero if the values so far are the first run's, in any order
    told: Probed | None = None
    known: set[int | None] = field(default_factory=set)
    modules: set[str | None] = field(default_factory=set)  # those that it was told of


class Holder:
    """The probed code calls `call`, `items` and `value`."""

    def __init__(self, log: EventLog, digests: Digests, probes: list[Probe]) -> None:
        self._log, self._digests, self._probes, self._keeper = log, digests, probes, FirstValues(digests)
        folder = Path(log.run.store, "held")
        self._spool, self._is_first = Spool(log, folder), log.run.number == 0
        self._first: dict[Key, list[Turn]] = defaultdict(list)
        for key, turn in () if self._is_first else records_in(folder):
            self._first[key].append(turn)
        self._series: dict[Key, _Turns] = {}
        self._seconds: Counter[int] = Counter()
        self._given_up: set[int] = set()

    def finish(self) -> None:
        self._spool.flush()
        for series in list(self._series.values()):
            if series.told and series.count > 1 and not series.balance:
                self._log.note(replace(series.told, differs=Differs.ORDER, items=Items.UNSORTABLE))

    @transparent
    def call(self, number: int, callee: Any) -> Any:
        if patching.is_traced() or not self._is_open(number) or not self._may_vary(callee):
            return callee
        return partial(self._call, number, callee)

    @transparent
    def items(self, number: int, iterable: Any) -> Any:
        if patching.is_traced() or not self._is_open(number):
            return iterable
        if type(iterable) in (set, frozenset):
            items = list(iterable)
            held = self._hold(number, "set", lambda: self._digests.of(iterable).fingerprint, items, {"is_set": True})
            return iterable if held is items else held
        if self._probes[number].is_root and self._is_outside_iterator(iterable):
            return self._iterate(number, iterable, None, {})
        return iterable

    @transparent
    def value(self, number: int, value: Any) -> Any:
        if patching.is_traced() or not self._is_open(number) or is_instance(value, "torch", "Tensor"):
            return value
        return self._hold(number, "value", lambda: None, value, {})

    def _is_open(self, number: int) -> bool:
        return self._log.open and number not in self._given_up

    def _may_vary(self, callee: Any) -> bool:
        """The user's code has statements of its own, and what torch does is recorded op by op."""
        receiver = receiver_of(callee)
        if callee is print or callee is len:
            return False
        if type(callee) is BuiltinFunctionType and type(receiver) in _STEADY:
            return False
        if (code := code_of(callee)) and self._log.frames.is_user(code.co_filename):
            return False
        return library_of(callee) != "torch" and not is_instance(receiver, "torch.nn", "Module")

    def _is_outside_iterator(self, value: Any) -> bool:
        if type(value) is GeneratorType:
            file = value.gi_code.co_filename
            return file != __file__ and not self._log.frames.is_user(file)
        return hasattr(type(value), "__next__") and type(value).__module__ not in ("builtins", "itertools")

    def _call(self, number: int, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        thread, given = self._log.thread(), [receiver_of(callee), *args, *kwargs.values()]
        before = self._timed(number, lambda: [self._digests.of(each) for each in given])
        ops = thread.ops
        value = pass_on(callee, args, kwargs)
        inputs = tuple(each.fingerprint for each in before)
        if None in inputs:
            return value
        facts = {"callee": partial(_facts_of, callee, len(args), list(kwargs)), "computed": thread.ops != ops}
        if (type(value) is GeneratorType or self._probes[number].is_walked) and self._is_outside_iterator(value):
            return self._iterate(number, value, inputs, facts)
        exposed = [(index, each, before[index]) for index, each in enumerate(given) if _may_change(each, before[index])]
        return self._hold(number, "call", lambda: inputs, value, facts, exposed)

    def _timed(self, number: int, work: Callable[[], Any]) -> Any:
        thread, started = self._log.thread(), time.perf_counter()
        thread.paused += 1
        try:
            return work()
        finally:
            thread.paused -= 1
            if (taken := time.perf_counter() - started) > SLOW_S:
                self._seconds[number] += taken  # type: ignore[assignment]
                if self._seconds[number] > SECONDS_FOR_ONE:
                    self._given_up.add(number)

    def _key(self, number: int, part: str, inputs: object) -> Key:
        """Pooled work has no order, so there a turn is counted among those of one task with equal inputs."""
        process = self._spool.process()
        return (number, part, process) if process else (number, part, inputs, self._task())

    def _task(self) -> int | None:
        frame: FrameType | None = sys._getframe(1)
        while frame and (not self._log.frames.is_user(frame.f_code.co_filename) or ".0" in frame.f_code.co_varnames):
            frame = frame.f_back
        names = frame.f_code.co_varnames[: frame.f_code.co_argcount] if frame else ()
        given = [frame.f_locals.get(name) for name in names if frame]
        return self._digests.of([each for each in given if type(each) in (int, str)]).fingerprint

    def _next(self, key: Key) -> tuple[_Turns, Turn | None]:
        series = self._series.get(key) or self._series.setdefault(key, _Turns(self._first.get(key, [])))
        turn, series.count = series.count, series.count + 1
        return series, series.first[turn] if turn < len(series.first) else None

    def _hold(
        self,
        number: int,
        part: str,
        inputs_of: Callable[[], object],
        value: Any,
        facts: dict[str, Any],
        exposed: list[tuple[int, Any, Digest]] | tuple[()] = (),
    ) -> Any:
        def work() -> Any:
            inputs, digest = inputs_of(), self._digests.of(value)
            key = self._key(number, part, inputs)
            after = {index: (each, self._digests.of(each), before) for index, each, before in exposed}
            if self._is_first:
                changed = [(i, self._keeper.keep(each, now)) for i, (each, now, was) in after.items() if now != was]
                self._spool.add((key, Turn(inputs, self._keeper.keep(value, digest), tuple(changed))))
                return value
            series, turn = self._next(key)
            if turn is None or turn.inputs != inputs or None in (digest.fingerprint, turn.value.fingerprint):
                return value
            strayed = [(after[i][0], kept) for i, kept in turn.changed if i in after and after[i][1][0] != kept[0]]
            if digest.fingerprint == turn.value.fingerprint and not strayed:
                return value
            return self._replace(number, series, turn, value, digest, strayed, facts)

        return self._timed(number, work)

    def _replace(
        self,
        number: int,
        series: _Turns,
        turn: Turn,
        value: Any,
        digest: Digest,
        strayed: list[tuple[Any, FirstValue]],
        facts: dict[str, Any],
    ) -> Any:
        """Hand on the first run's value in place of one that differs, and say that it did."""
        keeper, differs = self._keeper, digest.fingerprint != turn.value.fingerprint
        held = keeper.reordered(value, turn.value) if differs else value
        if held is ABSENT and (facts.get("computed") or digest.has_tensors):
            series.known = series.known or {each.value.fingerprint for each in series.first}
            if facts.get("computed") or digest.fingerprint not in series.known:
                return value  # a copy could hide the op that is at fault
        shown, first = (value, turn.value) if differs else strayed[0]
        told = series.told or self._describe(number, keeper.what_differs(shown, first), shown if differs else [], facts)
        held = keeper.copy(turn.value) if held is ABSENT else held
        is_held = held is not ABSENT and all(keeper.restore(each, kept) for each, kept in strayed)
        series.balance += (digest.fingerprint or 0) - (turn.value.fingerprint or 0) if differs else 1
        if series.told is None or (told.held and not is_held) or (self._site().module not in series.modules):
            series.modules.add(self._site().module)
            self._tell(series, replace(told, site=self._site(), held=told.held and is_held))
        return held if is_held else value

    def _describe(self, number: int, differs: Differs, items: Any, facts: dict[str, Any]) -> Probed:
        probe = self._probes[number]
        return Probed(
            site=self._site(),
            step=self._log.step,
            run=self._log.run.number,
            statement=probe.statement,
            expression=probe.expression,
            differs=differs,
            held=True,
            items=kind_of_items(items),
            is_set=facts.get("is_set", False),
            **facts.get("callee", dict)(),
        )

    def _site(self) -> Site:
        thread = self._log.thread()
        return self._log.site(Kind.ENTRY, "", thread.phase, thread, true_caller(sys._getframe()))

    def _tell(self, series: _Turns, note: Probed) -> None:
        if note is not series.told and note != series.told:
            series.told = note
            self._log.note(note)
            if self._log.identity.parent:  # a worker may be ended without warning
                self._log.writer.flush()

    def _iterate(self, number: int, iterator: Iterator[Any], inputs: object, facts: dict[str, Any]) -> Iterator[Any]:
        key = self._key(number, "items", inputs)
        key = (*key, self._next(key)[0].count)  # each iterator has a series of its own
        if self._is_first:
            return self._keep_items(number, key, iterator, inputs)
        series = _Turns(self._first.get(key, []))
        if not series.first or series.first[0].inputs != inputs:
            return iterator
        return self._held_items(number, series, iterator, facts)

    def _keep_items(self, number: int, key: Key, iterator: Iterator[Any], inputs: object) -> Iterator[Any]:
        for item in iterator:
            if self._is_open(number):
                kept = self._timed(number, lambda: self._keeper.keep(item, self._digests.of(item)))  # noqa: B023
                self._spool.add((key, Turn(inputs, kept)))
            yield item
        self._spool.add((key, Turn(inputs, _END)))

    def _held_items(self, number: int, series: _Turns, iterator: Iterator[Any], facts: dict[str, Any]) -> Iterator[Any]:
        """The first run's items: copies of plain ones, and any other picked from this run's, which may be to come."""
        wanted = [turn.value for turn in series.first if turn.value != _END]
        known, ends = Counter(kept.fingerprint for kept in wanted), len(wanted) < len(series.first)
        ahead: list[tuple[int | None, Any]] = []

        def pull() -> bool:
            for item in itertools.islice(iterator, 1):
                ahead.append((self._timed(number, lambda: self._digests.of(item).fingerprint), item))  # noqa: B023
                return True
            return False

        def tell(differs: Differs, item: Any, held: bool) -> None:
            if series.told is None or differs is not Differs.ORDER or not held:
                note = self._describe(number, differs, [item], facts)
                self._tell(series, replace(note, held=held and (series.told is None or series.told.held)))

        for kept in wanted:
            if (pull() or ahead) and ahead[0][0] == kept.fingerprint:
                yield ahead.pop(0)[1]
                continue
            differs = Differs.NUMBER if not ahead else Differs.ORDER if ahead[0][0] in known else Differs.VALUES
            item = self._timed(number, partial(self._keeper.copy, kept)) if kept.is_plain else ABSENT
            if item is not ABSENT:
                del ahead[:1]
            elif differs is Differs.ORDER:
                while all(each != kept.fingerprint for each, _ in ahead) and len(ahead) < len(wanted) and pull():
                    pass
                found = next((index for index, (each, _) in enumerate(ahead) if each == kept.fingerprint), None)
                item = ABSENT if found is None else ahead.pop(found)[1]
            tell(differs, None if item is ABSENT else item, held=item is not ABSENT)
            if item is ABSENT:
                break
            yield item
        else:
            if ends and (ahead or pull()):
                tell(Differs.NUMBER, ahead[0][1], held=True)
            if ends:
                return
        yield from (item for _, item in ahead)
        yield from iterator


def _may_change(value: object, digest: Digest) -> bool:
    return not (value is ABSENT or type(value) in (*NUMBERS, str, bytes) or digest.has_tensors or digest.is_opaque)


def _facts_of(callee: Any, positional: int, keywords: list[str]) -> dict[str, Any]:
    return {"library": library_of(callee), "seed_argument": unused_seed_argument(callee, positional, keywords)}
