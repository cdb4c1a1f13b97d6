"""The small sets of strings that a run has walked. They lie in its round's store, and never in a recording."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class SetWalk(NamedTuple):
    """One set, as one process went through it."""

    python: str  # the interpreter, since releases hash differently
    process: str
    may_show: bool  # the user's code walks it, or the first run has printed or written its members in a row
    slots: int  # of its hash table
    members: list[str]  # in the order of the walk

    @property
    def key(self) -> tuple[str, frozenset[str]]:
        """The same for this set in another run."""
        return self.process, frozenset(self.members)

    def encoded(self) -> bytes:
        return f"{json.dumps(self)}\n".encode()


def walks_file(store: str | Path, run: int) -> Path:
    return Path(store, f"walks-{run}")


def read_walks(store: str | Path, run: int) -> list[SetWalk]:
    walks = []
    with suppress(FileNotFoundError):
        for line in walks_file(store, run).read_bytes().splitlines():
            with suppress(ValueError):  # a full disk has cut it short
                walks.append(SetWalk(*json.loads(line)))
    return walks
