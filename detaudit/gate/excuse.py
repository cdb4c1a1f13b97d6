"""The one rule for when runs that differ may still pass."""

from collections.abc import Sequence

from detaudit.report.model import Evidence, Finding


def is_excused(findings: Sequence[Finding], *, tolerated: bool, explained: bool) -> bool:
    """Return whether every difference is within the tolerance, or comes from an allowed origin.

    Allowed origins excuse the runs only if those are `explained`: it was shown that nothing else differs behind them.
    """
    if tolerated:
        return True
    observed = [finding for finding in findings if finding.evidence is Evidence.OBSERVED]
    return explained and bool(observed) and all(finding.allowed for finding in observed)
