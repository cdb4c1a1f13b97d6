"""Tells whether two runs of a side differ only in times, from a replayed run that may differ in other places."""

from collections import Counter
from collections.abc import Hashable, Iterable

from detaudit.contents.parts import FilePart, are_equal
from detaudit.contents.reading import parts_of
from detaudit.vary.output.tokens import changes_between, places_of, tokens_of
from detaudit.written.labels import Labels
from detaudit.written.record import LeftFile, Written

# The parts are in their order. Each key has the count of its part among those of the same name or line of code.
_Parts = dict[tuple[Hashable, int], FilePart]


class ReplayedOutput:
    """The output of a side's first run, of a repeat with the real clock, and of a run with the first one's clock.

    That last run is in float64, so its results have other digits. It counts only where the repeat differs.
    """

    def __init__(self, first: Written, repeat: Written, replayed: Written) -> None:
        self._first = first
        self._repeat = repeat
        self._replayed = replayed
        self._repeat_labels = Labels(first, repeat)
        self._replayed_labels = Labels(first, replayed)
        self._all_labels = Labels(first, repeat, replayed)

    def shows_only_times(self) -> bool:
        """Return whether the replay takes back every difference. If it does not, a plain replay has to tell."""
        if not self._parts_agree(_printed(self._first), _printed(self._repeat), _printed(self._replayed)):
            return False
        if len(self._first.files) != len(self._repeat.files):
            return False
        return all(map(self._files_agree, self._first.files, self._repeat.files))

    def _files_agree(self, path: str, repeat_path: str) -> bool:
        first = self._first.files[path]
        repeat = self._repeat.files[repeat_path]
        if path == repeat_path and first == repeat:
            return True
        replayed = self._replayed_file(path)
        if replayed is None or not (first.is_whole and repeat.is_whole and replayed.is_whole):
            return False
        if first in (repeat, replayed):
            return True
        if not (first.content and repeat.content and replayed.content):
            return False
        return self._parts_agree(
            *(_named(parts_of(each)) for each in (first.content, repeat.content, replayed.content))
        )

    def _replayed_file(self, path: str) -> LeftFile | None:
        files = self._replayed.files
        if path in files:
            return files[path]
        return next((left for other, left in files.items() if self._replayed_labels.are_equal(path, other)), None)

    def _parts_agree(self, first: _Parts, repeat: _Parts, replayed: _Parts) -> bool:
        if list(first) != list(repeat):
            return False
        return all(self._part_agrees(part, repeat[key], replayed.get(key)) for key, part in first.items())

    def _part_agrees(self, first: FilePart, repeat: FilePart, replayed: FilePart | None) -> bool:
        if _are_equal(first, repeat, self._repeat_labels):
            return True
        if replayed is None:
            return False
        if _are_equal(first, replayed, self._replayed_labels):
            return True
        if not all(isinstance(part.value, str) for part in (first, repeat, replayed)):
            return False
        # One line may show both a time and a result.
        doubtful = self._changed_places(first, repeat)
        return bool(doubtful) and doubtful.isdisjoint(self._changed_places(first, replayed))

    def _changed_places(self, first: FilePart, second: FilePart) -> set[int]:
        ours, theirs = (tokens_of(self._all_labels.out_of(str(part.value))) for part in (first, second))
        return {place for change in changes_between(ours, theirs) for place in places_of(change.first)}


def _are_equal(first: FilePart, second: FilePart, labels: Labels) -> bool:
    if isinstance(first.value, str) and isinstance(second.value, str):
        return labels.are_equal(first.value, second.value)
    return are_equal(first, second)


def _printed(written: Written) -> _Parts:
    """Return the lines that stay standing. The clock decides when a progress bar is drawn over."""
    standing = (line for line in written.lines if not line.is_drawn_over)
    return _counted(((line.site, line.step), FilePart("", line.text)) for line in standing)


def _named(parts: Iterable[FilePart]) -> _Parts:
    return _counted((part.name, part) for part in parts)


def _counted(parts: Iterable[tuple[Hashable, FilePart]]) -> _Parts:
    turns: Counter[Hashable] = Counter()
    counted = {}
    for name, part in parts:
        turns[name] += 1
        counted[name, turns[name]] = part
    return counted
