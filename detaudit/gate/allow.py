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
    # Entries with none of these fields are for what is printed or written, and the comparison applies those.
    numbered = [(number, entry) for number, entry in enumerate(entries, 1) if _fields_of(entry)]
    used = set()
    marked: list[Finding] = []
    for finding in findings:
        reasons: dict[str | None, str] = {}
        for number, entry in numbered:
            for module in modules_of(finding):
                if _covers(entry, finding, module, folder):
                    reasons.setdefault(module, entry.reason or f"allow entry {number}")
                    used.add(number)
        marked += accept(finding, reasons)

    warnings = []
    for number, entry in numbered:
        # Rounding comes and goes with the machine, so an unused entry for it gets no warning.
        if number not in used and entry.cause != Cause.ROUNDING:
            name = f"allow entry {number} ({_describe(entry)})"
            warnings.append(f"{name} matched no finding; remove it if its fault is gone")
    return tuple(marked), tuple(warnings)


def _covers(entry: AllowEntry, finding: Finding, module: str | None, folder: Path) -> bool:
    """Return whether the entry matches the finding, or a coarser name for its origin, such as its compiled graph."""
    for coarser_findings in coarser(finding, module):
        if all(_matches(entry, other, other.module, folder) for other in coarser_findings):
            return True
    return _matches(entry, finding, module, folder)


def _matches(entry: AllowEntry, finding: Finding, module: str | None, folder: Path) -> bool:
    if entry.cause not in (None, finding.cause):
        return False
    if entry.module is not None and (module is None or not _glob(module, entry.module)):
        return False
    if entry.op is not None and (finding.op is None or not _matches_op(finding.op, entry.op)):
        return False
    if entry.file is None:
        return True
    return finding.file is not None and _matches_file(finding.file, entry.file, folder)


def _matches_op(op: str, pattern: str) -> bool:
    """Return whether the op matches the pattern, with or without its namespace."""
    name = _plain_op(op)
    pattern = _plain_op(pattern)
    return _glob(name, pattern) or _glob(name.split(".", 1)[-1], pattern)


def _plain_op(op: str) -> str:
    """Reduce an op's spellings to one: `torch.ops.aten.index_put_.default` becomes `aten.index_put`."""
    parts = op.replace("::", ".").removeprefix("torch.").removeprefix("ops.").removeprefix("Tensor.").split(".")
    if parts[0] == "aten":
        parts = parts[:2]
    return ".".join(parts).removesuffix("_")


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
