"""The baseline: a committed JSON file of accepted findings.

An entry has no line number, so it still matches when its line moves.
"""

import dataclasses
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from detaudit.causes.table import Cause
from detaudit.errors import RunError
from detaudit.files import check_path, write_atomically
from detaudit.gate.accept import accept, modules_of
from detaudit.gate.coarser import coarser
from detaudit.migrations.formats import BASELINE
from detaudit.report.model import Evidence, Finding, Report, Verdict
from detaudit.report.phrases import module_label
from detaudit.report.stored import read_document, validate
from detaudit.terms import Phase


@dataclass(frozen=True, kw_only=True)
class BaselineEntry:
    """One accepted origin in one module. Two lines with the same key take two entries."""

    # An entry with no audit's name holds for every audit.
    audit: str | None = None
    # The path is relative to the baseline's folder.
    file: str | None
    module: str | None
    phase: Phase
    op: str | None
    cause: Cause
    evidence: Evidence
    # The line's text is not part of the key. It only tells which of two lines with one key is the accepted one.
    source: str = ""
    reason: str = ""

    @property
    def key(self) -> tuple[str | None, ...]:
        return self.file, self.module, self.phase, self.op, self.cause, self.evidence


@dataclass(frozen=True, kw_only=True)
class Baseline:
    """The entries of one baseline file."""

    path: Path
    accepted: tuple[BaselineEntry, ...] = ()


# These are the entries that accept one finding, by the module that each accepts it in.
_ByModule = dict[str | None, BaselineEntry]


def read_baseline(path: Path) -> Baseline:
    return _read(path, "write one with --update-baseline")


def check_update(path: Path) -> None:
    """Raise `UsageError` unless `write_baseline` can write here without destroying something else."""
    check_path(path, "--baseline")
    _previous(path)


def apply_baseline(
    findings: Sequence[Finding], baseline: Baseline, audit_name: str
) -> tuple[tuple[Finding, ...], tuple[str, ...]]:
    """Mark the findings that the baseline accepts, and warn of its entries that match none."""
    matches, unused = _match(findings, baseline, audit_name)
    marked: list[Finding] = []
    for finding, entries in zip(findings, matches, strict=True):
        reasons = {module: entry.reason or f"in the baseline {baseline.path.name}" for module, entry in entries.items()}
        marked += accept(finding, reasons)
    return tuple(marked), _warnings(unused)


def write_baseline(path: Path, reports: Sequence[Report]) -> None:
    """Replace the baseline with these findings, keeping its reasons. What the allow list covers is left out."""
    previous = _previous(path)
    unanswered = [report.name or "the audit" for report in reports if report.verdict is Verdict.INCONCLUSIVE]
    if unanswered:
        raise RunError(f"{path} was left as it is, since {', '.join(unanswered)} gave no answer")
    names_audits = len(reports) > 1 or any(entry.audit is not None for entry in previous.accepted)
    entries: list[BaselineEntry] = []
    if len(reports) == 1:
        # When a single audit updates the file, the entries of other audits that share it are kept.
        entries += [entry for entry in previous.accepted if entry.audit not in (None, reports[0].name)]
    for report in reports:
        audit = report.name if names_audits else None
        entries += [replace(entry, audit=audit) for entry in _renewed_entries(report, previous)]
    rows = sorted(map(dataclasses.asdict, entries), key=_row_order)
    if not names_audits:
        for row in rows:
            del row["audit"]
    document = {"schema_version": BASELINE.version, "accepted": rows}
    write_atomically(path, json.dumps(document, indent=2, ensure_ascii=False) + "\n")


def _renewed_entries(report: Report, previous: Baseline) -> Iterator[BaselineEntry]:
    """Yield the entries that accept a report's findings, each with the reason that it had before."""
    matches, _ = _match(report.findings, previous, report.name)
    for finding, old_entries in zip(report.findings, matches, strict=True):
        for entry in _entries(finding, previous.path):
            if old := old_entries.get(entry.module):
                yield replace(entry, reason=old.reason)
            elif not finding.allowed:
                yield entry


def _row_order(row: dict[str, str | None]) -> list[tuple[bool, str]]:
    """Return a key that sorts the rows field by field, with None first."""
    return [(value is not None, value or "") for value in row.values()]


def _read(path: Path, remedy: str) -> Baseline:
    document = read_document(path, "baseline", BASELINE, "accepted", remedy)
    return validate(Baseline, {"path": path, "accepted": document["accepted"]}, path, "baseline", remedy)


