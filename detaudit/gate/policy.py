"""The origins that an audit accepts: those on its allow list, and those in its baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from detaudit.gate.allow import AllowEntry, apply_allow
from detaudit.gate.baseline import Baseline, apply_baseline
from detaudit.report.model import Finding


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Decides which findings an audit accepts."""

    allow: Sequence[AllowEntry] = ()
    # File patterns in the allow list are relative to this folder.
    folder: Path = Path()
    baseline: Baseline | None = None
    audit_name: str = ""
    # The baseline is being rewritten, so whatever is found will be accepted.
    updating: bool = False

    def accepts(self, findings: Sequence[Finding]) -> bool:
        if self.updating:
            return True
        marked, _ = self.apply(findings)
        return all(finding.allowed for finding in marked)

    def is_in_baseline(self, findings: Sequence[Finding]) -> bool:
        """Return whether there are findings, and the baseline accepts them all."""
        if self.baseline is None or not findings:
            return False
        marked, _ = apply_baseline(findings, self.baseline, self.audit_name)
        return all(finding.allowed for finding in marked)

    def apply(self, findings: Sequence[Finding]) -> tuple[tuple[Finding, ...], tuple[str, ...]]:
        """Mark the accepted findings, and warn of entries that match none."""
        marked, warnings = apply_allow(findings, self.allow, self.folder)
        if self.baseline is None:
            return marked, warnings
        marked, baseline_warnings = apply_baseline(marked, self.baseline, self.audit_name)
        return marked, warnings + baseline_warnings
