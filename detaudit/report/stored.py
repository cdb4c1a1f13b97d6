"""Reads the versioned JSON files that detaudit writes, and says what is wrong with any other."""

import dataclasses
import json
from pathlib import Path
from typing import TypeVar

from detaudit.errors import UsageError
from detaudit.migrations.formats import DAMAGE, Document, StoredFormat
from detaudit.report.phrases import listing, visible

T = TypeVar("T")
# The size is limited because parsing takes several times a file's size in memory.
SIZE_LIMIT = 64 * 10**6


def read_document(path: Path, noun: str, stored_as: StoredFormat[Document], marker: str, remedy: str) -> Document:
    """Read a JSON object that has the key `marker`, and return it in the current form of its format.

    `noun` is what the errors call the file, and `remedy` says how to get one.
    """
    document = _read_json(path, noun, remedy)
    version = document.get("schema_version")
    if type(version) is int and version > stored_as.version:
        raise UsageError(
            f"{path}: the {noun} has schema version {version}, and this detaudit reads version {stored_as.version}; "
            "upgrade detaudit"
        )
    if stored_as.knows(version):
        try:
            document = stored_as.upgraded(document, version)
        except DAMAGE:
            raise UsageError(f"{path}: the {noun} is damaged; {remedy}") from None
        if marker in document:
            return document | {"schema_version": stored_as.version}
    raise UsageError(f"{path}: not a detaudit {noun}; {remedy}")


def _read_json(path: Path, noun: str, remedy: str) -> Document:
    """Return the JSON object in a file, or an empty one if the file holds something else."""
    try:
        with path.open("rb") as file:
            content = file.read(SIZE_LIMIT + 1)
    except OSError as error:
        raise UsageError(f"{path}: cannot read the {noun}: {error.strerror}; {remedy}") from None
    if len(content) > SIZE_LIMIT:
        raise UsageError(f"{path}: larger than {SIZE_LIMIT // 10**6} MB, which is the limit for a {noun}; {remedy}")
    try:
        document = json.loads(content)
    except json.JSONDecodeError as error:
        problem = "is cut short or damaged" if error.doc.lstrip().startswith("{") else "is not JSON"
        raise UsageError(f"{path}:{error.lineno}:{error.colno}: the {noun} {problem}; {remedy}") from None
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def validate(kind: type[T], value: object, path: Path, noun: str, remedy: str) -> T:
    """Build the dataclasses of `kind` from JSON data. Unknown fields are ignored."""
    # pydantic is slow to import, and writing a report does not need it.
    from pydantic import TypeAdapter, ValidationError

    try:
        built = TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            if problem["type"] == "enum" and problem["loc"][-1:] == ("cause",):
                # A later release may have added this cause, so the file need not be damaged.
                cause = visible(str(problem["input"]))[:80]
                raise UsageError(f"{path}: this detaudit knows no cause `{cause}`; mend it, or upgrade") from None
            location = ".".join(map(str, problem["loc"]))
            problems.append(f"{location}: {problem['msg']}")
        raise UsageError(f"{path}: the {noun} is damaged ({visible(listing(problems, 2))}); {remedy}") from None
    if _holds_huge_integer(built):
        raise UsageError(f"{path}: the {noun} is damaged (a count needs more than 64 bits); {remedy}")
    return built


def _holds_huge_integer(value: object) -> bool:
    """Return whether any integer exceeds 64 bits. No real count does, and it could overflow a float in a chart."""
    if isinstance(value, int):
        return value.bit_length() > 64
    if isinstance(value, tuple):
        return any(map(_holds_huge_integer, value))
    return dataclasses.is_dataclass(value) and any(map(_holds_huge_integer, vars(value).values()))
