"""The records of a run that traces the user's lines. Each time that a statement runs is one "visit"."""

from pathlib import Path
from typing import NamedTuple

from detaudit.trace.statements import StatementKey

# What a statement returns or yields is listed among its outputs under this name.
RETURNED = "return"
# A visit is identified by its process and a number within that process.
VisitId = tuple[int, int]


class Variable(NamedTuple):
    """The value of one name, before or after a statement."""

    # The fingerprint is None if the value is too large.
    fingerprint: int | None
    # These are the fingerprints of some of the values inside it.
    parts: tuple[int, ...] = ()
    has_tensors: bool = False
    is_set: bool = False
    # A truth value or a small integer is small: two statements may give the same one by chance.
    is_small: bool = False
    # For a value that cannot be looked into, this is the statement that assigned it.
    maker: StatementKey | None = None


class LineVisit(NamedTuple):
    """One execution of one statement, with the values that it read and produced."""

    id: VisitId
    statement: StatementKey
    # This is empty for work in a pool, whose visits have no order.
    process: str
    # This visit called the statement's function, directly or through a library.
    caller: VisitId | None
    # The start and end are on a clock that all processes share.
    start: int
    end: int
    inputs: dict[str, Variable]
    # The outputs are what the statement assigned, changed or returned.
    outputs: dict[str, Variable]
    # This line ran next in the same function. It is 0 if none did.
    then: int
    # Later visits of the same statement were not recorded.
    is_last: bool


def file_variable(path: str) -> str:
    """Return the name under which a file's content is among the outputs of the statement that changed it."""
    return f"<{path}>"


def visits_folder(store: str | Path, run: int) -> Path:
    return Path(store, f"visits{run}")
