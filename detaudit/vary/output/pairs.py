"""Lines up two outputs: what the same line of code printed for the same step, and the same part of the same file."""

import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from detaudit.compare.account import Fate
from detaudit.compare.written.tally import WrittenRules
from detaudit.compare.written.texts import grouped
from detaudit.contents.parts import FilePart, are_equal
from detaudit.contents.reading import parts_of
from detaudit.files import shown_path
from detaudit.terms import Frame, Phase, Role
from detaudit.trace.generator_states import ALGORITHMS, is_generator_state
from detaudit.trace.sites import Site
from detaudit.vary.output.kept import KeptOutput
from detaudit.vary.output.tokens import shape_of, tokens_of
from detaudit.written.record import LeftFile, PrintedLine

_LINE = re.compile(r"(^|, )line \d+$")
_DIGITS = re.compile(r"\d+")
_LAST_KEY = re.compile(r"(/[^/]*|\[\d+\])$|^[^/]*$")
# This matches a container's own part, which only counts its members.
_OUTLINE = re.compile(r"<(?!None>|integer ).*>")


class OutputItem(NamedTuple):
    """A printed line, or a part of a file."""

    # The key is the same in each run of the item's side.
    key: Hashable
    part: FilePart
    site: Site
    # Steps are numbered as on the first side. A part of a file has none.
    step: int | None = None
    path: str = ""
    # In a loose item, such as a line from the setup or a progress bar, only the fractional numbers count. Its words and
    # counts may describe how the side goes about its work.
    is_loose: bool = False
    pid: int = 0

    @property
    def role(self) -> Role:
        return Role.FILE if self.path else Role.PRINTED

    @property
    def where(self) -> str:
        """The file, or the line of code that printed."""
        return shown_path(self.path) if self.path else self.site.where

    @property
    def is_line(self) -> bool:
        return isinstance(self.part.value, str) and (not self.path or bool(_LINE.search(self.part.name)))


ItemPair = tuple[OutputItem, OutputItem]


@dataclass(frozen=True, kw_only=True)
class CommonGround:
    """What two runs have in common. By default they are runs of one side."""

    # This is the first run's number for the second run's step 0.
    offset: int = 0
    # If this is set, only the lines printed in these steps are compared.
    steps: range | None = None
    # Files are compared only if both runs have come to the same end.
    has_files: bool = True
    # The first number of a row means the same in both runs.
    has_same_rows: bool = True
    is_one_program: bool = True


