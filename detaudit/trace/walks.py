"""The small sets of strings that a run has iterated over, or "walked". The auditor picks hash seeds from them.

They are kept in the round's store, and never in a recording.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class SetWalk(NamedTuple):
    """One set, as one process went through it."""

    # The interpreter matters, since releases of Python hash differently.
    python: str
    process: str
    # This is true if the user's code walks the set, or if the first run printed or wrote its members in a row.
    may_show: bool
    # This is the size of the set's hash table.
    slots: int
    # The members are in the order of the walk.
    members: list[str]

    @property
    def key(self) -> tuple[str, frozenset[str]]:
        """Identifies this set across runs."""
        return self.process, frozenset(self.members)

    def encoded(self) -> bytes:
        return f"{json.dumps(self)}\n".encode()


def walks_file(store: str | Path, run: int) -> Path:
    return Path(store, f"walks-{run}")


def read_walks(store: str | Path, run: int) -> list[SetWalk]:
    walks = []
    with suppress(FileNotFoundError):
        for line in walks_file(store, run).read_bytes().splitlines():
            # A full disk may have cut the line short.
            with suppress(ValueError):
                walks.append(SetWalk(*json.loads(line)))
    return walks
