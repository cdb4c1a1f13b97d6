"""Keeps the values of environment variables out of a report, which is passed around."""

import os
import re

from detaudit.contents.parts import FilePart, shown_pair

_SHORTEST_SECRET = 8
VARIABLE = re.compile(r"\$\w+")


def shown_safely(first: FilePart | None, second: FilePart | None) -> tuple[str, str, str]:
    """Return what `shown_pair` does, with `$NAME` in place of the values of environment variables.

    The values are replaced first, since `shown_pair` cuts a text and could leave a part of one.
    """
    return shown_pair(_masked(first), _masked(second))


def _masked(part: FilePart | None) -> FilePart | None:
    if part is None:
        return None
    if isinstance(part.value, str):
        part = part._replace(value=_without_environment(part.value))
    return part._replace(name=_without_environment(part.name))


def _without_environment(text: str) -> str:
    for name, value in sorted(os.environ.items(), key=lambda item: -len(item[1])):
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, f"${name}")
    return text
