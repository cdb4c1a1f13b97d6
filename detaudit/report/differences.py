"""The sentences on how far the runs are apart, shared so that every format says the same thing.

A function returns None if the report has nothing to say on its subject.
"""

from detaudit.report import phrases
from detaudit.report.model import Report, Result
from detaudit.report.phrases import Row, count, listing, magnitude, percent, size_sentence
from detaudit.terms import Role


def overview(report: Report) -> list[Row]:
    """Return each of this file's sentences that applies to the report."""
    sentences = {
        "results": results(report),
        "agreement": agreement(report),
        "attack": _attack(report),
        "growth": _growth(report),
        "tolerance": _tolerance(report),
    }
    return [(label, sentence) for label, sentence in sentences.items() if sentence]


def result_label(result: Result) -> str:
    return phrases.result_label(result.role, result.name)


def results(report: Report, limit: int | None = 3) -> str | None:
    """Name the results that differ beyond the tolerance."""
    names = [result_label(result) for result in report.results if not result.tolerated]
    if not names:
        return None
    return f"{count(len(names), 'differs', 'differ')}: {listing(names, limit)}"


def versions(result: Result) -> str | None:
    """Quote what two runs printed or wrote, if the result has such text."""
    if not result.first and not result.second:
        return None
    quotes = f"`{result.first}` in one run, `{result.second}` in another"
    if result.where:
        return f"{result.where}: {quotes}"
    return quotes


def agreement(report: Report, limit: int | None = 8) -> str | None:
    """Say which runs gave the same results."""
    if len(report.agreement) < 2:
        return None
    groups = [group for group in report.agreement if len(group) > 1]
    if not groups:
        return "no two runs gave the same results"
    parts = []
    for group in groups:
        runs = [str(run) for run in group]
        parts.append(f"runs {listing(runs, limit)} match")
    if lone_runs := len(report.agreement) - len(groups):
        parts.append(f"{count(lone_runs, 'run matches', 'runs match')} no other")
    return "; ".join(parts)


def _attack(report: Report) -> str | None:
    attack = report.attack
    if attack is None:
        return None
    if attack.gradient_step is None and attack.input_step is None:
        return None
    gradient = _first_difference(attack.gradient_step)
    adversarial_input = _first_difference(attack.input_step)
    sentence = f"{attack.method}: the gradient {gradient}, the adversarial input {adversarial_input}"
    if attack.final and attack.final.differing:
        sentence += f"; at the end, {size_sentence(attack.final)}"
    return sentence


def _first_difference(step: int | None) -> str:
    if step is None:
        return "never differs"
    return f"first differs at step {step}"


def _growth(report: Report) -> str | None:
    """Say how the largest difference of each kind of result changed from its first step to its last."""
    differing = [point for point in report.growth if point.max_abs or point.fraction]
    differing.sort(key=lambda point: point.step)
    parts = []
    for role in dict.fromkeys(point.role for point in report.growth):
        points = [point for point in differing if point.role == role]
        if len(points) < 2:
            continue
        first = points[0]
        last = points[-1]
        parts.append(
            f"{role} {magnitude(first.max_abs)} at step {first.step} to {magnitude(last.max_abs)} "
            f"at step {last.step} ({percent(last.fraction)} of elements)"
        )
    if not parts:
        return None
    return f"max abs of {'; '.join(parts)}"


def _tolerance(report: Report) -> str | None:
    limits = report.tolerance
    if limits is None:
        return None
    parts = [f"atol {limits.atol:g}, rtol {limits.rtol:g}, max fraction {limits.max_fraction:g}"]
    if report.results:
        within = [result for result in report.results if result.tolerated]
        parts.append(f"{len(within):,} of {count(len(report.results), 'differing result')} within it")
    if largest := _largest_difference(report):
        parts.append(largest)
    return "; ".join(parts)


def _largest_difference(report: Report) -> str | None:
    measured = []
    for result in report.results:
        if result.size and result.size.max_abs is not None:
            measured.append((result.size.max_abs, result_label(result), result.step))
    if not measured:
        return None
    # A result's size is that of its first difference, which may have grown since.
    measured += [(point.max_abs, point.role, point.step) for point in report.growth if point.role != Role.LOSS]
    max_abs, label, step = max(measured, key=lambda measurement: measurement[0])
    return f"max abs {magnitude(max_abs)} in {label} at step {step}"
