"""Turns a round and its diagnosis into the figures and remarks of a report."""

from collections.abc import Sequence
from dataclasses import replace

from detaudit.causes.origin import Mismatch
from detaudit.compare.round import Round
from detaudit.compare.tolerance import beyond_tolerance
from detaudit.diagnose.diagnosis import Diagnosis
from detaudit.findings import coverage, figures
from detaudit.findings.gaps import weaknesses
from detaudit.findings.observations import Observations, build_report
from detaudit.report.model import Finding, Layer, Report, Verdict


def observations_of(
    first: Round,
    diagnosis: Diagnosis,
    findings: Sequence[Finding],
    mismatches: Sequence[Mismatch],
    *,
    fresh: bool,
    remarks: list[str],
) -> Observations:
    """Return the findings and figures of a round. The caller adds what the verdict is made from."""
    findings, layers = _without_lone_model(findings, diagnosis.layers)
    tolerance = first.plan.tolerance
    beyond = beyond_tolerance(first) if tolerance else None
    results = figures.results(first, diagnosis.sizes, beyond)
    environment = coverage.environment(first)
    attack = None
    if "attack" in environment:
        attack = figures.attack(environment["attack"], first, results)

    own_remarks = coverage.remarks(first)
    own_remarks += dict.fromkeys(remark for remark in diagnosis.remarks if remark)
    if not first.differs:
        own_remarks += weaknesses(first)
    return Observations(
        runs=first.runs,
        findings=findings,
        mismatches=mismatches,
        explained=diagnosis.explained,
        layers=layers,
        first_step=diagnosis.first_step,
        results=results,
        growth=figures.growth(diagnosis.sizes),
        agreement=first.agreement,
        attack=attack,
        proof=diagnosis.proof,
        tolerance=tolerance,
        coverage=coverage.coverage(first, fresh),
        environment=environment,
        remarks=[*own_remarks, *remarks],
    )


def describe(
    first: Round,
    diagnosis: Diagnosis,
    verdict: Verdict,
    findings: Sequence[Finding],
    mismatches: Sequence[Mismatch],
    *,
    fresh: bool,
    remarks: list[str],
) -> Report:
    """Return the report on a round that no policy applies to, such as that of two recordings."""
    observed = observations_of(first, diagnosis, findings, mismatches, fresh=fresh, remarks=remarks)
    return build_report(observed, verdict, observed.findings)


def _without_lone_model(
    findings: Sequence[Finding], layers: Sequence[Layer]
) -> tuple[Sequence[Finding], Sequence[Layer]]:
    """Remove the model's name from the findings and layers, unless there are several models to tell apart."""
    models = {finding.model for finding in findings} | {layer.model for layer in layers}
    if len(models - {None}) > 1:
        return findings, layers
    return [replace(finding, model=None) for finding in findings], [replace(layer, model=None) for layer in layers]
