"""Pairs the events of two runs, a bounded window at a time."""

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
    """A run's events, each keyed by its site and by the outermost call that it follows."""

    def __init__(self, events: Iterable[Event], exact: bool) -> None:
        self._exact = exact
        self._events = iter(events)
        self.next = next(self._events, None)
        self._step = -1
        self._anchor: Hashable = None
        self._calls: Counter[str] = Counter()

    def fill(self, window: list[Anchored], step: int) -> bool:
        """Add events up to `step`; return whether that took them all."""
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
    """Pair a run with one that resumes: that begins as the first does and ends where it ends, but counts from 0."""
    for a, b in itertools.zip_longest(first, second):
        if a is None or b is None or a.step or a.site.exact_key != b.site.exact_key:
            rest = (event._replace(step=event.step + skipped) for event in itertools.chain([b] if b else [], second))
            yield from align(itertools.chain([a] if a else [], first), rest, exact=True)
            return
        yield a, b


def _match(left: list[Anchored], right: list[Anchored], exact: bool) -> dict[int, int]:
    partners: dict[int, int] = {}
    # All that a library does for one line has one key, so an extra event would shift the rest.
    ours, theirs = (Counter(key for key, _ in items) for items in (left, right))
    uneven = {key for key, count in ours.items() if count != theirs[key]}
    _pair_by(lambda item: item[0] in uneven and (item[0], item[1].site.route), left, right, partners, same_counts=False)
    _pair_by(lambda item: item[0], left, right, partners, same_counts=False)
    # A second chance for events whose line was edited, or which follow a call that only one run made.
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
    """Pair the nth unpaired event of each key with the nth of the other run."""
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
            continue  # their order decides what is left
        left: list[Anchored] = [(_task(a), a) for _, a, _ in group]
        right: list[Anchored] = [(_task(b), b) for _, _, b in group]
        partners: dict[int, int] = {}
        _pair_by(lambda item: item[0], left, right, partners, same_counts=False)
        _pair_by(lambda item: "the rest, in turn", left, right, partners, same_counts=False)
        for turn, (index, a, _) in enumerate(group):
            pairs[index] = a, right[partners[turn]][1]
    return pairs


def _write_over_each_other(events: Iterable[Event]) -> bool:
    tasks: dict[tuple[int, int], set[Hashable]] = defaultdict(set)
    for event in events:
        for value in event.outputs:
            tasks[value[STORAGE], value[OFFSET]].add(_task(event))
    return any(len(writers) > 1 for writers in tasks.values())


def _is_library_backward(event: Event) -> bool:
    site = event.site
    return site.phase is Phase.BACKWARD and site.kind is Kind.OP and bool(site.stack) and not site.stack[-1].user


def _task(event: Event) -> Hashable:
    """What an op was asked to do. One that only overwrites a tensor has no input, so its output's form counts too."""
    return _content(event), *(value[FORM] for value in event.outputs)


def _key(event: Event, exact: bool) -> str:
    return event.site.exact_key if exact else event.site.key


def _content(event: Event) -> Hashable:
    return event.site.loose_key, event.constants, *(value[FINGERPRINT] for value in event.inputs)


def _is_result(event: Event) -> bool:
    return event.site.kind is Kind.RESULT
