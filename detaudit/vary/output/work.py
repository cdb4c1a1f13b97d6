"""Recognises the numbers in the output that differ only because the sides divide or resume their work differently."""

import itertools
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence

from detaudit.terms import Role
from detaudit.trace.sides import ReadNumber, Sheet
from detaudit.vary.output.tokens import Token

_PERCENT = 100


class SidesWork:
    """How much work each side does: its steps, and its model calls in each."""

    def __init__(self, first: Sheet, variant: Sheet, *, steps: int = 0, offset: int = 0) -> None:
        """The first side makes `steps` steps, and the variant takes over after `offset` of them."""
        self.offset = offset
        self._steps = steps
        self._series = [_by_line(sheet.numbers) for sheet in (first, variant)] if offset else [{}, {}]
        passes = [_calls(sheet, trains=True) for sheet in (first, variant)]
        evaluations = [_calls(sheet, trains=False).total() for sheet in (first, variant)]
        self._in_a_step = passes[0][offset], passes[1][0]
        self.is_split = all(self._in_a_step) and len(set(self._in_a_step)) > 1
        # Each share is a pair of unequal numbers of calls, which the sides make for the same work.
        self._shares = [self._in_a_step] if self.is_split else []
        if all(evaluations) and evaluations[0] != evaluations[1] and not offset:
            self._shares.append((evaluations[0], evaluations[1]))
        self._of_pieces = [
            self._read_of_pieces(sheet, calls) for sheet, calls in zip((first, variant), passes, strict=True)
        ]

    @property
    def is_alike(self) -> bool:
        return not (self.offset or self._shares)

    def are_counts(self, first: int, second: int, step: int | None = None) -> bool:
        """Return whether these count the steps, calls or samples of the two sides. `step` is the first side's."""
        if self.offset and self._count_steps(first, second, self._steps if step is None else step):
            return True
        for ours, theirs in self._shares:
            # Calls may be counted from 0, and more calls have fewer samples each.
            if first * theirs == second * ours or (first + 1) * theirs == (second + 1) * ours:
                return True
            if first * ours == second * theirs:
                return True
        return False

    def _count_steps(self, first: int, second: int, step: int) -> bool:
        """Return whether the numbers differ as counts do when the variant resumes after `offset` steps."""
        made = step - self.offset
        if (first, second) == (0, self.offset):
            # Each side shows the step at which it has started.
            return True
        if first - second == self.offset:
            return 0 <= second <= made + 1
        return made > 0 and first * made == second * step

    def are_means(self, tokens: tuple[Token, Token], step: int | None) -> bool:
        """Return whether each side shows the mean of what it has read so far. A resumed run's is over fewer steps."""
        step = self._steps if step is None else step
        first, resumed = self._series
        if step <= self.offset or not all(token.is_fraction for token in tokens):
            return False
        # A trainer may read its running sum at each log, and what is left of it at another line in the end.
        for lines in (*itertools.combinations(resumed, 1), *itertools.combinations(resumed, 2)):
            theirs = _values_until(step - self.offset, resumed, lines)
            divisors = (len(theirs), step - self.offset, step) if theirs else ()
            if any(tokens[1].shows(sum(theirs) / divisor) for divisor in divisors):
                ours = _values_until(step, first, lines)
                # The first side's mean may be that of its latest epoch.
                means = (total / count for count, total in enumerate(itertools.accumulate(reversed(ours)), 1))
                if any(
                    map(
                        tokens[0].shows, itertools.chain([sum(ours) / step], itertools.islice(means, len(theirs), None))
                    )
                ):
                    return True
        return False

    def is_of_a_piece(self, tokens: tuple[Token, Token], step: int | None) -> bool:
        """Return whether a side shows what it has read of one piece of a batch, such as the last piece's loss."""
        for token, numbers in zip(tokens, self._of_pieces, strict=True):
            # A step's values are often read after its update, and so count to the next step.
            steps = [None] if step is None else [step, step - 1]
            if token.is_fraction and any(_is_among(token, numbers.get(each, ())) for each in steps):
                return True
        return False

    def _read_of_pieces(self, sheet: Sheet, passes: Counter[int]) -> dict[int | None, list[float]]:
        """Return the sorted numbers that a side read in its loop, by step, and all of them under None.

        Each is there as it was read, scaled to the whole batch, and in percent.
        """
        pieces = max(passes.values(), default=0)
        if not self.is_split or pieces < 2:
            return {}
        in_loop = {number.line for number in sheet.numbers if number.step in passes}
        factors = {1, _PERCENT, pieces, max(self._in_a_step) / min(self._in_a_step)}
        numbers: dict[int | None, list[float]] = defaultdict(list)
        for step, line, value in sheet.numbers:
            # NaN is left out, since it cannot be sorted.
            if line in in_loop and value == value:
                for key in (step, None):
                    numbers[key] += (value * factor for factor in factors)
        return {step: sorted(values) for step, values in numbers.items()}


def _by_line(numbers: Sequence[ReadNumber]) -> dict[str, list[ReadNumber]]:
    series = defaultdict(list)
    for number in numbers:
        series[number.line].append(number)
    return dict(series)


def _values_until(step: int, series: dict[str, list[ReadNumber]], lines: Sequence[str]) -> list[float]:
    return [number.value for line in lines for number in series.get(line, ()) if number.step <= step]


def _calls(sheet: Sheet, *, trains: bool) -> Counter[int]:
    """Count the calls in each step of the model that is called most."""
    keys = [key for key in sheet.results if key.role is Role.OUTPUT and key.trains == trains]
    models = Counter(key.call.rpartition("#")[0] for key in keys)
    most = max(models, key=models.__getitem__, default="")
    return Counter(key.step for key in keys if key.call.rpartition("#")[0] == most)


def _is_among(token: Token, ordered: Sequence[float]) -> bool:
    assert token.number is not None
    place = bisect_left(ordered, token.number)
    return any(map(token.shows, ordered[max(0, place - 1) : place + 1]))