def _previous(path: Path) -> Baseline:
    """Return the baseline that is about to be replaced. A missing or empty file counts as an empty baseline."""
    if not path.is_file() or not path.stat().st_size:
        return Baseline(path=path)
    return _read(path, "it was left as it is: mend it, delete it or choose another path")


def _entries(finding: Finding, path: Path) -> list[BaselineEntry]:
    """Return the entries that would accept a finding in the baseline at `path`, one for each of its modules."""
    file = finding.file
    # A name such as `<string>` is in no folder.
    if file is not None and not file.startswith("<"):
        file = Path(os.path.relpath(os.path.realpath(file), os.path.realpath(path.parent))).as_posix()
    return [
        BaselineEntry(
            file=file,
            module=module,
            phase=finding.phase,
            op=finding.op,
            cause=finding.cause,
            evidence=finding.evidence,
            source=(finding.source or "").strip(),
        )
        for module in modules_of(finding)
    ]


def _match(
    findings: Sequence[Finding], baseline: Baseline, audit_name: str
) -> tuple[list[_ByModule], list[BaselineEntry]]:
    """Return each finding's entries, and the entries that are left over.

    Entries first go to the findings that they name exactly. Those left may match a coarser name for a finding, and one
    entry for a compiled graph accepts every origin inside it.
    """
    entries = [entry for entry in baseline.accepted if entry.audit in (None, audit_name)]
    matches, unused = _share_out(entries, findings, baseline.path)
    unmatched = list(_unmatched_origins(findings, matches))
    coarse_findings: dict[Hashable, Finding] = {}
    for origin in unmatched:
        coarse_findings |= {_identity(coarse): coarse for coarse in origin.coarse_findings}
    coarse_matches, unused = _share_out(unused, list(coarse_findings.values()), baseline.path)
    accepted: dict[Hashable, BaselineEntry] = {}
    for identity, by_module in zip(coarse_findings, coarse_matches, strict=True):
        for entry in by_module.values():
            accepted[identity] = entry
    for origin in unmatched:
        identities = [_identity(coarse) for coarse in origin.coarse_findings]
        if all(identity in accepted for identity in identities):
            origin.entries[origin.module] = accepted[identities[0]]
    return matches, unused


class _Unmatched(NamedTuple):
    """A finding's origin in one module that no entry names exactly, with one coarser way to name it."""

    # These are the finding's entries so far.
    entries: _ByModule
    module: str | None
    coarse_findings: list[Finding]


def _unmatched_origins(findings: Sequence[Finding], matches: list[_ByModule]) -> Iterator[_Unmatched]:
    for finding, entries in zip(findings, matches, strict=True):
        for module in modules_of(finding):
            if module not in entries:
                for coarse_findings in coarser(finding, module):
                    yield _Unmatched(entries, module, coarse_findings)


def _identity(finding: Finding) -> Hashable:
    """Return a key that is equal for the coarser findings of two origins in one graph."""
    return finding.place, finding.module


def _share_out(
    entries: Sequence[BaselineEntry], findings: Sequence[Finding], path: Path
) -> tuple[list[_ByModule], list[BaselineEntry]]:
    """Give each entry to at most one finding. The return value is as for `_match`."""
    free = defaultdict(list)
    for entry in entries:
        free[entry.key].append(entry)
    matches: list[_ByModule] = [{} for _ in findings]
    wanted_entries = [_entries(finding, path) for finding in findings]
    # Lines whose text is unchanged choose first, so that it is the new line that fails, wherever it was put.
    for may_be_edited in (False, True):
        for matched, wanted_by_finding in zip(matches, wanted_entries, strict=True):
            for wanted in wanted_by_finding:
                fitting = [entry for entry in free[wanted.key] if may_be_edited or entry.source == wanted.source]
                if fitting and wanted.module not in matched:
                    matched[wanted.module] = fitting[0]
                    free[wanted.key].remove(fitting[0])
    return matches, list(itertools.chain.from_iterable(free.values()))


def _warnings(unused: Sequence[BaselineEntry]) -> tuple[str, ...]:
    """Return a warning for each place whose entries matched no finding."""
    modules_by_place = defaultdict(list)
    for entry in unused:
        op = f" `{entry.op}`" if entry.op else ""
        file = f", {entry.file}" if entry.file else ""
        place = f"{entry.evidence} {entry.cause}{op}, {entry.phase}{file}"
        modules_by_place[place].append(module_label(entry.module))
    warnings = []
    for place, modules in modules_by_place.items():
        where = modules[0] if len(modules) == 1 else f"{len(modules)} modules"
        warnings.append(f"the baseline's entry ({place}, {where}) matched no finding; --update-baseline removes it")
    return tuple(warnings)
