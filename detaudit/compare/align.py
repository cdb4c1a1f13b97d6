"""Pairs each event of one run with the same event of the other.

The traces are read step by step, at most `WINDOW` events at a time, so memory stays bounded. If both windows have the
same sequence of keys, their events pair in order. Otherwise `_match` pairs them by ever looser keys. An event's key has
two parts: its site, and its *anchor*, which is the latest call of an outermost module in that step. With `exact`, sites
must also agree in the line of each of the user's callers.
"""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator

from detaudit.terms import Phase
from detaudit.trace.events import FINGERPRINT, FORM, OFFSET, STORAGE, Event
from detaudit.trace.sites import Kind

WINDOW = 8192
Pair = tuple[Event | None, Event | None]
Anchored = tuple[Hashable, Event]


class _Cursor:
    """Reads one run's events, and gives each its key."""

    def __init__(self, events: Iterable[Event], exact: bool) -> None:
        self._exact = exact
        self._events = iter(events)
        self.next = next(self._events, None)
        self._step = -1
        self._anchor: Hashable = None
        self._calls: Counter[str] = Counter()

    def fill(self, window: list[Anchored], step: int) -> bool:
        """Move the events up to the end of `step` into the window. Return False if it fills up before that."""
        while (event := self.next) is not None and event.step <= step:
            if len(window) >= WINDOW:
                return False
            key = _key(event, self._exact)
            if event.step != self._step:
                self._step, self._anchor, self._calls = event.step, None, Counter()
            if event.site.kind is Kind.TOP:
                self._calls[key] += 1
                self._anchor = key, self._calls[key]
            window.append(((self._anchor, key), event))
            self.next = next(self._events, None)
        return True


def align(first: Iterable[Event], second: Iterable[Event], exact: bool) -> Iterator[Pair]:
    """Yield pairs in the first run's order. An event that only one run has is paired with None."""
    a, b = _Cursor(first, exact), _Cursor(second, exact)
    while steps := [stream.next.step for stream in (a, b) if stream.next is not None]:
        left: list[Anchored] = []
        right: list[Anchored] = []
        done = False
        while not done:
            # `&` is used instead of `and`, so that both windows are always filled.
            done = a.fill(left, min(steps)) & b.fill(right, min(steps))
            if [key for key, _ in left] == [key for key, _ in right]:
                yield from _uncrossed([(x, y) for (_, x), (_, y) in zip(left, right, strict=True)])
                left, right = [], []
                continue
            partners = _match(left, right, exact)
            # What follows the last pair may find its partner in the next window.
            ends = (len(left), len(right)) if done or not partners else (max(partners) + 1, max(partners.values()) + 1)
            yield from _uncrossed(list(_merge(left[: ends[0]], right[: ends[1]], partners)))
            left, right = left[ends[0] :], right[ends[1] :]


def align_resumed(first: Iterator[Event], second: Iterator[Event], skipped: int) -> Iterator[Pair]:
    """Pair a whole run with one that resumes from a checkpoint, and so makes `skipped` fewer steps.

    Both runs begin alike and end at the same point, but the second counts its steps from 0. So its steps are shifted by
    `skipped` once the common beginning is over.
    """
    for a, b in itertools.zip_longest(first, second):
        if a is None or b is None or a.step or a.site.exact_key != b.site.exact_key:
            rest = (event._replace(step=event.step + skipped) for event in itertools.chain([b] if b else [], second))
            yield from align(itertools.chain([a] if a else [], first), rest, exact=True)
            return
        yield a, b


def _match(left: list[Anchored], right: list[Anchored], exact: bool) -> dict[int, int]:
    """Map the indices of events in `left` to those of their partners in `right`, trying the surest keys first."""
    partners: dict[int, int] = {}
    # All that a library does for one line has one key, so an extra event would shift the rest. Where the counts differ,
    # events with the same whole call stack are therefore paired first.
    ours, theirs = (Counter(key for key, _ in items) for items in (left, right))
    uneven = {key for key, count in ours.items() if count != theirs[key]}
    _pair_by(lambda item: item[0] in uneven and (item[0], item[1].site.route), left, right, partners, same_counts=False)
    _pair_by(lambda item: item[0], left, right, partners, same_counts=False)
    # These passes pair events whose line was edited, or which follow a call that only one run made.
    _pair_by(lambda item: _content(item[1]), left, right, partners, same_counts=False)
    _pair_by(lambda item: _is_result(item[1]) and _key(item[1], exact), left, right, partners, same_counts=True)
    return partners


