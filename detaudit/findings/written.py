"""Says what differs in what is printed and written, and how to allow it."""

import json
import re
from collections.abc import Iterable

from detaudit.causes.origin import Mismatch
from detaudit.report.model import Result
from detaudit.terms import Role

MOST_SHOWN = 20
_SHORTEST_SECRET = 8


def written_results(mismatches: Iterable[Mismatch], environment: dict[str, str], *, tolerated: bool) -> list[Result]:
    """The first mismatch of each file, and of each line of code that prints."""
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
            first=_without_values(each.first, environment),
            second=_without_values(each.second, environment),
        )
        for each in list(firsts.values())[:MOST_SHOWN]
    ]


def allow_note(mismatch: Mismatch) -> str | None:
    if mismatch.role is Role.FILE:
        key, value = "output", mismatch.site.op
    elif mismatch.role is Role.PRINTED and (pattern := _pattern(mismatch.first, mismatch.second)):
        key, value = "text", pattern
    else:
        return None
    return f'if that only describes the run, add to the spec: `allow: [{{{key}: {json.dumps(value)}, reason: "..."}}]`'


def _pattern(first: str, second: str) -> str:
    """A regular expression for the words that both versions have, with any numbers."""
    theirs = set(re.findall(r"[^\W\d]+", second))
    words = [word for word in re.findall(r"[^\W\d]+", first) if word in theirs and len(word) > 1]
    return ".*".join(words[:6])


def _without_values(text: str, environment: dict[str, str]) -> str:
    """A report is passed around, and a variable may hold a key."""
    for name, value in sorted(environment.items(), key=lambda item: -len(item[1])):
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, f"${name}")
    return text
