"""What the runs of an audit have shown, in the one form that every verdict and report is made from."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from detaudit.causes.origin import Mismatch
from detaudit.findings.gaps import Grounds
from detaudit.findings.written import written_results
from detaudit.report.model import (
    Attack,
    Change,
    Coverage,
    Failure,
    Finding,
    FixTrial,
    Growth,
    Layer,
    Proof,
    Report,
    Result,
    Unfinished,
    Variation,
    Verdict,
)
from detaudit.terms import Tolerance


@dataclass(frozen=True, kw_only=True)
class Observations:
    """All that is known before the policy is applied. With only `runs`, it says that nothing was compared."""

    runs: int

    # The verdict is made from the fields in this group.
    findings: Sequence[Finding] = ()
    # Output that differs where the allow list covers it counts too, so that the verdict is not `identical`.
    differs: bool = False
    # Whatever differs is within the tolerance, or is output that the allow list covers.
    is_tolerated: bool = False
    # The search has shown that nothing differs behind the findings, so they excuse the runs if they are allowed.
    hides_no_origin: bool = False
    grounds: Grounds | None = None
    # A gap also casts doubt on the findings, so it is told even if the audit fails anyway.
    gap_weakens_findings: bool = False
    failure: Failure | None = None
    unfinished: Unfinished | None = None
    # In an unfinished audit, this text follows words such as "the budget ran out".
    how_far: str = ""

    # These differences in the output become results. They count as within the tolerance if the audit passes with one.
    mismatches: Sequence[Mismatch] = ()

    # The remaining fields go into the fields of `Report` that have the same names.
    explained: bool = False
    layers: Sequence[Layer] = ()
    first_step: int | None = None
    results: Sequence[Result] = ()
    growth: Sequence[Growth] = ()
    agreement: Sequence[Sequence[int]] = ()
    attack: Attack | None = None
    proof: Proof | None = None
    fix_trial: FixTrial | None = None
    tolerance: Tolerance | None = None
    forecast: str | None = None
    vary: Variation | None = None
    coverage: Coverage = field(default_factory=Coverage)
    environment: dict[str, str] = field(default_factory=dict)
    changes: Sequence[Change] = ()
    remarks: Sequence[str] = ()


def build_report(
    observed: Observations,
    verdict: Verdict,
    findings: Sequence[Finding],
    failure: Failure | None = None,
    remarks: Sequence[str] = (),
) -> Report:
    """Return the report. `findings` are the observed ones as the policy has marked them, and `remarks` are added."""
    passes_with_tolerance = observed.tolerance is not None and verdict is Verdict.TOLERATED
    return Report(
        verdict=verdict,
        runs=observed.runs,
        explained=observed.explained,
        findings=tuple(findings),
        layers=tuple(observed.layers),
        first_step=observed.first_step,
        results=(*observed.results, *written_results(observed.mismatches, tolerated=passes_with_tolerance)),
        growth=tuple(observed.growth),
        agreement=tuple(map(tuple, observed.agreement)),
        attack=observed.attack,
        proof=observed.proof,
        fix_trial=observed.fix_trial,
        tolerance=observed.tolerance,
        forecast=observed.forecast,
        vary=observed.vary,
        coverage=observed.coverage,
        environment=observed.environment,
        changes=tuple(observed.changes),
        remarks=(*observed.remarks, *remarks),
        failure=failure,
        unfinished=observed.unfinished,
    )