def _pair_by(
    key_of: Callable[[Anchored], Hashable],
    left: list[Anchored],
    right: list[Anchored],
    partners: dict[int, int],
    *,
    same_counts: bool,
) -> None:
    """Pair the nth unpaired event of each key with the nth of the other run, adding to `partners`.

    An event whose key is false is left out. With `same_counts`, so is a key that one run has more often.
    """
    taken = set(partners.values())
    ours: dict[Hashable, deque[int]] = defaultdict(deque)
    theirs: dict[Hashable, deque[int]] = defaultdict(deque)
    for groups, items, used in ((ours, left, partners), (theirs, right, taken)):
        for index, item in enumerate(items):
            if index not in used and (key := key_of(item)):
                groups[key].append(index)
    for key, indices in ours.items():
        if not same_counts or len(indices) == len(theirs[key]):
            partners.update(zip(indices, theirs[key], strict=False))


def _merge(left: list[Anchored], right: list[Anchored], partners: dict[int, int]) -> Iterator[Pair]:
    """Yield the pairs in the first run's order, with the second run's unpaired events in their places."""
    taken = set(partners.values())
    alone = deque(index for index in range(len(right)) if index not in taken)
    for index, (_, event) in enumerate(left):
        partner = partners.get(index)
        while alone and partner is not None and alone[0] < partner:
            yield None, right[alone.popleft()][1]
        yield event, None if partner is None else right[partner][1]
    yield from ((None, right[index][1]) for index in alone)


def _uncrossed(pairs: list[Pair]) -> list[Pair]:
    """Pair anew the ops that a library has run in another order during backward, on the very same values.

    DDP goes through its unused parameters in the order of their addresses. Paired by turn, such ops would seem to vary.
    """
    misfits: dict[str, list[tuple[int, Event, Event]]] = defaultdict(list)
    for index, (a, b) in enumerate(pairs):
        if a is not None and b is not None and _is_library_backward(b) and _task(a) != _task(b):
            misfits[b.site.key].append((index, a, b))
    for group in misfits.values():
        if _write_over_each_other(b for _, _, b in group):
            # The order of these ops decides what is left in memory, so it is a real difference.
            continue
        left: list[Anchored] = [(_task(a), a) for _, a, _ in group]
        right: list[Anchored] = [(_task(b), b) for _, _, b in group]
        partners: dict[int, int] = {}
        _pair_by(lambda item: item[0], left, right, partners, same_counts=False)
        _pair_by(lambda item: "the rest, in turn", left, right, partners, same_counts=False)
        for turn, (index, a, _) in enumerate(group):
            pairs[index] = a, right[partners[turn]][1]
    return pairs


def _write_over_each_other(events: Iterable[Event]) -> bool:
    """Return whether ops with different tasks write to the same place in memory."""
    tasks: dict[tuple[int, int], set[Hashable]] = defaultdict(set)
    for event in events:
        for value in event.outputs:
            tasks[value[STORAGE], value[OFFSET]].add(_task(event))
    return any(len(writers) > 1 for writers in tasks.values())


def _is_library_backward(event: Event) -> bool:
    site = event.site
    return site.phase is Phase.BACKWARD and site.kind is Kind.OP and bool(site.stack) and not site.stack[-1].user


def _task(event: Event) -> Hashable:
    """Return a key for what an op was asked to do.

    An op that only overwrites a tensor has no input, so the dtype, shape and strides of its output count too.
    """
    return _content(event), *(value[FORM] for value in event.outputs)


def _key(event: Event, exact: bool) -> str:
    return event.site.exact_key if exact else event.site.key


def _content(event: Event) -> Hashable:
    """Return a key made of the event's op and the values of its arguments, without its line."""
    return event.site.loose_key, event.constants, *(value[FINGERPRINT] for value in event.inputs)


def _is_result(event: Event) -> bool:
    return event.site.kind is Kind.RESULT
