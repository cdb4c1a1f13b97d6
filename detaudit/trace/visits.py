"""What a run that follows the user's lines leaves: a visit for each time that a statement ran."""

import pickle
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from detaudit.trace.statements import StatementKey

RETURNED = "return"  # the name of what a statement returns or yields
VisitId = tuple[int, int]  # the process, and a number in it


class Variable(NamedTuple):
    """The value of one name, before or after a statement."""

    fingerprint: int | None  # None if it is too large
    parts: tuple[int, ...] = ()  # the fingerprints of some of the values inside it
    has_tensors: bool = False
    is_set: bool = False
    is_small: bool = False  # a truth value or a small integer, which two statements may give by chance
    maker: StatementKey | None = None  # of a value that cannot be looked into: the statement that assigned it


class LineVisit(NamedTuple):
    id: VisitId
    statement: StatementKey
    process: str  # empty for pooled work, whose visits have no order
    caller: VisitId | None  # the visit that called its function, directly or through a library
    start: int  # on a clock that all processes share
    end: int
    inputs: dict[str, Variable]
    outputs: dict[str, Variable]  # what it assigned, changed or returned
    then: int  # the line that ran next in its function; 0 if none did
    is_last: bool  # its statement's later visits were not recorded


def file_variable(path: str) -> str:
    """The name under which a file's content is among the outputs of the statement that changed it."""
    return f"<{path}>"


def visits_folder(store: str | Path, run: int) -> Path:
    return Path(store, f"visits{run}")


def records_in(folder: Path) -> Iterator[Any]:
    """The pickles in each file. A process that was killed may have left half of its last."""
    for path in sorted(folder.glob("*")):
        with path.open("rb") as file, suppress(EOFError, pickle.UnpicklingError):
            while True:
                yield pickle.load(file)
