"""The origins that an audit accepts: those on its allow list, and those in its baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from detaudit.gate.allow import AllowEntry, apply_allow
from detaudit.gate.baseline import Baseline, apply_baseline
from detaudit.report.model import Finding


@dataclass(frozen=True, kw_only=True)
class Policy:
    allow: Sequence[AllowEntry] = ()
    folder: Path = Path()  # the one that file patterns are relative to
    baseline: Baseline | None = None
    audit_name: str = ""
    updating: bool = False  # whatever is found will be written to the baseline

    def accepts(self, findings: Sequence[Finding]) -> bool:
        return self.updating or all(finding.allowed for finding in self.apply(findings)[0])

    def is_in_baseline(self, findings: Sequence[Finding]) -> bool:
        """Are there findings, and does the baseline accept them all?"""
        if self.baseline is None or not findings:
            return False
        return all(finding.allowed for finding in apply_baseline(findings, self.baseline, self.audit_name)[0])

    def apply(self, findings: Sequence[Finding]) -> tuple[tuple[Finding, ...], tuple[str, ...]]:
        """Mark the accepted findings, and warn of entries that match none."""
        marked, warnings = apply_allow(findings, self.allow, self.folder)
        if self.baseline is None:
            return marked, warnings
        marked, more = apply_baseline(marked, self.baseline, self.audit_name)
        return marked, warnings + more
