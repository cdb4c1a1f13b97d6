"""Says what differs between the outputs of two sides once times, the setting and counts of work are set aside."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detaudit.causes.origin import Mismatch
from detaudit.compare.account import Fate
from detaudit.compare.written.tally import WrittenRules, WrittenTally
from detaudit.contents.parts import FilePart, are_equal
from detaudit.files import shown_path
from detaudit.ops.rounding import EPSILON_32
from detaudit.terms import Tolerance
from detaudit.trace.plan import Plan
from detaudit.vary.output.kept import KeptOutput
from detaudit.vary.output.pairs import CommonGround, ItemPair, OutputItem, OutputPairs
from detaudit.vary.output.setting import VariedSetting
from detaudit.vary.output.tokens import TextChange, Token, changes_between, places_of, tokens_of
from detaudit.vary.output.work import SidesWork
from detaudit.written.environment import shown_safely
from detaudit.written.labels import Labels

# Outside torch there is no run in float64 to go by. So only a few of float32's last places pass for rounding there.
ROUNDING_PLACES = 8
# As a place, this stands for the whole of a part that is not text.
WHOLE = -1
Array = NDArray[Any]
Texts = tuple[list[Token], list[Token]]
# For each item's key, these are the places that have been seen to follow the clock or to count the runs.
_LabelPlaces = dict[Hashable, set[int]]


@dataclass(kw_only=True)
class Discrepancy:
    """One place at which a pair differs."""

    # This is the index of its first token in the first side's text.
    place: int
    # The error is a share of the larger magnitude.
    error: float = math.inf
    # It is small enough to be rounding.
    is_rounding: bool = False
    # It is within the tolerance.
    within: bool = False
    numbers: tuple[Token, Token] | None = None
    # For an array, this is the largest absolute difference.
    max_abs: float | None = None


@dataclass(kw_only=True)
class OutputDifference:
    """A printed line or a part of a file that differs in more than its labels."""

    first: OutputItem
    second: OutputItem
    discrepancies: list[Discrepancy]

    @property
    def within(self) -> bool:
        return all(discrepancy.within for discrepancy in self.discrepancies)

    @property
    def is_rounding(self) -> bool:
        return all(discrepancy.is_rounding for discrepancy in self.discrepancies)

    @property
    def error(self) -> float:
        return max(discrepancy.error for discrepancy in self.discrepancies)

    @property
    def length(self) -> int:
        """The length of the first text in tokens. Places in two texts can be compared only if they are as long."""
        return len(tokens_of(_text_of(self.first) or ""))

    def mismatch(self, last_step: int) -> Mismatch:
        """Return the difference as the report shows it. A file is complete only by the `last_step`."""
        item = self.second
        where, first, second = shown_safely(self.first.part, item.part._replace(name=self.first.part.name))
        step = last_step if item.step is None else item.step
        mismatch = Mismatch(role=item.role, name=item.site.op, first=first, second=second, site=item.site, step=step)
        if item.path:
            return replace(mismatch, name=shown_path(item.path), where=where)
        return mismatch


@dataclass
class ComparedOutput:
    """The outcome of comparing the output of two runs."""

    tally: WrittenTally
    differences: list[OutputDifference] = field(default_factory=list)
    # These are the keys of the first run's items that had a partner.
    paired: set[Hashable] = field(default_factory=set)
    # These files were equal. Their names are given without dates.
    equal_files: set[str] = field(default_factory=set)

    def has_compared(self, item: OutputItem) -> bool:
        """Return whether an item with this one's key was compared, by itself or as part of an equal file."""
        return item.key in self.paired or (bool(item.path) and item.site.op in self.equal_files)


