"""The allow list: origins that a team has chosen to live with."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import Protocol

from detaudit.causes.table import Cause
from detaudit.gate.accept import accept, modules_of
from detaudit.gate.coarser import coarser
from detaudit.report.model import Finding


class AllowEntry(Protocol):
    """An entry of the spec's `allow`. A field that is None matches anything."""

    @property
    def module(self) -> str | None: ...
    @property
    def op(self) -> str | None: ...
    @property
    def cause(self) -> str | None: ...
    @property
    def file(self) -> str | PurePath | None: ...
    @property
    def reason(self) -> str | None: ...


def apply_allow(
    findings: Sequence[Finding], entries: Sequence[AllowEntry], folder: Path = Path()
) -> tuple[tuple[Finding, ...], tuple[str, ...]]:
    """Mark the findings that entries match, and warn of entries that match none.

    File patterns are relative to `folder`, which is the spec's.
    """
    marked: list[Finding] = []
    # Entries with none of these fields are for what is printed or written, and the comparison applies those.
    numbered = [(number, entry) for number, entry in enumerate(entries, 1) if _fields_of(entry)]
    used = set()
    for finding in findings:
        reasons: dict[str | None, str] = {}
        for number, entry in numbered:
            for module in modules_of(finding):
                ways = coarser(finding, module)
                # An entry also counts if it matches a coarser name for the origin, such as its compiled graph.
                whole = any(all(_matches(entry, each, each.module, folder) for each in way) for way in ways)
                if whole or _matches(entry, finding, module, folder):
                    reasons.setdefault(module, entry.reason or f"allow entry {number}")
                    used.add(number)
        marked += accept(finding, reasons)
    warnings = [
        f"allow entry {number} ({_describe(entry)}) matched no finding; remove it if its fault is gone"
        for number, entry in numbered
        # Rounding comes and goes with the machine, so an unused entry for it gets no warning.
        if number not in used and entry.cause != Cause.ROUNDING
    ]
    return tuple(marked), tuple(warnings)


def _matches(entry: AllowEntry, finding: Finding, module: str | None, folder: Path) -> bool:
    return (
        entry.cause in (None, finding.cause)
        and (entry.module is None or (module is not None and _glob(module, entry.module)))
        and (entry.op is None or (finding.op is not None and _matches_op(finding.op, entry.op)))
        and (entry.file is None or (finding.file is not None and _matches_file(finding.file, entry.file, folder)))
    )


def _matches_op(op: str, pattern: str) -> bool:
    """Return whether the op matches the pattern, with or without its namespace."""
    name, pattern = _plain_op(op), _plain_op(pattern)
    return _glob(name, pattern) or _glob(name.split(".", 1)[-1], pattern)


def _plain_op(op: str) -> str:
    """Reduce an op's spellings to one: `torch.ops.aten.index_put_.default` becomes `aten.index_put`."""
    parts = op.replace("::", ".").removeprefix("torch.").removeprefix("ops.").removeprefix("Tensor.").split(".")
    return ".".join(parts[:2] if parts[0] == "aten" else parts).removesuffix("_")


def _matches_file(file: str, pattern: str | PurePath, folder: Path) -> bool:
    """Return whether the file matches. A pattern without a slash is matched against the file's name alone."""
    pattern = Path(pattern).as_posix()
    if "/" not in pattern:
        return _glob(Path(file).name, pattern)
    real = os.path.realpath(file)
    if os.path.isabs(pattern):
        names = [os.path.abspath(file), real]
    else:
        names = [os.path.relpath(file, folder), os.path.relpath(real, folder.resolve())]
    return any(_glob(Path(name).as_posix(), pattern) for name in names)


def _glob(name: str, pattern: str) -> bool:
    # Equality is tried first, since a name may itself hold brackets.
    return name == pattern or fnmatchcase(name, pattern)


def _describe(entry: AllowEntry) -> str:
    return ", ".join(f"{key} `{value}`" for key, value in _fields_of(entry).items())


def _fields_of(entry: AllowEntry) -> dict[str, object]:
    fields = {"module": entry.module, "op": entry.op, "cause": entry.cause, "file": entry.file}
    return {key: value for key, value in fields.items() if value is not None}
