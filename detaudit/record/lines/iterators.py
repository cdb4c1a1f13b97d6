"""Makes an iterator yield the items that it yielded in the first run."""

import itertools
from collections.abc import Iterator
from typing import Any

from detaudit.record.lines.digests import Digests
from detaudit.record.lines.keeping import FirstValue, FirstValues
from detaudit.record.lines.lookup import ABSENT
from detaudit.record.lines.turns import Key, Occasion, Turns, TurnSeries
from detaudit.terms import Differs

# This is stored after the last item, once the iterator is exhausted.
_END = FirstValue(None, None, None)


class Iterators:
    def __init__(self, turns: Turns, digests: Digests, values: FirstValues) -> None:
        self._turns, self._digests, self._values = turns, digests, values

    def held(self, occasion: Occasion, iterator: Iterator[Any], inputs: object) -> Iterator[Any]:
        """Return an iterator that stores the items in the first run, and repeats them in a later one."""
        turns = self._turns
        made = turns.series(key := turns.key(occasion.probe, "items", inputs))
        made.next()
        # Each iterator that the probe meets has a series of its own.
        key = (*key, made.count)
        if turns.is_first:
            return self._kept(occasion.probe, key, iterator, inputs)
        series = turns.series(key)
        return self._as_first(occasion, series, iterator) if series.first and series.first[0][0] == inputs else iterator

    def _kept(self, probe: int, key: Key, iterator: Iterator[Any], inputs: object) -> Iterator[Any]:
        def keep(item: object) -> None:
            self._turns.keep(key, inputs, self._values.keep(item, self._digests.of(item)))

        for item in iterator:
            if self._turns.is_open(probe):
                self._turns.aside(probe, keep, item)
            yield item
        if self._turns.is_open(probe):
            self._turns.keep(key, inputs, _END)

    def _as_first(self, occasion: Occasion, series: TurnSeries, iterator: Iterator[Any]) -> Iterator[Any]:
        """Yield the first run's items. Plain ones are copied, and others are found by reading ahead in this run's."""
        turns, probe = self._turns, occasion.probe
        # These items of this run have been read, but not yet yielded.
        ahead: list[tuple[int | None, Any]] = []

        def pull() -> bool:
            items = list(itertools.islice(iterator, 1))
            ahead.extend((turns.aside(probe, self._digests.of, item).fingerprint, item) for item in items)
            return bool(items)

        def pick(wanted: int | None) -> Any:
            while all(each != wanted for each, _ in ahead) and len(ahead) < len(series.first) and pull():
                pass
            index = next((index for index, (each, _) in enumerate(ahead) if each == wanted), None)
            return ABSENT if index is None else ahead.pop(index)[1]

        def tell(differs: Differs, item: Any) -> None:
            is_more = series.told and differs is not Differs.ORDER and differs is not series.told.differs
            if is_more or turns.is_news(series, item is not ABSENT):
                turns.tell(series, occasion, differs, [] if item is ABSENT else [item], item is not ABSENT)

        for first in (FirstValue(*value) for _, value, _ in series.first):
            has_more = bool(ahead) or pull()
            if first == _END:
                if has_more:
                    tell(Differs.NUMBER, ahead[0][1])
                return
            if has_more and ahead[0][0] == first.fingerprint:
                yield ahead.pop(0)[1]
                continue
            differs = Differs.NUMBER if not has_more else Differs.ORDER if series.has(ahead[0][0]) else Differs.VALUES
            item = turns.aside(probe, self._values.copy, first) if first.is_plain else ABSENT
            if item is not ABSENT:
                del ahead[:1]
            elif differs is Differs.ORDER:
                item = pick(first.fingerprint)
            tell(differs, item)
            if item is ABSENT:
                break
            yield item
        yield from (item for _, item in ahead)
        yield from iterator