class OutputComparer:
    """Compares the outputs of two sides, after learning from runs of each side where its labels stand.

    A label is a time, an id or a run number: text that only tells one run from another.
    """

    def __init__(
        self,
        plan: Plan,
        setting: VariedSetting,
        work: SidesWork,
        common: CommonGround,
        tolerance: Tolerance | None = None,
    ) -> None:
        self._plan = plan
        self._setting = setting
        self._work = work
        self._common = common
        self._tolerance = tolerance
        self._first_labels: _LabelPlaces = defaultdict(set)
        self._variant_labels: _LabelPlaces = defaultdict(set)

    def learn_times(self, reference: KeptOutput, other: KeptOutput, *, variant: bool) -> None:
        """Learn labels from two runs of one side with different clocks. It repeats, so all that differs is a label."""
        labels = self._variant_labels if variant else self._first_labels
        for key, texts in self._unequal_items(reference, other):
            if texts is None:
                labels[key].add(WHOLE)
                continue
            for change in changes_between(*texts):
                labels[key].update(places_of(change.first))

    def learn_run_numbers(self, variant: KeptOutput, following: KeptOutput) -> None:
        """Learn labels from two successive runs of the variant. A number that goes up by one only counts the runs."""
        for key, texts in self._unequal_items(variant, following):
            if texts:
                counts = (change for change in changes_between(*texts) if _is_one_higher(change, *texts))
                self._variant_labels[key].update(change.first.start for change in counts)

    def _unequal_items(self, first: KeptOutput, second: KeptOutput) -> Iterator[tuple[Hashable, Texts | None]]:
        """Yield the key of each item in which two runs of one side differ, with both versions if it is text."""
        rules = self._rules([first, second])
        pairs = OutputPairs(first, second, rules, CommonGround())
        files = chain.from_iterable(pairs.files(are_one_name=lambda *_: False))
        for ours, theirs in (*pairs.printed(), *files):
            if not are_equal(ours.part, theirs.part):
                yield ours.key, _tokens_of_pair(ours, theirs, rules)

    def compare(self, first: KeptOutput, variant: KeptOutput, *, knows_times: bool = True) -> ComparedOutput:
        """Compare a run of each side.

        Pass `knows_times` only for the reference runs of `learn_times`, since only they have their times at known
        places.
        """
        rules = self._rules([first, variant])
        found = ComparedOutput(rules.tally)
        pairs = OutputPairs(first, variant, rules, self._common)
        for pair in pairs.printed():
            self._add(found, [pair], rules, knows_times=knows_times)
        for parts in pairs.files(self._are_one_name):
            self._add(found, parts, rules, knows_times=knows_times)
        kept = {left.content for left in variant.written.files.values()} - {None}
        equal = (path for path, left in first.written.files.items() if left.content in kept)
        found.equal_files = {rules.timeless(shown_path(path)) for path in equal}
        return found

    def _rules(self, outputs: Sequence[KeptOutput]) -> WrittenRules:
        """Return the rules that take the runs' known labels out of a text.

        A process id may be as small as a count, so it is left in. The runs of a side show where it stands.
        """
        runs = []
        for output in outputs:
            labels = {label for label in output.written.labels if not label.isdigit()}
            runs.append(replace(output.written, labels=labels))
        return WrittenRules(self._plan, Labels(*runs), does_other_work=True)

    def _add(self, found: ComparedOutput, pairs: list[ItemPair], rules: WrittenRules, *, knows_times: bool) -> None:
        """Count one printed line, or one file by the gravest fate among its parts."""
        if not pairs:
            return
        fates: list[Fate] = []
        for first, second in pairs:
            fates += self._add_pair(found, first, second, rules, knows_times=knows_times)
        gravest = next((fate for fate in (Fate.SHAPE, Fate.DIFFERS, *fates) if fate in fates), Fate.EQUAL)
        _, item = pairs[0]
        rules.tally.add(gravest, item.role, example=item.where)

    def _add_pair(
        self, found: ComparedOutput, first: OutputItem, second: OutputItem, rules: WrittenRules, *, knows_times: bool
    ) -> list[Fate]:
        """Add the difference of a pair if it has one that counts, and return the fates of the places that differ."""
        found.paired.add(first.key)
        judged = list(self._judge(first, second, rules, knows_times=knows_times))
        fates = [place for place in judged if isinstance(place, Fate)]
        discrepancies = [place for place in judged if isinstance(place, Discrepancy)]
        if not discrepancies and Fate.SHAPE not in fates:
            return fates
        for item in (first, second):
            if entry := rules.allowing(item.path or None, _text_of(item)):
                rules.tally.allowed_by.add(entry)
                return [*(fate for fate in fates if fate is not Fate.SHAPE), Fate.ALLOWED]
        if discrepancies:
            found.differences.append(OutputDifference(first=first, second=second, discrepancies=discrepancies))
            fates.append(Fate.DIFFERS)
        return fates

    def _judge(
        self, first: OutputItem, second: OutputItem, rules: WrittenRules, *, knows_times: bool
    ) -> Iterator[Fate | Discrepancy]:
        """For each place at which the two differ, yield why it is set aside, or else a discrepancy."""
        if are_equal(first.part, second.part._replace(name=first.part.name)):
            return
        first_labels: Collection[int] = ()
        second_labels: Collection[int] = ()
        if knows_times:
            first_labels = self._first_labels.get(first.key, ())
            second_labels = self._variant_labels.get(second.key, ())
        ours = first.part.value
        theirs = second.part.value
        if WHOLE in first_labels or WHOLE in second_labels:
            yield Fate.LABEL
        elif texts := _tokens_of_pair(first, second, rules):
            for change in changes_between(*texts):
                if _touches(change.first, first_labels) or _touches(change.second, second_labels):
                    yield Fate.LABEL
                else:
                    yield self._judge_change(change, texts, first, second)
        elif isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray):
            yield from self._judge_arrays(ours, theirs, first.part.name)
        else:
            yield Discrepancy(place=WHOLE)

    def _judge_change(
        self, change: TextChange, texts: Texts, first: OutputItem, second: OutputItem
    ) -> Fate | Discrepancy:
        """Return why one change in a text is set aside, or else a discrepancy."""
        if self._setting.explains(change, *texts):
            return Fate.SETTING
        is_loose = first.is_loose and second.is_loose
        place = change.first.start
        numbers = _changed_number(change, *texts)
        if numbers is None:
            return Fate.SETUP if is_loose else Discrepancy(place=place)
        ours, theirs = numbers
        are_whole = ours.is_whole and theirs.is_whole
        if are_whole and self._work.are_counts(int(ours.text), int(theirs.text), first.step):
            return Fate.SETTING
        # A resumed run starts from what it has loaded, and shows that where the first side shows its defaults.
        is_file_of_resumed_run = bool(self._work.offset and first.path)
        if is_loose and (are_whole or is_file_of_resumed_run):
            return Fate.SETUP
        if is_loose and self._setting.chooses_between(ours, theirs):
            return Fate.SETTING
        if self._work.are_means(numbers, first.step):
            return Fate.SETTING
        if self._work.is_of_a_piece(numbers, first.step):
            return Fate.SPLIT
        measured = self._measure(np.array([ours.number]), np.array([theirs.number]))
        return replace(measured, place=place, numbers=numbers, is_rounding=measured.is_rounding and not are_whole)

    def _judge_arrays(self, first: Array, second: Array, name: str) -> Iterator[Fate | Discrepancy]:
        if first.shape != second.shape:
            # A history is an array with a row for each step or call. A resumed run has only the last rows.
            are_histories = first.ndim > 0 and second.ndim > 0 and first.shape[1:] == second.shape[1:]
            if are_histories and self._work.offset and len(second) < len(first):
                first = first[len(first) - len(second) :]
            else:
                is_by_call = are_histories and self._work.are_counts(len(first), len(second))
                yield Fate.SPLIT if is_by_call else Fate.SHAPE
                return
        if not {first.dtype.kind, second.dtype.kind} <= set("biufc"):
            if first.tobytes() != second.tobytes():
                yield Discrepancy(place=WHOLE)
            return
        # Only NaN is unequal to itself, and two of those count as equal.
        differs = (first != second) & ((first == first) | (second == second))
        if differs.any():
            fate = None
            if first.ndim == 1 and first.dtype.kind != "c":
                fate = self._fate_of_column(first[differs], second[differs], name)
            yield fate or self._measure(first, second)

    def _fate_of_column(self, first: Array, second: Array, name: str) -> Fate | None:
        """Return why a table's column is set aside, if it is.

        A column may repeat the setting, count the steps, or hold the loss of each step's last piece.
        """
        are_constant = (first == first[0]).all() and (second == second[0]).all()
        if are_constant and self._differ_by_setting(f"{name} {first[0]}", f"{name} {second[0]}"):
            return Fate.SETTING
        rows = zip(first.flat, second.flat, strict=True)
        if first.dtype.kind in "iu" and second.dtype.kind in "iu":
            is_rising = bool((first[1:] > first[:-1]).all())
            are_counts = is_rising and all(self._work.are_counts(int(ours), int(theirs)) for ours, theirs in rows)
            return Fate.SETTING if are_counts else None
        numbers = ((_as_token(ours), _as_token(theirs)) for ours, theirs in rows)
        are_of_pieces = all(self._work.is_of_a_piece(pair, None) for pair in numbers)
        return Fate.SPLIT if are_of_pieces else None

    def _measure(self, first: Array, second: Array) -> Discrepancy:
        epsilons = [float(np.finfo(array.dtype).eps) for array in (first, second) if array.dtype.kind in "fc"]
        wide = np.result_type(first, second, np.float64)
        ours = first.astype(wide)
        theirs = second.astype(wide)
        is_finite = np.isfinite(ours) & np.isfinite(theirs)
        is_alike = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        if not (is_finite | is_alike).all():
            return Discrepancy(place=WHOLE)
        ours = ours[is_finite]
        theirs = theirs[is_finite]
        distances = abs(ours - theirs)
        max_abs = float(distances.max(initial=0))
        # The values are no distance apart if they differ only in the sign of a zero.
        error = max_abs / float(max(abs(ours).max(), abs(theirs).max())) if max_abs else 0.0
        within = False
        if limits := self._tolerance:
            within = bool((distances > limits.atol + limits.rtol * abs(ours)).mean() <= limits.max_fraction)
        is_rounding = bool(epsilons) and error <= ROUNDING_PLACES * max([EPSILON_32, *epsilons])
        return Discrepancy(place=WHOLE, error=error, is_rounding=is_rounding, within=within, max_abs=max_abs)

    def _are_one_name(self, first: str, second: str) -> bool:
        return self._differ_by_setting(shown_path(first), shown_path(second))

    def _differ_by_setting(self, first: str, second: str) -> bool:
        """Return whether two texts differ in nothing but the varied setting."""
        texts = tokens_of(first), tokens_of(second)
        return all(self._setting.explains(change, *texts) for change in changes_between(*texts))


