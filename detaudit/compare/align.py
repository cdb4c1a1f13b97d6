"""Pairs each event of one run with the same event of the other.

The traces are read step by step, at most `WINDOW` events at a time, so memory stays bounded. If both windows have the
same sequence of keys, their events pair in order. Otherwise `_match` pairs them by ever looser keys. An event's key has
two parts: its site, and its *anchor*, which is the latest call of an outermost module in that step. With `exact`, sites
must also agree in the line of each of the user's callers.
"""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator

from detaudit.terms import Phase
from detaudit.trace.events import FINGERPRINT, FORM, OFFSET, STORAGE, Event
from detaudit.trace.sites import Kind

WINDOW = 8192
Pair = tuple[Event | None, Event | None]
# This is an event with the key by which it is to be paired.
_Keyed = tuple[Hashable, Event]
# This maps the index of each paired event of the first run to that of its partner.
_Partners = dict[int, int]


class _Cursor:
    """Reads one run's events, and gives each its key."""

    def __init__(self, events: Iterable[Event], exact: bool) -> None:
        self._exact = exact
        self._events = iter(events)
        self.next = next(self._events, None)
        self._step = -1
        self._anchor: Hashable = None
        # This counts the calls of each outermost module in the current step.
        self._calls: Counter[str] = Counter()

    def fill(self, window: list[_Keyed], step: int) -> bool:
        """Move the events up to the end of `step` into the window. Return False if it fills up before that."""
        while self.next is not None and self.next.step <= step:
            if len(window) >= WINDOW:
                return False
            event = self.next
            key = _key(event, self._exact)
            if event.step != self._step:
                self._step = event.step
                self._anchor = None
                self._calls = Counter()
            if event.site.kind is Kind.TOP:
                self._calls[key] += 1
                self._anchor = (key, self._calls[key])
            window.append(((self._anchor, key), event))
            self.next = next(self._events, None)
        return True


def align(first: Iterable[Event], second: Iterable[Event], exact: bool) -> Iterator[Pair]:
    """Yield pairs in the first run's order. An event that only one run has is paired with None."""
    cursors = (_Cursor(first, exact), _Cursor(second, exact))
    while next_steps := [cursor.next.step for cursor in cursors if cursor.next is not None]:
        for pairs in _windows_of_step(*cursors, min(next_steps), exact):
            yield from _uncrossed(pairs)


def _windows_of_step(first: _Cursor, second: _Cursor, step: int, exact: bool) -> Iterator[list[Pair]]:
    """Yield the pairs of one step, a window at a time."""
    left: list[_Keyed] = []
    right: list[_Keyed] = []
    is_step_over = False
    while not is_step_over:
        is_left_whole = first.fill(left, step)
        is_right_whole = second.fill(right, step)
        is_step_over = is_left_whole and is_right_whole
        left_end = len(left)
        right_end = len(right)
        if [key for key, _ in left] == [key for key, _ in right]:
            yield [(a, b) for (_, a), (_, b) in zip(left, right, strict=True)]
        else:
            partners = _match(left, right, exact)
            if partners and not is_step_over:
                # What follows the last pair may find its partner in the next window.
                left_end = max(partners) + 1
                right_end = max(partners.values()) + 1
            yield list(_merge(left[:left_end], right[:right_end], partners))
        del left[:left_end]
        del right[:right_end]


def align_resumed(first: Iterator[Event], second: Iterator[Event], skipped: int) -> Iterator[Pair]:
    """Pair a whole run with one that resumes from a checkpoint, and so makes `skipped` fewer steps.

    Both runs begin alike and end at the same point, but the second counts its steps from 0. So its steps are shifted by
    `skipped` once the common beginning is over.
    """
    for a, b in itertools.zip_longest(first, second):
        if not _begin_alike(a, b):
            shifted = (event._replace(step=event.step + skipped) for event in _put_back(b, second))
            yield from align(_put_back(a, first), shifted, exact=True)
            return
        yield a, b


def _begin_alike(a: Event | None, b: Event | None) -> bool:
    if a is None or b is None:
        return False
    return a.step == 0 and a.site.exact_key == b.site.exact_key


def _put_back(event: Event | None, rest: Iterator[Event]) -> Iterator[Event]:
    if event is None:
        return rest
    return itertools.chain([event], rest)


def _match(left: list[_Keyed], right: list[_Keyed], exact: bool) -> _Partners:
    """Find partners for the events of two windows, trying the surest keys first."""
    left_counts = Counter(key for key, _ in left)
    right_counts = Counter(key for key, _ in right)

    def by_whole_stack(key: Hashable, event: Event) -> Hashable:
        # All that a library does for one line has one key, so an extra event would shift the rest. Where the counts
        # differ, events with the same whole call stack are therefore paired first.
        if left_counts[key] == right_counts[key]:
            return None
        return key, event.site.route

    def results_without_anchor(_: Hashable, event: Event) -> Hashable:
        if event.site.kind is not Kind.RESULT:
            return None
        return _key(event, exact)

    partners: _Partners = {}
    _pair_by(by_whole_stack, left, right, partners)
    _pair_by(lambda key, _: key, left, right, partners)
    # These passes pair events whose line was edited, or which follow a call that only one run made.
    _pair_by(lambda _, event: _content(event), left, right, partners)
    _pair_by(results_without_anchor, left, right, partners, needs_equal_counts=True)
    return partners


