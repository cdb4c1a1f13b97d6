"""The baseline: a committed JSON file of accepted findings.

An entry has no line number, so it still matches when its line moves.
"""

import dataclasses
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from detaudit.causes.table import Cause
from detaudit.errors import RunError
from detaudit.files import check_path, write_atomically
from detaudit.gate.accept import accept, modules_of
from detaudit.gate.coarser import coarser
from detaudit.report.model import Evidence, Finding, Report, Verdict
from detaudit.report.phrases import module_label
from detaudit.report.stored import read_document, validate
from detaudit.terms import Phase

VERSION = 1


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
    path: Path
    accepted: tuple[BaselineEntry, ...] = ()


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
    if unanswered := [report.name or "the audit" for report in reports if report.verdict is Verdict.INCONCLUSIVE]:
        raise RunError(f"{path} was left as it is, since {', '.join(unanswered)} gave no answer")
    named = len(reports) > 1 or any(entry.audit is not None for entry in previous.accepted)
    # When a single audit updates the file, the entries of other audits that share it are kept.
    entries = [e for e in previous.accepted if len(reports) == 1 and e.audit not in (None, reports[0].name)]
    for report in reports:
        matches, _ = _match(report.findings, previous, report.name)
        for finding, known in zip(report.findings, matches, strict=True):
            for entry in _entries(finding, path):
                if (old := known.get(entry.module)) or not finding.allowed:
                    entries.append(
                        replace(entry, audit=report.name if named else None, reason=old.reason if old else "")
                    )
    rows = sorted(map(dataclasses.asdict, entries), key=lambda row: [(v is not None, v or "") for v in row.values()])
    accepted = [{key: value for key, value in row.items() if named or key != "audit"} for row in rows]
    document = {"schema_version": VERSION, "accepted": accepted}
    write_atomically(path, json.dumps(document, indent=2, ensure_ascii=False) + "\n")


def _read(path: Path, remedy: str) -> Baseline:
    document = read_document(path, "baseline", VERSION, "accepted", remedy)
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
) -> tuple[list[dict[str | None, BaselineEntry]], list[BaselineEntry]]:
    """Return each finding's entries by module, and the entries that are left over.

    Entries first go to the findings that they name exactly. Those left may match a coarser name for a finding, and one
    entry for a compiled graph accepts every origin inside it.
    """
    entries = [entry for entry in baseline.accepted if entry.audit in (None, audit_name)]
    matches, unused = _share_out(entries, findings, baseline.path)
    open_places = [
        (found, module, around)
        for finding, found in zip(findings, matches, strict=True)
        for module in modules_of(finding)
        if module not in found
        for around in coarser(finding, module)
    ]
    graphs = {(graph.place, graph.module): graph for _, _, around in open_places for graph in around}
    of_graphs, unused = _share_out(unused, list(graphs.values()), baseline.path)
    accepted = {key: entry for key, found in zip(graphs, of_graphs, strict=True) for entry in found.values()}
    for found, module, around in open_places:
        if all((graph.place, graph.module) in accepted for graph in around):
            found[module] = accepted[around[0].place, around[0].module]
    return matches, unused


def _share_out(
    entries: Sequence[BaselineEntry], findings: Sequence[Finding], path: Path
) -> tuple[list[dict[str | None, BaselineEntry]], list[BaselineEntry]]:
    """Give each entry to at most one finding. The return value is as for `_match`."""
    free = defaultdict(list)
    for entry in entries:
        free[entry.key].append(entry)
    matches: list[dict[str | None, BaselineEntry]] = [{} for _ in findings]
    wanted = [_entries(finding, path) for finding in findings]
    # Lines whose text is unchanged choose first, so that it is the new line that fails, wherever it was put.
    for edited in (False, True):
        for found, needs in zip(matches, wanted, strict=True):
            for need in needs:
                fitting = [entry for entry in free[need.key] if edited or entry.source == need.source]
                if fitting and need.module not in found:
                    found[need.module] = fitting[0]
                    free[need.key].remove(fitting[0])
    return matches, [entry for left in free.values() for entry in left]


def _warnings(unused: Sequence[BaselineEntry]) -> tuple[str, ...]:
    places = defaultdict(list)
    for entry in unused:
        op, file = f" `{entry.op}`" if entry.op else "", f", {entry.file}" if entry.file else ""
        places[f"{entry.evidence} {entry.cause}{op}, {entry.phase}{file}"].append(module_label(entry.module))
    return tuple(
        f"the baseline's entry ({place}, {modules[0] if len(modules) == 1 else f'{len(modules)} modules'}) "
        "matched no finding; --update-baseline removes it"
        for place, modules in places.items()
    )
