"""Builds the report from a round and its diagnosis."""

from collections.abc import Sequence
from dataclasses import replace

from detaudit.causes.origin import Mismatch
from detaudit.compare.round import Round
from detaudit.compare.tolerance import beyond_tolerance
from detaudit.diagnose.diagnosis import Diagnosis
from detaudit.findings import coverage, figures
from detaudit.findings.gaps import weaknesses
from detaudit.findings.written import written_results
from detaudit.report.model import Finding, Layer, Report, Verdict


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
    """Return the report. `findings` are those of the diagnosis, as the gate has marked them."""
    findings, layers = _without_lone_model(findings, diagnosis.layers)
    tolerance, environment = first.plan.tolerance, coverage.environment(first)
    results = figures.results(first, diagnosis.sizes, beyond_tolerance(first) if tolerance else None)
    is_tolerated = tolerance is not None and verdict is Verdict.TOLERATED
    results += written_results(mismatches, tolerated=is_tolerated)
    return Report(
        verdict=verdict,
        runs=first.runs,
        explained=diagnosis.explained,
        findings=tuple(findings),
        layers=tuple(layers),
        first_step=diagnosis.first_step,
        results=tuple(results),
        growth=tuple(figures.growth(diagnosis.sizes)),
        agreement=tuple(map(tuple, first.agreement)),
        attack=figures.attack(environment["attack"], first, results) if "attack" in environment else None,
        proof=diagnosis.proof,
        tolerance=tolerance,
        coverage=coverage.coverage(first, fresh),
        environment=environment,
        remarks=(
            *coverage.remarks(first),
            *dict.fromkeys(filter(None, diagnosis.remarks)),
            *(() if first.differs else weaknesses(first)),
            *remarks,
        ),
    )


def _without_lone_model(
    findings: Sequence[Finding], layers: Sequence[Layer]
) -> tuple[Sequence[Finding], Sequence[Layer]]:
    """Remove the model's name from the findings and layers, unless there are several models to tell apart."""
    if len(({each.model for each in findings} | {row.model for row in layers}) - {None}) > 1:
        return findings, layers
    return [replace(each, model=None) for each in findings], [replace(row, model=None) for row in layers]
