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
# This matches colour codes, and the placeholders that a report shows instead of the real text.
_NO_WORDS = re.compile(rf"{VARIABLE.pattern}|{MARK}|\\x1b\[[\d;?]*\w")


def written_results(mismatches: Iterable[Mismatch], *, tolerated: bool) -> list[Result]:
    """Return the first mismatch of each file, and of each line of code that prints."""
    firsts: dict[object, Mismatch] = {}
    for mismatch in mismatches:
        firsts.setdefault(mismatch.site.place, mismatch)
    return [
        Result(
            role=each.role,
            name=each.name if each.role is Role.FILE else each.site.where and f"at {each.site.where}",
            step=each.step,
            tolerated=tolerated,
            where=each.where or None,
            first=each.first,
            second=each.second,
        )
        for each in list(firsts.values())[:MOST_SHOWN]
    ]


def allow_note(mismatch: Mismatch) -> str | None:
    """Return a note with the allow entry that would accept this mismatch, if one can be written."""
    if mismatch.role is Role.FILE:
        key, value = "output", mismatch.site.op
    elif mismatch.role is Role.PRINTED and (pattern := _pattern(mismatch.first, mismatch.second)):
        key, value = "text", pattern
    else:
        return None
    return f'if that only describes the run, add to the spec: `allow: [{{{key}: {json.dumps(value)}, reason: "..."}}]`'


def _pattern(first: str, second: str) -> str:
    """Return a regular expression for the words that both versions have, with anything between them."""
    first, second = (_NO_WORDS.sub(" ", text) for text in (first, second))
    theirs = set(re.findall(r"[^\W\d]+", second))
    words = [word for word in re.findall(r"[^\W\d]+", first) if word in theirs and len(word) > 1]
    return ".*".join(words[:6])
