"""Pairs the lines of two texts."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

from detaudit.compare.account import Fate
from detaudit.compare.written.tally import WrittenRules
from detaudit.terms import Role

T = TypeVar("T")


def grouped(first: Sequence[T], second: Sequence[T], key: Callable[[T], Hashable]) -> Iterator[tuple[list[T], list[T]]]:
    """Return, for each key, the items of both runs that have it."""
    groups: dict[Hashable, tuple[list[T], list[T]]] = defaultdict(lambda: ([], []))
    for run, items in enumerate((first, second)):
        for item in items:
            groups[key(item)][run].append(item)
    return iter(groups.values())


def unequal_lines(
    first: Sequence[T],
    second: Sequence[T],
    text_of: Callable[[T], str],
    rules: WrittenRules,
    role: Role,
    *,
    path: str | None = None,
    is_ordered: bool = True,
) -> list[tuple[T | None, T | None]]:
    """Return the pairs of lines that differ, and tally all others.

    A line that only one run has is paired with None.
    """
    if list(map(text_of, first)) == list(map(text_of, second)):
        rules.tally.add(Fate.EQUAL, role, len(first))
        return []

    def kind_of(line: T) -> Hashable:
        return rules.allowing(path, text_of(line)), rules.does_other_work and rules.words_of(text_of(line))

    unequal = []
    for ours, theirs in grouped(first, second, kind_of):
        if rules.does_other_work and len(ours) != len(theirs):
            rules.tally.add(Fate.SKIPPED, role, max(len(ours), len(theirs)))
            continue
        count = max(len(ours), len(theirs))
        if not is_ordered or len(ours) != len(theirs):
            ours, theirs = _without_common(ours, theirs, lambda line: rules.labels.out_of(text_of(line)))
        pairs = itertools.zip_longest(ours, theirs)
        found = [(a, b) for a, b in pairs if a is None or b is None or not rules.are_equal(text_of(a), text_of(b))]
        rules.tally.add(Fate.EQUAL, role, count - len(found))
        if found and (entry := rules.allowing(path, text_of((ours or theirs)[0]))):
            rules.tally.allow(entry, role, len(found))
        else:
            unequal += found
    return unequal


def _without_common(first: list[T], second: list[T], key: Callable[[T], str]) -> tuple[list[T], list[T]]:
    """Return what is left of each list once the lines that both have are taken out."""
    keyed = [[(key(line), line) for line in lines] for lines in (first, second)]
    common = Counter(key for key, _ in keyed[0]) & Counter(key for key, _ in keyed[1])
    rests: list[list[T]] = [[], []]
    for rest, lines in zip(rests, keyed, strict=True):
        left = common.copy()
        for text, line in lines:
            left[text] -= 1
            if left[text] < 0:
                rest.append(line)
    return rests[0], rests[1]
