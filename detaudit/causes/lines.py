"""Finds the line to blame for a cause that leaves no event, by reading the source back from its first effect."""

from collections.abc import Sequence

from detaudit.causes.origin import Origin
from detaudit.causes.source import SourceFile
from detaudit.terms import Frame
from detaudit.trace.sites import Line


def walks_a_set(origin: Origin, hashed: Sequence[Frame]) -> Frame | None:
    """The nearest line that walks through a set, or calls `hash`."""
    found = (SourceFile(frame.file).hash_dependent(frame.line) for frame in _users_lines(origin))
    return next(filter(None, found), None)


def hashes_a_tensor(origin: Origin, hashed: Sequence[Frame]) -> Frame | None:
    """The nearest line that was seen to hash a tensor or a module."""
    by_line = {Line(frame.file, frame.line): frame for frame in hashed}
    for frame in _users_lines(origin):
        for number in SourceFile(frame.file).lines_feeding(frame.line):
            if found := by_line.get(Line(frame.file, number)):
                return found
    return None


def _users_lines(origin: Origin) -> list[Frame]:
    return [frame for frame in reversed(origin.site.stack) if frame.user]
