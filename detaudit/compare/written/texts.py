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
        text = text_of(line)
        words = rules.words_of(text) if rules.does_other_work else None
        return rules.allowing(path, text), words

    def are_equal(ours: T | None, theirs: T | None) -> bool:
        return ours is not None and theirs is not None and rules.are_equal(text_of(ours), text_of(theirs))

    unequal = []
    for ours, theirs in grouped(first, second, kind_of):
        count = max(len(ours), len(theirs))
        if rules.does_other_work and len(ours) != len(theirs):
            rules.tally.add(Fate.SKIPPED, role, count)
            continue
        entry = rules.allowing(path, text_of((ours or theirs)[0]))
        if not is_ordered or len(ours) != len(theirs):
            ours, theirs = _without_common(ours, theirs, lambda line: rules.labels.out_of(text_of(line)))
        found = [pair for pair in itertools.zip_longest(ours, theirs) if not are_equal(*pair)]
        rules.tally.add(Fate.EQUAL, role, count - len(found))
        if found and entry:
            rules.tally.allow(entry, role, len(found))
        else:
            unequal += found
    return unequal


def _without_common(first: list[T], second: list[T], key: Callable[[T], str]) -> tuple[list[T], list[T]]:
    """Return what is left of each list once the lines that both have are taken out."""
    first_keys = [key(line) for line in first]
    second_keys = [key(line) for line in second]
    return _beyond(first, first_keys, Counter(second_keys)), _beyond(second, second_keys, Counter(first_keys))


def _beyond(lines: list[T], keys: list[str], partners: Counter[str]) -> list[T]:
    """Return the lines that are left once each partner has taken the first line with its key."""
    rest = []
    for line, key in zip(lines, keys, strict=True):
        if partners[key]:
            partners[key] -= 1
        else:
            rest.append(line)
    return rest
