"""Says what differs in what is printed and written, and how to allow it."""

import json
import re
from collections.abc import Iterable

from detaudit.causes.origin import Mismatch
from detaudit.report.model import Result
from detaudit.terms import Role
from detaudit.written.environment import VARIABLE
from detaudit.written.labels import MARK

MOST_SHOWN = 20
_MOST_WORDS_IN_PATTERN = 6
_WORD = re.compile(r"[^\W\d]+")
# This matches colour codes, and the placeholders that a report shows instead of the real text.
_NO_WORDS = re.compile(rf"{VARIABLE.pattern}|{MARK}|\\x1b\[[\d;?]*\w")


def written_results(mismatches: Iterable[Mismatch], *, tolerated: bool) -> list[Result]:
    """Return the first mismatch of each file, and of each line of code that prints."""
    firsts: dict[object, Mismatch] = {}
    for mismatch in mismatches:
        firsts.setdefault(mismatch.site.place, mismatch)
    return [written_result(mismatch, tolerated=tolerated) for mismatch in list(firsts.values())[:MOST_SHOWN]]


def written_result(mismatch: Mismatch, *, tolerated: bool) -> Result:
    name = ""
    if mismatch.role is Role.FILE:
        name = mismatch.name
    elif mismatch.site.where:
        name = f"at {mismatch.site.where}"
    return Result(
        role=mismatch.role,
        name=name,
        step=mismatch.step,
        tolerated=tolerated,
        where=mismatch.where or None,
        first=mismatch.first,
        second=mismatch.second,
    )


def allow_note(mismatch: Mismatch) -> str | None:
    """Return a note with the allow entry that would accept this mismatch, if one can be written."""
    if mismatch.role is Role.FILE:
        return _note_with_entry("output", mismatch.site.op)
    if mismatch.role is not Role.PRINTED:
        return None
    pattern = _pattern(mismatch.first, mismatch.second)
    return _note_with_entry("text", pattern) if pattern else None


def _note_with_entry(key: str, value: str) -> str:
    return f'if that only describes the run, add to the spec: `allow: [{{{key}: {json.dumps(value)}, reason: "..."}}]`'


def _pattern(first: str, second: str) -> str:
    """Return a regular expression for the words that both versions have, with anything between them."""
    in_second = set(_words_of(second))
    shared = [word for word in _words_of(first) if word in in_second and len(word) > 1]
    return ".*".join(shared[:_MOST_WORDS_IN_PATTERN])


def _words_of(text: str) -> list[str]:
    return _WORD.findall(_NO_WORDS.sub(" ", text))