def _pair_by(
    group_of: Callable[[Hashable, Event], Hashable],
    left: list[_Keyed],
    right: list[_Keyed],
    partners: _Partners,
    *,
    needs_equal_counts: bool = False,
) -> None:
    """Pair the nth unpaired event of each group with the nth of the other run, adding to `partners`.

    An event whose group is None is left out. With `needs_equal_counts`, so is a group that is larger in one run.
    """
    left_groups = _unpaired_indices(group_of, left, partners)
    right_groups = _unpaired_indices(group_of, right, set(partners.values()))
    for group, indices in left_groups.items():
        if not needs_equal_counts or len(indices) == len(right_groups[group]):
            partners.update(zip(indices, right_groups[group], strict=False))


def _unpaired_indices(
    group_of: Callable[[Hashable, Event], Hashable], window: list[_Keyed], paired: Container[int]
) -> defaultdict[Hashable, list[int]]:
    """Return the indices of a window's unpaired events, by group."""
    groups = defaultdict(list)
    for index, (key, event) in enumerate(window):
        if index not in paired:
            group = group_of(key, event)
            if group is not None:
                groups[group].append(index)
    return groups


def _merge(left: list[_Keyed], right: list[_Keyed], partners: _Partners) -> Iterator[Pair]:
    """Yield the pairs in the first run's order, with the second run's unpaired events in their places."""
    taken = set(partners.values())
    second_events = [event for _, event in right]
    alone = deque(index for index in range(len(right)) if index not in taken)
    for index, (_, event) in enumerate(left):
        if index not in partners:
            yield event, None
            continue
        while alone and alone[0] < partners[index]:
            yield None, second_events[alone.popleft()]
        yield event, second_events[partners[index]]
    for index in alone:
        yield None, second_events[index]


def _uncrossed(pairs: list[Pair]) -> list[Pair]:
    """Pair anew the ops that a library has run in another order during backward, on the very same values.

    DDP goes through its unused parameters in the order of their addresses. Paired by turn, such ops would seem to vary.
    """
    misfits: dict[str, list[tuple[int, Event, Event]]] = defaultdict(list)
    for index, (a, b) in enumerate(pairs):
        if a is None or b is None:
            continue
        if _is_library_backward(b) and _task(a) != _task(b):
            misfits[b.site.key].append((index, a, b))
    for group in misfits.values():
        if _write_over_each_other(b for _, _, b in group):
            # The order of these ops decides what is left in memory, so it is a real difference.
            continue
        left: list[_Keyed] = [(_task(a), a) for _, a, _ in group]
        right: list[_Keyed] = [(_task(b), b) for _, _, b in group]
        partners: _Partners = {}
        _pair_by(lambda task, _: task, left, right, partners)
        _pair_by(lambda _task, _event: "the rest, in turn", left, right, partners)
        for turn, (index, a, _) in enumerate(group):
            _, partner = right[partners[turn]]
            pairs[index] = (a, partner)
    return pairs


def _write_over_each_other(events: Iterable[Event]) -> bool:
    """Return whether ops with different tasks write to the same place in memory."""
    tasks_by_address: dict[tuple[int, int], set[Hashable]] = defaultdict(set)
    for event in events:
        for value in event.outputs:
            tasks_by_address[value[STORAGE], value[OFFSET]].add(_task(event))
    return any(len(tasks) > 1 for tasks in tasks_by_address.values())


def _is_library_backward(event: Event) -> bool:
    site = event.site
    if site.phase is not Phase.BACKWARD or site.kind is not Kind.OP:
        return False
    return bool(site.stack) and not site.stack[-1].user


def _task(event: Event) -> Hashable:
    """Return a key for what an op was asked to do.

    An op that only overwrites a tensor has no input, so the dtype, shape and strides of its output count too.
    """
    return _content(event), *(value[FORM] for value in event.outputs)


def _key(event: Event, exact: bool) -> str:
    return event.site.exact_key if exact else event.site.key


def _content(event: Event) -> Hashable:
    """Return a key made of the event's op and the values of its arguments, without its line."""
    site = event.site
    if site.tensor_count:
        # What a result holds beside its tensors may be only a time.
        return site.loose_key, *(value[FINGERPRINT] for value in event.inputs[: site.tensor_count])
    return site.loose_key, event.constants, *(value[FINGERPRINT] for value in event.inputs)