def _text_of(item: OutputItem) -> str | None:
    """Return a line as it is, a single value after its name, and None for an array or for bytes."""
    name, value = item.part
    if isinstance(value, bytes) or (isinstance(value, np.ndarray) and value.ndim):
        return None
    return str(value).rstrip("\r\n") if item.is_line else f"{name}: {value}"


def _tokens_of_pair(first: OutputItem, second: OutputItem, rules: WrittenRules) -> Texts | None:
    ours = _text_of(first)
    # The parts of a resumed run's history have other indexes in their names, which is no difference.
    if not second.is_line:
        second = second._replace(part=FilePart(first.part.name, second.part.value))
    theirs = _text_of(second)
    if ours is None or theirs is None:
        return None
    return tokens_of(rules.labels.out_of(ours)), tokens_of(rules.labels.out_of(theirs))


def _changed_number(change: TextChange, first: list[Token], second: list[Token]) -> tuple[Token, Token] | None:
    """Return both versions if the change puts one number in place of another, and otherwise None."""
    if len(change.first) != 1 or len(change.second) != 1:
        return None
    ours = first[change.first.start]
    theirs = second[change.second.start]
    if ours.number is None or theirs.number is None:
        return None
    return ours, theirs


def _is_one_higher(change: TextChange, first: list[Token], second: list[Token]) -> bool:
    numbers = _changed_number(change, first, second)
    if numbers is None:
        return False
    ours, theirs = numbers
    assert ours.number is not None
    return ours.number.is_integer() and theirs.number == ours.number + 1


def _as_token(value: Any) -> Token:
    return Token(repr(float(value)), float(value))


def _touches(tokens: range, places: Collection[int]) -> bool:
    return any(place in places for place in places_of(tokens))
