"""Takes *labels* out of a text: the names and numbers that only tell one run from another.

Those are process ids, temporary names, UUIDs, addresses and timestamps. Most are recognised by evidence from the run:
it reported that id or name, or the time falls within it. A few that libraries print are known by their form.
"""

import re
import time
from collections.abc import Iterable, Set
from functools import cached_property

from detaudit.written.record import Written

MARK = "<label>"
_MADE_UP_BY_LIBRARIES = re.compile(
    r"(?<= at )0x[0-9a-f]{8,}"  # Python shows an object by its address.
    r"|(?<= bytes \(free: )\d+(?=, total: \d+\))"  # Torch's allocator reads this gauge in native code.
    r"|(?<=\x1b]8;id=)\d+"  # A terminal does not show the id of a link.
)
_SECONDS = re.compile(r"(?<!\d)(\d{10})(?:\.\d+|(?:\d{3}){0,3})(?!\d)")
_TEN_DIGITS = re.compile(r"\d\d{9}")
_TIME_OF_DAY = re.compile(r"(?<![\d:])(\d\d):(\d\d):(\d\d)(?:[.,]\d+)?(?![\d:])")
_DAY_S = 24 * 3600
# A decimal fraction is matched whole, so that no part of it is taken for an id.
_FRACTION = r"(?<![\w.])\d+\.\d+(?!\.?\d)"
_CANDIDATE = re.compile(rf"{_FRACTION}|\d+")
_DIGITS = re.compile(r"\d+")
# The names that `tempfile` makes up have this many characters.
TEMPORARY_LENGTH = 8
_TEMPORARY = re.compile(rf"(?=([a-z0-9_]{{{TEMPORARY_LENGTH}}}))")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# A UUID is often cut to this many characters.
_OF_A_UUID = 8
_HEX = re.compile(rf"(?=([0-9a-f]{{{_OF_A_UUID}}}))")
_FEW_LABELS = 30


class Labels:
    """The labels of one or two runs.

    Those of both runs are taken out of either text, so that a result which equals one by chance stays equal.
    """

    def __init__(self, *runs: Written) -> None:
        self._runs = runs
        self._spans: list[tuple[float, float]] = []
        made_up: set[str] = set()
        for run in runs:
            self._spans += run.spans
            made_up |= run.labels
        self._numbers = {label for label in made_up if label.isdigit()}
        self._temporary = {label for label in made_up - self._numbers if _TEMPORARY.findall(label) == [label]}
        self._uuids = {label[:_OF_A_UUID]: label for label in made_up if _UUID.fullmatch(label)}
        self._others = made_up - self._numbers - self._temporary - set(self._uuids.values())

    def are_equal(self, first: str, second: str) -> bool:
        """Return whether two texts differ in nothing but labels.

        A process id can be as small as a count. So where two numbers differ, each must be an id of its own run.
        """
        if first == second:
            return True
        if self.out_of(first) != self.out_of(second):
            return False
        first_numbers = _DIGITS.findall(self._without_names(first))
        second_numbers = _DIGITS.findall(self._without_names(second))
        for ours, theirs in zip(first_numbers, second_numbers, strict=False):
            if ours == theirs or ours not in self._numbers:
                continue
            if ours not in self._runs[0].labels or theirs not in self._runs[-1].labels:
                return False
        return True

    def out_of(self, text: str) -> str:
        """Return the text with `MARK` in place of each label."""
        text = self._without_names(text)
        if self._numbers.isdisjoint(_DIGITS.findall(text)):
            return text
        return _CANDIDATE.sub(self._unless_another_number, text)

    def _without_names(self, text: str) -> str:
        """Replace every label except those that are plain numbers, such as process ids."""
        for start in _found_in(text, self._uuids.keys(), _HEX):
            whole = self._uuids[start]
            text = text.replace(whole, MARK).replace(whole.replace("-", ""), MARK).replace(start, MARK)
        if self._others:
            text = self._of_others.sub(MARK, text)
        for name in _found_in(text, self._temporary, _TEMPORARY):
            text = text.replace(name, MARK)
        # These patterns are slow, since they are tried at every character. So each follows a quick test.
        if ":" in text:
            text = _TIME_OF_DAY.sub(self._unless_another_time, text)
        if _TEN_DIGITS.search(text):
            text = _SECONDS.sub(self._unless_another_moment, text)
        if "0x" in text or "(free: " in text or "\x1b" in text:
            text = _MADE_UP_BY_LIBRARIES.sub(MARK, text)
        return text

    @cached_property
    def _of_others(self) -> re.Pattern[str]:
        """A pattern for the remaining labels. A folder stands for every path inside it."""
        patterns = []
        for label in sorted(self._others, key=len, reverse=True):
            rest_of_path = r"[\w./-]*" if label.endswith("/") else ""
            patterns.append(re.escape(label) + rest_of_path)
        return re.compile("|".join(patterns))

    def _unless_another_number(self, found: re.Match[str]) -> str:
        return MARK if found[0] in self._numbers else found[0]

    def _unless_another_moment(self, found: re.Match[str]) -> str:
        """Replace a number of seconds since 1970, such as a file's time, if it falls within a run."""
        is_within_a_run = any(int(began) <= int(found[1]) <= ended for began, ended in self._spans)
        return MARK if is_within_a_run else found[0]

    def _unless_another_time(self, found: re.Match[str]) -> str:
        """Replace a time of day if it falls within a run, in UTC or in local time.

        Native code and shells read a clock that cannot be replayed, so their timestamps are recognised this way.
        """
        hours, minutes, seconds = map(int, found.groups())
        shown = hours * 3600 + minutes * 60 + seconds
        for began, ended in self._spans:
            for zone in (0, time.localtime(began).tm_gmtoff):
                if (shown - int(began) - zone) % _DAY_S <= ended - int(began):
                    return MARK
        return found[0]


def _found_in(text: str, labels: Set[str], candidates: re.Pattern[str]) -> Iterable[str]:
    """Return the labels that the text holds. Where there are many, the text's `candidates` are looked up instead."""
    if len(labels) <= _FEW_LABELS:
        return [label for label in labels if label in text]
    return labels & set(candidates.findall(text))