class OutputPairs:
    """Pairs the items of two outputs. Whatever has no partner, or is plainly equal, is counted in the tally at once."""

    def __init__(self, first: KeptOutput, second: KeptOutput, rules: WrittenRules, common: CommonGround) -> None:
        self._first = first
        self._second = second
        self._rules = rules
        self._common = common

    def printed(self) -> Iterator[ItemPair]:
        """Pair printed lines by their line of code and step, and the rest by their words and step."""
        first = self._printed(self._first, 0)
        second = self._printed(self._second, self._common.offset)
        first_rest = []
        second_rest = []
        for ours, theirs in grouped(first, second, lambda item: (_printing_code(item.site), item.step)):
            # What native code prints has no line of code, so it can be paired only by its words.
            if len(ours) == len(theirs) and ours[0].pid:
                yield from _paired(ours, theirs)
            else:
                first_rest += ours
                second_rest += theirs
        for ours, theirs in grouped(first_rest, second_rest, lambda item: (self._shape(item), item.step)):
            has_words = any(word.isalpha() for word in self._shape((ours or theirs)[0]))
            if len(ours) == len(theirs) and (has_words or not self._common.is_one_program):
                yield from _paired(ours, theirs)
            else:
                self._count_unequally_many(Role.PRINTED, ours, theirs)

    def _printed(self, output: KeptOutput, shift: int) -> list[OutputItem]:
        items = []
        turns: Counter[Hashable] = Counter()
        steps = self._common.steps
        bars = {line.site.stack[-1:] for line in output.written.lines if line.is_drawn_over}
        for line in output.written.lines:
            # The clock decides when a progress bar is drawn over.
            if line.is_drawn_over:
                self._rules.tally.add(Fate.DRAWN_OVER, Role.PRINTED, example=line.site.where)
                continue
            place = _printing_code(line.site), line.step
            turns[place] += 1
            step = line.step + shift
            if steps is not None and step not in steps:
                fate = Fate.BEFORE_RESUMING if step < steps.start else Fate.CUT_OFF
                self._rules.tally.add(fate, Role.PRINTED, example=line.site.where)
                continue
            is_loose = _is_of_setup(line, output) or line.site.stack[-1:] in bars
            part = FilePart("", line.text)
            items.append(OutputItem((place, turns[place]), part, line.site, step, is_loose=is_loose, pid=line.pid))
        return items

    def files(self, are_one_name: Callable[[str, str], bool]) -> Iterator[list[ItemPair]]:
        """Yield the pairs of parts of each file whose bytes differ. `are_one_name` sees through the varied setting."""
        first = self._first.written.files
        second = self._second.written.files
        tally = self._rules.tally
        if not self._common.has_files:
            tally.add(Fate.CUT_OFF, Role.FILE, len(first.keys() | second.keys()))
            return
        partners = self._partners(list(first), list(second), are_one_name)
        only_first, only_second = _unpaired(list(first), list(second), partners)
        for path in (*only_first, *sorted(only_second)):
            tally.add(Fate.ONE_SIDE, Role.FILE, example=shown_path(path))
        for ours, theirs in partners.items():
            fate = _fate_without_parts(first[ours], second[theirs])
            entry = self._rules.allowing(ours)
            if fate is None:
                yield self._part_pairs(self._parts(self._first, ours), self._parts(self._second, theirs))
            elif fate is Fate.TOO_LARGE and entry:
                tally.allow(entry, Role.FILE)
            else:
                tally.add(fate, Role.FILE, example=shown_path(ours))

    def _partners(
        self, first: list[str], second: list[str], are_one_name: Callable[[str, str], bool]
    ) -> dict[str, str]:
        """Pair paths: equal ones, then those equal but for ids and dates, then by file name, then by the setting."""
        partners = {path: path for path in set(first).intersection(second)}
        for ours, theirs in grouped(*_unpaired(first, second, partners), self._without_ids):
            if len(ours) == len(theirs):
                partners.update(zip(ours, theirs, strict=True))
        # Each side may have a folder of its own, with whatever name.
        for ours, theirs in grouped(first, second, lambda path: self._rules.timeless(os.path.basename(path))):
            if len(ours) == len(theirs) == 1:
                partners.setdefault(ours[0], theirs[0])
        for ours, theirs in grouped(*_unpaired(first, second, partners), lambda path: os.path.splitext(path)[1]):
            for path in ours:
                if partner := next((other for other in theirs if are_one_name(path, other)), None):
                    partners[path] = partner
                    theirs.remove(partner)
        return {path: partners[path] for path in first if path in partners}

    def _without_ids(self, path: str) -> str:
        """Return the path without its dates, and with `*` for each number that is an id of one of the runs."""

        def unless_another(number: re.Match[str]) -> str:
            is_id = number[0] in self._first.written.labels or number[0] in self._second.written.labels
            return "*" if is_id else number[0]

        return _DIGITS.sub(unless_another, self._rules.timeless(path))

    def _parts(self, output: KeptOutput, path: str) -> list[OutputItem]:
        content = output.written.files[path].content
        assert content is not None
        site = self._rules.site_of_file(path, output.writers.get(path, ()))
        setup_size = output.setup_sizes.get(path, 0)
        is_all_setup = setup_size == content.stat().st_size
        position = 0
        items = []
        turns: Counter[str] = Counter()
        for part in parts_of(content):
            turns[part.name] += 1
            item = OutputItem((site.op, part.name, turns[part.name]), part, site, path=path)
            if not item.is_line and isinstance(part.value, str) and _OUTLINE.fullmatch(part.value):
                continue
            is_of_setup = is_all_setup
            # Only the file's own lines have a known position, unlike those of a member of an archive.
            if item.is_line and part.name.startswith("line "):
                position += len(str(part.value).encode(errors="replace"))
                is_of_setup = is_all_setup or position <= setup_size
            items.append(item._replace(is_loose=is_of_setup))
        return items

    def _part_pairs(self, first: list[OutputItem], second: list[OutputItem]) -> list[ItemPair]:
        """Pair the parts of two files. Generator states that differ are counted and left out."""
        first_lines, first_data = _lines_and_data(first)
        second_lines, second_data = _lines_and_data(second)
        pairs = list(self._line_pairs(first_lines, second_lines))
        is_state = self._generator_test(first_data + second_data)
        for group in grouped(first_data, second_data, lambda item: _DIGITS.sub("", item.part.name)):
            for ours, theirs in self._data_pairs(*group):
                if is_state(ours) and is_state(theirs) and not are_equal(ours.part, theirs.part):
                    self._count(Fate.GENERATOR, Role.WRITTEN_LINE, [ours])
                else:
                    pairs.append((ours, theirs))
        return pairs

    def _line_pairs(self, first: list[OutputItem], second: list[OutputItem]) -> Iterator[ItemPair]:
        if self._common.offset and not all(item.is_loose for item in second):
            # What a resumed run writes as it starts has its partner at the checkpoint, if anywhere.
            self._count(Fate.BEFORE_RESUMING, Role.WRITTEN_LINE, [item for item in second if item.is_loose])
            first = [item for item in first if not item.is_loose]
            second = [item for item in second if not item.is_loose]
        if len(first) == len(second):
            yield from zip(first, second, strict=True)
            return
        for ours, theirs in grouped(first, second, self._shape):
            if len(ours) == len(theirs) or self._is_rest_of(ours, theirs):
                yield from self._from_the_end(ours, theirs)
            elif self._common.has_same_rows:
                yield from self._by_key(ours, theirs, _first_number)
            else:
                self._count_unequally_many(Role.WRITTEN_LINE, ours, theirs)

    def _data_pairs(self, first: list[OutputItem], second: list[OutputItem]) -> Iterator[ItemPair]:
        if self._is_rest_of(first, second):
            return self._from_the_end(first, second)
        return self._by_key(first, second, lambda item: item.part.name)

    def _is_rest_of(self, first: list[OutputItem], second: list[OutputItem]) -> bool:
        """Return whether `second` may be the last items of `first`, as written by a resumed run."""
        return bool(self._common.offset) and 0 < len(second) < len(first)

    def _from_the_end(self, first: list[OutputItem], second: list[OutputItem]) -> Iterator[ItemPair]:
        earlier = len(first) - len(second)
        self._count(Fate.BEFORE_RESUMING, Role.WRITTEN_LINE, first[:earlier])
        return zip(first[earlier:], second, strict=True)

    def _by_key(
        self, first: list[OutputItem], second: list[OutputItem], key: Callable[[OutputItem], Hashable]
    ) -> Iterator[ItemPair]:
        for ours, theirs in grouped(first, second, key):
            if len(ours) == len(theirs):
                yield from zip(ours, theirs, strict=True)
            else:
                self._count(Fate.ONE_SIDE, Role.WRITTEN_LINE, max(ours, theirs, key=len))

    def _generator_test(self, items: Sequence[OutputItem]) -> Callable[[OutputItem], bool]:
        """Return a function that tells whether an item is part of a generator's state.

        NumPy keeps a state in a tuple or a dict, one member of which names the algorithm.
        """
        named = (item.part for item in items if isinstance(item.part.value, str) and item.part.value in ALGORITHMS)
        # A dict's other members, such as a checkpoint's, do not become a state by standing beside that name.
        holders = {_LAST_KEY.sub("", part.name) for part in named if part.name.endswith(("[0]", "bit_generator"))}
        prefixes: tuple[str, ...] = ()
        for holder in holders:
            if holder:
                prefixes += (f"{holder}/", f"{holder}[")
            else:
                # A holder without a name is the whole file.
                prefixes += ("",)
        known = self._first.gpu_generators | self._second.gpu_generators

        def is_state(item: OutputItem) -> bool:
            name, value = item.part
            return name.startswith(prefixes) or (isinstance(value, np.ndarray) and is_generator_state(value, known))

        return is_state

    def _shape(self, item: OutputItem) -> tuple[str, ...]:
        return shape_of(tokens_of(self._rules.labels.out_of(str(item.part.value))))

    def _count_unequally_many(self, role: Role, first: list[OutputItem], second: list[OutputItem]) -> None:
        fate = Fate.SPLIT if first and second else Fate.ONE_SIDE
        self._count(fate, role, max(first, second, key=len))

    def _count(self, fate: Fate, role: Role, items: Sequence[OutputItem]) -> None:
        if items:
            self._rules.tally.add(fate, role, len(items), items[0].where)


