"""Takes out of a text the names and numbers that only tell one run from another."""

import re
import time
from collections.abc import Iterable, Sequence
from functools import cached_property

MARK = "<label>"
_ADDRESS = r"(?<= at )0x[0-9a-f]{8,}"  # as Python shows an object
_TIME_OF_DAY = re.compile(r"(?<![\d:])(\d\d):(\d\d):(\d\d)(?:[.,]\d+)?(?![\d:])")
_DAY_S = 24 * 3600
_CANDIDATE = re.compile(rf"{_ADDRESS}|(?<![\d.])\d+(?!\.?\d)")
TEMPORARY_LENGTH = 8  # of the names that `tempfile` makes up
_TEMPORARY = re.compile(rf"(?=([a-z0-9_]{{{TEMPORARY_LENGTH}}}))")


class Labels:
    """Those of both runs are taken out of either, so that a result which equals one by chance stays equal."""

    def __init__(self, made_up: Iterable[str], spans: Sequence[tuple[float, float]]) -> None:
        """`made_up` are process ids and temporary names. `spans` say when each run began and ended."""
        made_up = set(made_up)
        self._numbers = {each for each in made_up if each.isdigit()}
        self._temporary = {each for each in made_up - self._numbers if _TEMPORARY.findall(each) == [each]}
        self._others = made_up - self._numbers - self._temporary
        self._spans = spans

    def out_of(self, text: str) -> str:
        if self._others:
            text = self._of_others.sub(MARK, text)
        for name in self._temporary.intersection(_TEMPORARY.findall(text)) if self._temporary else ():
            text = text.replace(name, MARK)
        text = _TIME_OF_DAY.sub(self._unless_another_time, text)
        return _CANDIDATE.sub(self._unless_another_number, text)

    @cached_property
    def _of_others(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self._others, key=len, reverse=True))))

    def _unless_another_number(self, found: re.Match[str]) -> str:
        return MARK if found[0] in self._numbers or found[0].startswith("0x") else found[0]

    def _unless_another_time(self, found: re.Match[str]) -> str:
        """Native code and shells read a clock that cannot be replayed. Their stamps show a moment of the run itself."""
        hours, minutes, seconds = map(int, found.groups())
        shown = hours * 3600 + minutes * 60 + seconds
        for began, ended in self._spans:
            for zone in (0, time.localtime(began).tm_gmtoff):
                if (shown - int(began) - zone) % _DAY_S <= ended - int(began):
                    return MARK
        return found[0]
