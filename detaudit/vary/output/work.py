"""Recognises the numbers in the output that differ only because the sides divide or resume their work differently."""

import itertools
import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from detaudit.terms import Role
from detaudit.trace.sides import ProcessRecord, ReadNumber
from detaudit.vary.output.tokens import Token

_PERCENT = 100


class SidesWork:
    """How much work each side does: its steps, and its model calls in each."""

    def __init__(self, first: ProcessRecord, variant: ProcessRecord, *, steps: int = 0, offset: int = 0) -> None:
        """The first side makes `steps` steps, and the variant takes over after `offset` of them."""
        self.offset = offset
        self._steps = steps
        self._first_reads = _by_line(first.numbers)
        self._variant_reads = _by_line(variant.numbers)
        first_passes = _calls(first, trains=True)
        variant_passes = _calls(variant, trains=True)
        self._passes_in_a_step = first_passes[offset], variant_passes[0]
        self._is_split = _are_unequal_counts(*self._passes_in_a_step)
        # Each share is a pair of unequal numbers of calls, which the sides make for the same work.
        self._shares = []
        if self._is_split:
            self._shares.append(self._passes_in_a_step)
        evaluations = _calls(first, trains=False).total(), _calls(variant, trains=False).total()
        if _are_unequal_counts(*evaluations) and not offset:
            self._shares.append(evaluations)
        self._of_pieces = self._read_of_pieces(first, first_passes), self._read_of_pieces(variant, variant_passes)

    @property
    def is_alike(self) -> bool:
        """Whether the sides make the same steps, in the same way."""
        return not (self.offset or self._shares)

    def are_counts(self, first: int, second: int, step: int | None = None) -> bool:
        """Return whether these count the steps, calls or samples of the two sides. `step` is the first side's."""
        if step is None:
            step = self._steps
        if self.offset and self._count_steps(first, second, step):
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
        if step is None:
            step = self._steps
        if not self.offset or step <= self.offset or not all(token.is_fraction for token in tokens):
            return False
        first_token, resumed_token = tokens
        own_steps = step - self.offset
        # A trainer may read its running sum at each log, and what is left of it at another line in the end.
        read_at = list(self._variant_reads)
        for lines in (*itertools.combinations(read_at, 1), *itertools.combinations(read_at, 2)):
            resumed = _values_until(own_steps, self._variant_reads, lines)
            if not resumed:
                continue
            if any(resumed_token.shows(sum(resumed) / divisor) for divisor in (len(resumed), own_steps, step)):
                first = _values_until(step, self._first_reads, lines)
                if any(first_token.shows(mean) for mean in _possible_means(first, step, more_than=len(resumed))):
                    return True
        return False

    def is_of_a_piece(self, tokens: tuple[Token, Token], step: int | None) -> bool:
        """Return whether a side shows what it has read of one piece of a batch, such as the last piece's loss."""
        for token, numbers in zip(tokens, self._of_pieces, strict=True):
            # A step's values are often read after its update, and so count to the next step.
            steps = [None] if step is None else [step, step - 1]
            if token.is_fraction and any(_is_among(token, numbers.get(key, ())) for key in steps):
                return True
        return False

    def _read_of_pieces(self, process: ProcessRecord, passes: Counter[int]) -> dict[int | None, list[float]]:
        """Return the sorted numbers that a side read in its loop, by step, and all of them under None.

        Each is there as it was read, scaled to the whole batch, and in percent.
        """
        pieces = max(passes.values(), default=0)
        if not self._is_split or pieces < 2:
            return {}
        in_loop = {number.line for number in process.numbers if number.step in passes}
        factors = {1, _PERCENT, pieces, max(self._passes_in_a_step) / min(self._passes_in_a_step)}
        numbers: dict[int | None, list[float]] = defaultdict(list)
        for step, line, value in process.numbers:
            # NaN is left out, since it cannot be sorted.
            if line in in_loop and not math.isnan(value):
                for key in (step, None):
                    numbers[key] += (value * factor for factor in factors)
        return {step: sorted(values) for step, values in numbers.items()}


def _by_line(numbers: Sequence[ReadNumber]) -> dict[str, list[ReadNumber]]:
    series = defaultdict(list)
    for number in numbers:
        series[number.line].append(number)
    return dict(series)


def _values_until(step: int, reads: dict[str, list[ReadNumber]], lines: Sequence[str]) -> list[float]:
    values = []
    for line in lines:
        values += [number.value for number in reads.get(line, ()) if number.step <= step]
    return values


def _possible_means(values: list[float], steps: int, *, more_than: int) -> Iterator[float]:
    """Yield the mean over all steps, and those of the last values, since a mean may be that of the latest epoch."""
    yield sum(values) / steps
    for count, total in enumerate(itertools.accumulate(reversed(values)), 1):
        if count > more_than:
            yield total / count


def _are_unequal_counts(first: int, second: int) -> bool:
    return first > 0 and second > 0 and first != second


def _calls(process: ProcessRecord, *, trains: bool) -> Counter[int]:
    """Count the calls in each step of the model that is called most."""
    keys = [key for key in process.results if key.role is Role.OUTPUT and key.trains == trains]
    models = Counter(key.call.rpartition("#")[0] for key in keys)
    most = max(models, key=models.__getitem__, default="")
    return Counter(key.step for key in keys if key.call.rpartition("#")[0] == most)


def _is_among(token: Token, ordered: Sequence[float]) -> bool:
    assert token.number is not None
    place = bisect_left(ordered, token.number)
    return any(map(token.shows, ordered[max(0, place - 1) : place + 1]))
