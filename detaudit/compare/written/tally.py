"""Sums up the comparison of what two runs have printed and written."""

import re
from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from detaudit.causes.origin import Mismatch
from detaudit.compare.account import Fate
from detaudit.contents.parts import WIDTH, FilePart
from detaudit.files import shown_path
from detaudit.terms import Frame, Phase, Role
from detaudit.trace.plan import AllowedOutput, HoldKind, Plan
from detaudit.trace.sites import Kind, Place, Site
from detaudit.written.environment import shown_safely
from detaudit.written.labels import MARK, Labels

_NUMBER = re.compile(r"(?<![\w.])[-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|nan|inf)(?![\w.])")
_MADE_UP = re.compile(r"[0-9a-f]*\d[0-9a-f]*(?:[-_:.T][0-9a-f]*\d[0-9a-f]*)+|[0-9a-f]{8,}")


@dataclass
class WrittenTally:
    """The counts and mismatches from comparing what two runs have printed and written."""

    counts: Counter[tuple[Fate, Role]] = field(default_factory=Counter)
    examples: dict[tuple[Fate, Role], str] = field(default_factory=dict)
    # Only the first mismatch of each line of code, and of each file, is kept.
    mismatches: list[Mismatch] = field(default_factory=list)
    # These places had a mismatch that a hold left out of the comparison.
    held: set[Place] = field(default_factory=set)
    allowed_by: set[AllowedOutput] = field(default_factory=set)
    # A run that does other work has the same lines, but in another order.
    is_only_alike: bool = False

    def add(self, fate: Fate, role: Role, count: int = 1, example: str = "") -> None:
        if count:
            self.counts[fate, role] += count
            self.examples.setdefault((fate, role), example)

    def allow(self, entry: AllowedOutput, role: Role, count: int = 1) -> None:
        self.allowed_by.add(entry)
        self.add(Fate.ALLOWED, role, count)

    @property
    def is_equal(self) -> bool:
        """Whether nothing was found to differ, and nothing was skipped."""
        has_skipped = any(fate is Fate.SKIPPED for fate, _ in self.counts)
        return not (self.mismatches or has_skipped or self.is_only_alike)

    @property
    def compared(self) -> int:
        """The number of results that were compared. The exit status is left out, since alone it proves nothing."""
        fates = (Fate.EQUAL, Fate.DIFFERS)
        return sum(count for (fate, role), count in self.counts.items() if fate in fates and role is not Role.STATUS)


class WrittenRules:
    """Decides when two texts are equal and what is set aside, and keeps the tally."""

    def __init__(self, plan: Plan, labels: Labels, *, does_other_work: bool) -> None:
        """Set up the rules for one pair of runs.

        A run that `does_other_work`, as a warm one may, can rightly print other things. Then only lines with the same
        words are compared, and their numbers must agree.
        """
        self.labels = labels
        self.does_other_work = does_other_work
        self.tally = WrittenTally()
        self._allowed = plan.setup.allowed_output
        self._held = {hold.place for hold in plan.holds if hold.kind is HoldKind.VALUES}

    @property
    def sets_lines_aside(self) -> bool:
        return self.does_other_work or any(entry.text for entry in self._allowed)

    def timeless(self, name: str) -> str:
        """Return a file's name with `*` in place of the parts that may be dates, counts or ids."""
        return _MADE_UP.sub("*", self.labels.out_of(name).replace(MARK, "*"))

    def site_of_file(self, path: str, stack: tuple[Frame, ...] = ()) -> Site:
        """Return the site of a written file. Its place is the same in every run, even if the name holds a date."""
        return Site(kind=Kind.WRITTEN, op=self.timeless(shown_path(path)), phase=Phase.SETUP, stack=stack)

    def are_equal(self, first: str, second: str) -> bool:
        return self.labels.are_equal(first, second)

    def shown(self, first: FilePart | None, second: FilePart | None) -> tuple[str, str, str]:
        """Return where two parts differ, and both versions.

        A long text is cut around its first difference that is not in a label, such as a time or a process id.
        """

        def without_labels(part: FilePart | None) -> FilePart | None:
            if part and isinstance(part.value, str) and len(part.value) > WIDTH:
                return part._replace(value=self.labels.out_of(part.value))
            return part

        return shown_safely(without_labels(first), without_labels(second))

    def words_of(self, text: str) -> str:
        """Return the text with its numbers and labels masked."""
        return " ".join(_NUMBER.sub("#", self.labels.out_of(text)).split())

    def allowing(self, path: str | None, text: str | None = None) -> AllowedOutput | None:
        """Return the allow entry that covers this whole file, or this line of it. A printed line has no path."""
        for entry in self._allowed:
            if _covers(entry, path, text):
                return entry
        return None

    def differs(self, mismatch: Mismatch, count: int = 1) -> None:
        """Count a mismatch, as differing or else as held if the plan holds its place."""
        if mismatch.site.place in self._held:
            self.tally.held.add(mismatch.site.place)
            self.tally.add(Fate.HELD, mismatch.role, count)
        else:
            self.tally.mismatches.append(mismatch)
            self.tally.add(Fate.DIFFERS, mismatch.role, count, mismatch.site.where or mismatch.name)


def _covers(entry: AllowedOutput, path: str | None, text: str | None) -> bool:
    if entry.output is not None and (path is None or not _matches(path, entry.output)):
        return False
    if entry.text is None:
        return True
    return text is not None and re.search(entry.text, text) is not None


def _matches(path: str, pattern: str) -> bool:
    """Return whether the path matches a glob. A pattern with no folder in it goes by the file's name alone."""
    names = (shown_path(path), path) if "/" in pattern else (path.rpartition("/")[2],)
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)
