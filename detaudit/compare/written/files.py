"""Compares the files that two runs have left, by their content."""

import filecmp
import glob
import itertools
import shutil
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
from detaudit.disk.keeping.leftovers import digest
from detaudit.files import shown_path
from detaudit.terms import Phase, Role
from detaudit.trace.sites import Kind, Site
from detaudit.written.labels import MARK
from detaudit.written.record import LeftFile

PartPair = tuple[FilePart | None, FilePart | None]
_NO_FILE = "(no such file)"


class LeftFiles:
    """Compares the files of two runs, and adds the outcome to the tally of `rules`."""

    def __init__(self, rules: WrittenRules, step: int) -> None:
        """Mismatches get `step` as their step. It is the last one, by which the files were complete."""
        self._rules = rules
        self._step = step

    def compare(self, first: dict[str, LeftFile], second: dict[str, LeftFile]) -> None:
        # Temporary names say nothing, so files that differ only in those pair up in the order of their making.
        for ours, theirs in grouped(
            [*first.items()], [*second.items()], lambda item: self._rules.labels.out_of(item[0])
        ):
            for a, b in itertools.zip_longest(ours, theirs):
                with _added_parts(a and a[1], b and b[1]) as files:
                    self._compare((a or b)[0], *files)

    def _compare(self, path: str, first: LeftFile | None, second: LeftFile | None) -> None:
        rules = self._rules
        if first and second and _has_same_bytes(first, second):
            fate = Fate.EQUAL
        elif (second and not second.is_whole) or (rules.does_other_work and not (first and second)):
            fate = Fate.SKIPPED
        elif first and first.digest and second and second.content and not rules.allowing(path):
            fate = Fate.TOO_LARGE
        elif versions := self._versions(path, first, second):
            if entry := rules.allowing(path):
                rules.tally.allow(entry, Role.FILE)
            else:
                rules.differs(self._mismatch(path, *versions))
            return
        else:
            fate = Fate.EQUAL
        rules.tally.add(fate, Role.FILE, example=shown_path(path))

    def _versions(self, path: str, first: LeftFile | None, second: LeftFile | None) -> tuple[str, str, str] | None:
        """Return where two files first differ and what each has there, or None if their content is equal."""
        if first and second and first.content and second.content:
            unequal = self._unequal_parts(path, first.content, second.content)
            return self._rules.shown(*unequal) if unequal else None
        ours, theirs = (_NO_FILE if each is None else each.note or "(a file)" for each in (first, second))
        are_files = first and second and first.digest and second.digest
        return None if self._rules.are_equal(ours, theirs) and not are_files else ("", ours, theirs)

    def _unequal_parts(self, path: str, first: Path, second: Path) -> PartPair | None:
        """Return the first pair of parts that differs and is not set aside, or None."""
        pairs = itertools.zip_longest(parts_of(first), parts_of(second))
        unequal = next((pair for pair in pairs if not self._are_equal(*pair)), None)
        if unequal is None or not self._rules.sets_lines_aside or self._rules.allowing(path):
            return unequal
        return next(itertools.chain(self._unequal_texts(path, first, second), self._unequal_data(first, second)), None)

    def _unequal_texts(self, path: str, first: Path, second: Path) -> Iterator[PartPair]:
        """Yield the text parts that differ. Their names are ignored, since those shift where a line is missing."""
        texts = [[part for part in parts_of(file) if isinstance(part.value, str)] for file in (first, second)]
        yield from unequal_lines(texts[0], texts[1], _text_of, self._rules, Role.WRITTEN_LINE, path=path)

    def _unequal_data(self, first: Path, second: Path) -> Iterator[PartPair]:
        """Yield the differing parts that are not text, paired by name."""
        ours = {part.name: part for part in parts_of(first) if not isinstance(part.value, str)}
        is_loose = self._rules.does_other_work
        for theirs in (part for part in parts_of(second) if not isinstance(part.value, str)):
            partner = ours.pop(theirs.name, None)
            if (partner or not is_loose) and not self._are_equal(partner, theirs):
                yield partner, theirs
        yield from ((part, None) for part in ours.values() if not is_loose)

    def _are_equal(self, first: FilePart | None, second: FilePart | None) -> bool:
        if first is None or second is None or not self._rules.are_equal(first.name, second.name):
            return False
        if isinstance(first.value, str) and isinstance(second.value, str):
            return self._rules.are_equal(first.value, second.value)
        return are_equal(first, second._replace(name=first.name))

    def _mismatch(self, path: str, where: str, first: str, second: str) -> Mismatch:
        name = shown_path(path)
        # The site's place must be the same in every round, even if the file's name holds a date.
        site = Site(kind=Kind.WRITTEN, op=self._rules.timeless(name), phase=Phase.SETUP)
        pattern = glob.escape(self._rules.labels.out_of(path)).replace(MARK, "*")
        return Mismatch(
            role=Role.FILE,
            name=name,
            pattern=pattern,
            where=where,
            first=first,
            second=second,
            site=site,
            step=self._step,
        )


@contextmanager
def _added_parts(first: LeftFile | None, second: LeftFile | None) -> Iterator[tuple[LeftFile | None, LeftFile | None]]:
    """Yield the two files, cut down to what can be compared if the second run appended to an earlier file.

    That is the appended part, and as many lines from the end of the first run's file.
    """
    if not (first and first.content and second and second.content and second.appended_at):
        yield first, second
        return
    with NamedTemporaryFile() as ours, NamedTemporaryFile() as theirs:
        with second.content.open("rb") as file:
            file.seek(second.appended_at)
            shutil.copyfileobj(file, theirs)
        with first.content.open("rb") as file:
            surplus = max(0, _count_lines(file) - _count_lines(theirs))
            file.seek(0)
            ours.writelines(itertools.islice(file, surplus, None))
        ours.flush()
        theirs.flush()
        yield LeftFile(content=Path(ours.name)), LeftFile(content=Path(theirs.name))


def _count_lines(file: IO[bytes]) -> int:
    file.seek(0)
    return sum(1 for _ in file)


def _text_of(part: FilePart) -> str:
    return str(part.value).rstrip("\r\n")


def _has_same_bytes(first: LeftFile, second: LeftFile) -> bool:
    if first.content and second.content:
        filecmp.clear_cache()
        return filecmp.cmp(first.content, second.content, shallow=False)
    if first.digest:
        return first.digest == (str(digest(str(second.content))) if second.content else second.digest)
    return first == second
