"""Makes an iterator yield the items that it yielded in the first run.

An iterator such as that of `as_completed` has no value to compare or copy when it is made, so each item is a turn.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from detaudit.record.lines.digests import Digests
from detaudit.record.lines.first_values import FirstValue, FirstValues
from detaudit.record.lines.lookup import ABSENT
from detaudit.record.lines.turns import Key, TurnDetails, Turns, TurnSeries
from detaudit.terms import Differs

# This is stored after the last item, once the iterator is exhausted.
_END = FirstValue(None, None, None)


class Iterators:
    """Holds the iterators that the probes of one process meet."""

    def __init__(self, turns: Turns, digests: Digests, values: FirstValues) -> None:
        self._turns = turns
        self._digests = digests
        self._values = values

    def held(self, details: TurnDetails, iterator: Iterator[Any], inputs: object) -> Iterator[Any]:
        """Return an iterator that stores the items in the first run, and repeats them in a later one."""
        turns = self._turns
        probe_key = turns.key(details.probe, "items", inputs)
        # The probe's own series only counts its iterators. Each of those has a series for its items.
        iterators = turns.series(probe_key)
        iterators.next()
        key = (*probe_key, iterators.count)
        if turns.only_stores(details.probe):
            return self._storing(details.probe, key, iterator, inputs)
        series = turns.series(key)
        if not series.first_turns:
            return iterator
        first_inputs, _, _ = series.first_turns[0]
        if first_inputs != inputs:
            return iterator
        return self._repeating(details, series, iterator)

    def _storing(self, probe: int, key: Key, iterator: Iterator[Any], inputs: object) -> Iterator[Any]:
        def store(item: object) -> None:
            self._turns.store(key, inputs, self._values.keep(item, self._digests.of(item)))

        for item in iterator:
            if self._turns.is_active(probe):
                self._turns.run_paused(probe, store, item)
            yield item
        if self._turns.is_active(probe):
            self._turns.store(key, inputs, _END)

    def _repeating(self, details: TurnDetails, series: TurnSeries, iterator: Iterator[Any]) -> Iterator[Any]:
        """Yield the first run's items for as long as that can be done, and then the rest of this run's."""
        own_items = _ReadAhead(iterator, self._turns, self._digests, details.probe)
        waiting = own_items.waiting
        for _, stored, _ in series.first_turns:
            first = FirstValue(*stored)
            if not waiting:
                own_items.read_one()
            if first == _END:
                if waiting:
                    self._note(details, series, Differs.NUMBER, waiting[0].value)
                return
            if waiting and waiting[0].fingerprint == first.fingerprint:
                yield waiting.pop(0).value
                continue
            item = self._replacement(details, series, first, own_items)
            if item is ABSENT:
                break
            yield item
        for unused in waiting:
            yield unused.value
        yield from iterator

    def _replacement(self, details: TurnDetails, series: TurnSeries, first: FirstValue, own_items: "_ReadAhead") -> Any:
        """Return the first run's item in place of this run's next one, or ABSENT if there is no way to get it.

        A plain item is copied. Any other, such as a future, must be found among this run's own items.
        """
        waiting = own_items.waiting
        if not waiting:
            differs = Differs.NUMBER
        elif series.first_run_had(waiting[0].fingerprint):
            differs = Differs.ORDER
        else:
            differs = Differs.VALUES
        item = ABSENT
        if first.is_plain:
            item = self._turns.run_paused(details.probe, self._values.copy, first)
        if item is not ABSENT:
            del waiting[:1]
        elif differs is Differs.ORDER:
            item = own_items.take(first.fingerprint, max_waiting=len(series.first_turns))
        self._note(details, series, differs, item)
        return item

    def _note(self, details: TurnDetails, series: TurnSeries, differs: Differs, item: Any) -> None:
        is_held = item is not ABSENT
        # What looked like another order may turn out to be other values, or another number of items.
        corrects_last_note = series.last_note is not None and differs not in (Differs.ORDER, series.last_note.differs)
        if corrects_last_note or self._turns.needs_note(series, is_held=is_held):
            items = [item] if is_held else []
            self._turns.note(series, details, differs, items, is_held=is_held)


class _Item(NamedTuple):
    fingerprint: int | None
    value: Any


class _ReadAhead:
    """The items of this run's iterator, which may be read before they are yielded."""

    def __init__(self, iterator: Iterator[Any], turns: Turns, digests: Digests, probe: int) -> None:
        self._iterator = iterator
        self._turns = turns
        self._digests = digests
        self._probe = probe
        # These items have been read, but not yet yielded.
        self.waiting: list[_Item] = []

    def read_one(self) -> bool:
        """Read one more item. Return whether there was one."""
        for value in self._iterator:
            digest = self._turns.run_paused(self._probe, self._digests.of, value)
            self.waiting.append(_Item(digest.fingerprint, value))
            return True
        return False

    def take(self, fingerprint: int | None, *, max_waiting: int) -> Any:
        """Read ahead to the item with this fingerprint, and take it out. Return ABSENT if it does not come."""
        index = 0
        while True:
            if index == len(self.waiting) and (index >= max_waiting or not self.read_one()):
                return ABSENT
            if self.waiting[index].fingerprint == fingerprint:
                return self.waiting.pop(index).value
            index += 1
