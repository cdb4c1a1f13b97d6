"""Compares the files that two runs have left, by their content."""

import glob
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO

from detaudit.causes.origin import Mismatch
from detaudit.compare.account import Fate
from detaudit.compare.written.tally import WrittenRules
from detaudit.compare.written.texts import grouped, unequal_lines
from detaudit.contents.parts import FilePart, are_equal
from detaudit.contents.reading import parts_of
from detaudit.disk.restore.leftovers import digest
from detaudit.files import shown_path
from detaudit.terms import Role
from detaudit.written.appends import copy_from
from detaudit.written.labels import MARK
from detaudit.written.record import LeftFile

PartPair = tuple[FilePart | None, FilePart | None]
_NO_FILE = "(no such file)"
# Two blocks of this size fit in the processor's cache.
_BLOCK_BYTES = 1 << 16


class LeftFiles:
    """Compares the files of two runs, and adds the outcome to the tally of `rules`."""

    def __init__(self, rules: WrittenRules, step: int) -> None:
        """Mismatches get `step` as their step. It is the last one, by which the files were complete."""
        self._rules = rules
        self._step = step

    def compare(self, first: dict[str, LeftFile], second: dict[str, LeftFile]) -> None:
        # Temporary names say nothing, so files that differ only in those pair up in the order of their making.
        for first_paths, second_paths in grouped(list(first), list(second), self._rules.labels.out_of):
            for first_path, second_path in itertools.zip_longest(first_paths, second_paths):
                with _added_parts(first.get(first_path), second.get(second_path)) as files:
                    self._compare(first_path or second_path, *files)

    def _compare(self, path: str, first: LeftFile | None, second: LeftFile | None) -> None:
        rules = self._rules
        entry = rules.allowing(path)
        if fate := self._fate_without_parts(first, second, is_allowed=bool(entry)):
            self._count(fate, path)
            return
        versions = self._versions(path, first, second)
        if versions is None:
            self._count(Fate.EQUAL, path)
        elif entry:
            rules.tally.allow(entry, Role.FILE)
        else:
            rules.differs(self._mismatch(path, *versions))

    def _count(self, fate: Fate, path: str) -> None:
        tally = self._rules.tally
        # Only the first example is kept, and making one takes as long as comparing a small file.
        example = tally.examples.get((fate, Role.FILE)) or shown_path(path)
        tally.add(fate, Role.FILE, example=example)

    def _fate_without_parts(self, first: LeftFile | None, second: LeftFile | None, *, is_allowed: bool) -> Fate | None:
        """Return the fate of two files, or None if it takes a look at their parts."""
        if first and second and _has_same_bytes(first, second):
            return Fate.EQUAL
        if second and not second.is_whole:
            return Fate.SKIPPED
        if first is None or second is None:
            return Fate.SKIPPED if self._rules.does_other_work else None
        if first.digest and second.content and not is_allowed:
            return Fate.TOO_LARGE
        return None

    def _versions(self, path: str, first: LeftFile | None, second: LeftFile | None) -> tuple[str, str, str] | None:
        """Return where two files first differ and what each has there, or None if their content is equal."""
        versions = "", _described(first), _described(second)
        if first is None or second is None:
            return versions
        if first.content and second.content:
            unequal = self._unequal_parts(path, first.content, second.content)
            return self._rules.shown(*unequal) if unequal else None
        if first.digest and second.digest:
            return versions
        return None if self._rules.are_equal(_described(first), _described(second)) else versions

    def _unequal_parts(self, path: str, first: Path, second: Path) -> PartPair | None:
        """Return the first pair of parts that differs and is not set aside, or None."""
        pairs = itertools.zip_longest(parts_of(first), parts_of(second))
        unequal = next((pair for pair in pairs if not self._are_equal(*pair)), None)
        if unequal is None or not self._rules.sets_lines_aside or self._rules.allowing(path):
            return unequal
        return next(itertools.chain(self._unequal_texts(path, first, second), self._unequal_data(first, second)), None)

    def _unequal_texts(self, path: str, first: Path, second: Path) -> Iterator[PartPair]:
        """Yield the text parts that differ. Their names are ignored, since those shift where a line is missing."""
        ours = [part for part in parts_of(first) if _is_text(part)]
        theirs = [part for part in parts_of(second) if _is_text(part)]
        yield from unequal_lines(ours, theirs, _text_of, self._rules, Role.WRITTEN_LINE, path=path)

    def _unequal_data(self, first: Path, second: Path) -> Iterator[PartPair]:
        """Yield the differing parts that are not text, paired by name."""
        unpaired = {part.name: part for part in parts_of(first) if not _is_text(part)}
        needs_partners = not self._rules.does_other_work
        for part in itertools.filterfalse(_is_text, parts_of(second)):
            partner = unpaired.pop(part.name, None)
            if (partner or needs_partners) and not self._are_equal(partner, part):
                yield partner, part
        if needs_partners:
            yield from ((part, None) for part in unpaired.values())

    def _are_equal(self, first: FilePart | None, second: FilePart | None) -> bool:
        if first is None or second is None or not self._rules.are_equal(first.name, second.name):
            return False
        if isinstance(first.value, str) and isinstance(second.value, str):
            return self._rules.are_equal(first.value, second.value)
        return are_equal(first, second._replace(name=first.name))

    def _mismatch(self, path: str, where: str, first: str, second: str) -> Mismatch:
        pattern = glob.escape(self._rules.labels.out_of(path)).replace(MARK, "*")
        return Mismatch(
            role=Role.FILE,
            name=shown_path(path),
            pattern=pattern,
            where=where,
            first=first,
            second=second,
            site=self._rules.site_of_file(path),
            step=self._step,
        )


@contextmanager
def _added_parts(first: LeftFile | None, second: LeftFile | None) -> Iterator[tuple[LeftFile | None, LeftFile | None]]:
    """Yield the two files, cut down to what can be compared if the second run appended to an earlier file.

    That is the appended part, and as many lines from the end of the first run's file.
    """
    if first is None or second is None:
        yield first, second
        return
    if not (first.content and second.content and second.appended_at):
        yield first, second
        return
    with NamedTemporaryFile() as ours, NamedTemporaryFile() as theirs:
        copy_from(second.content, second.appended_at, theirs)
        with first.content.open("rb") as file:
            surplus = max(0, _count_lines(file) - _count_lines(theirs))
            file.seek(0)
            ours.writelines(itertools.islice(file, surplus, None))
        ours.flush()
        yield LeftFile(content=Path(ours.name)), LeftFile(content=Path(theirs.name))


def _count_lines(file: IO[bytes]) -> int:
    file.seek(0)
    return sum(1 for _ in file)


def _described(left: LeftFile | None) -> str:
    if left is None:
        return _NO_FILE
    return left.note or "(a file)"


def _is_text(part: FilePart) -> bool:
    return isinstance(part.value, str)


def _text_of(part: FilePart) -> str:
    return str(part.value).rstrip("\r\n")


def _has_same_bytes(first: LeftFile, second: LeftFile) -> bool:
    if first.content and second.content:
        return _are_copies(first.content, second.content)
    if first.digest and second.content:
        return first.digest == str(digest(str(second.content)))
    if first.digest:
        return first.digest == second.digest
    return first == second


def _are_copies(first: Path, second: Path) -> bool:
    """Like `filecmp.cmp`, but with no cache, and several times as fast."""
    with first.open("rb") as ours, second.open("rb") as theirs:
        while block := ours.read(_BLOCK_BYTES):
            if block != theirs.read(_BLOCK_BYTES):
                return False
        return not theirs.read(1)