def _printing_code(site: Site) -> Hashable:
    """Return a key for the code that printed a line.

    It has the whole stack, since a helper or a library prints many things from one line. The user's frames go by their
    text, which survives an edit above them.
    """
    return site.op, tuple(map(_key_of_frame, site.stack))


def _key_of_frame(frame: Frame) -> Hashable:
    if frame.user:
        return frame.source.strip()
    return frame.file, frame.function


def _unpaired(first: list[str], second: list[str], partners: dict[str, str]) -> tuple[list[str], list[str]]:
    taken = set(partners.values())
    return [path for path in first if path not in partners], [path for path in second if path not in taken]


def _lines_and_data(items: list[OutputItem]) -> tuple[list[OutputItem], list[OutputItem]]:
    return [item for item in items if item.is_line], [item for item in items if not item.is_line]


def _is_of_setup(line: PrintedLine, output: KeptOutput) -> bool:
    """Return whether the line was printed during setup, by the main thread of a process that calls a model."""
    return line.site.phase is Phase.SETUP and line.pid in output.model_callers and not line.thread


def _paired(first: list[OutputItem], second: list[OutputItem]) -> Iterator[ItemPair]:
    """Pair lines in order. Those of several processes come in any order, so they are sorted first."""
    if any(len({item.pid for item in items}) > 1 for items in (first, second)):
        first = sorted(first, key=lambda item: str(item.part.value))
        second = sorted(second, key=lambda item: str(item.part.value))
    return zip(first, second, strict=True)


def _first_number(item: OutputItem) -> Hashable:
    """Return a row's step or id, if its first number is an integer. Any other row pairs only with an equal one."""
    first = next((token for token in tokens_of(str(item.part.value)) if token.number is not None), None)
    return first.text if first and first.is_whole else str(item.part.value)


def _fate_without_parts(first: LeftFile, second: LeftFile) -> Fate | None:
    """Return the fate of two files, or None if their parts must tell. Equal contents were kept at one path."""
    if first == second:
        return Fate.EQUAL
    if not second.is_whole:
        return Fate.SKIPPED
    if first.note or second.note:
        return Fate.ONE_SIDE
    return None if first.content and second.content else Fate.TOO_LARGE
