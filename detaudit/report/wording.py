"""The sentences about a whole audit, shared so that every format says the same thing."""

from collections import Counter
from collections.abc import Sequence

from detaudit.report import phrases, sides
from detaudit.report.model import Evidence, Finding, FixTrial, Report, Result, Status, Unfinished, Verdict
from detaudit.report.phrases import count, listing, location, magnitude, module_label, percent, size_sentence, visible
from detaudit.terms import Role, StrEnum

WORDS = {
    Verdict.IDENTICAL: "PASSED",
    Verdict.TOLERATED: "PASSED",
    Verdict.DIVERGED: "FAILED",
    Verdict.AT_RISK: "AT RISK",
    Verdict.INCONCLUSIVE: "INCONCLUSIVE",
}
ENDINGS = {
    Unfinished.QUICK: "--quick stops at the first difference",
    Unfinished.BUDGET: "the budget ran out",
    Unfinished.INTERRUPTED: "the audit was interrupted",
}
_WORST_FIRST = (Verdict.DIVERGED, Verdict.INCONCLUSIVE, Verdict.AT_RISK, Verdict.TOLERATED, Verdict.IDENTICAL)


class Level(StrEnum):
    """What a finding means for the verdict."""

    ERROR = "error"
    PREDICTED = "predicted"
    TOLERATED = "tolerated"
    ALLOWED = "allowed"

    @property
    def fails(self) -> bool:
        return self in (Level.ERROR, Level.PREDICTED)


def level(finding: Finding, report: Report) -> Level:
    if finding.allowed:
        return Level.ALLOWED
    if finding.evidence is Evidence.PREDICTED:
        return Level.PREDICTED
    return Level.TOLERATED if report.verdict in (Verdict.TOLERATED, Verdict.AT_RISK) else Level.ERROR


def ranked(report: Report) -> list[tuple[Level, Finding]]:
    """Return the findings with their levels, starting with those that fail the audit."""
    pairs = [(level(finding, report), finding) for finding in report.findings]
    return sorted(pairs, key=lambda pair: list(Level).index(pair[0]))


def unfolded(report: Report) -> list[tuple[Level, Finding]]:
    """Return what `ranked` does, without the findings that the table of rounding stands for."""
    return [pair for pair in ranked(report) if not sides.is_folded(pair[1])]


def rounding_level(report: Report) -> Level:
    return next((found for found, finding in ranked(report) if sides.is_folded(finding)), Level.TOLERATED)


def overall_verdict(reports: Sequence[Report]) -> Verdict:
    """Return the worst verdict. A difference that was seen outranks all else, and an empty list is inconclusive."""
    return min((report.verdict for report in reports), key=_WORST_FIRST.index, default=Verdict.INCONCLUSIVE)


def answer(report: Report) -> str:
    """Return the verdict in words, to follow `WORDS[report.verdict]`."""
    if report.vary is None or report.verdict is Verdict.INCONCLUSIVE:
        return _answer(report)
    if sides.is_comparison(report):
        return sides.answer(report)
    return f"The {'first side' if report.vary.unsteady == 'first' else 'variant'} does not repeat: {_answer(report)}"


def _answer(report: Report) -> str:
    runs = count(report.runs, "run")
    levels = Counter(found for found, _ in ranked(report))
    match report.verdict:
        case Verdict.IDENTICAL:
            allowed = f", with {count(levels[Level.ALLOWED], 'prediction')} allowed" if levels[Level.ALLOWED] else ""
            return f"{runs} bitwise identical{allowed}"
        case Verdict.TOLERATED:
            reasons = ["within tolerance"] if report.tolerance else []
            reasons += [f"at {count(levels[Level.ALLOWED], 'allowed origin')}"] if levels[Level.ALLOWED] else []
            return f"{runs} differ, but only {' or '.join(reasons) or 'in accepted ways'}"
        case Verdict.AT_RISK:
            differed = report.results or any(found.evidence is Evidence.OBSERVED for found in report.findings)
            predicted = count(levels[Level.PREDICTED], "origin")
            here = "differ only in accepted ways" if differed else "identical"
            return f"{runs} {here} here, but {predicted} predicted on {report.forecast or 'another device'}"
        case Verdict.INCONCLUSIVE:
            return report.failure.message if report.failure else "the audit gave no answer"
    origins = [finding for found, finding in ranked(report) if found is Level.ERROR]
    if not origins and report.results and report.coverage.steps_in_depth is not None and not levels:
        return f"{runs} differ from step {min(result.step for result in report.results):,} on; no origin was located"
    if not origins:
        return f"{runs} differ; {'no further' if levels[Level.ALLOWED] else 'no'} origin was located"
    first = origins[0]
    where = module_label(first.module, first.module_type, first.model)
    if first.module is not None:
        where = f"in {where}"
    elif first.file:
        where = f"at {location(first)}"
    lead = "the origin is" if len(origins) == 1 else f"{len(origins):,} origins, the first"
    unproved = " (unproved)" if report.unfinished and not report.explained else ""
    return f"{runs} differ; {lead} {visible(where)}, {first.phase}{unproved}"


def verdict_line(report: Report) -> str:
    return f"{WORDS[report.verdict]}: {answer(report)}"


def coverage(report: Report) -> str:
    """Say what the audit covered, apart from the number of runs. The text is empty if no run started."""
    covered, environment = report.coverage, report.environment
    parts = (
        [count(covered.steps, "step" if covered.loop in (None, "step") else f"{covered.loop} step")]
        if covered.steps
        else []
    )
    if (stretches := covered.steps_in_depth) is not None:
        spans = [f"{first:,}" if first == last else f"{first:,} to {last:,}" for first, last in stretches]
        detail = count(covered.ops, "op") if covered.ops else "layers"
        parts.append(f"{detail} in steps {listing(spans, 2)}" if spans else "results only")
    elif covered.ops:
        parts.append(count(covered.ops, "op"))
    elif covered.module_calls:
        parts.append(count(covered.module_calls, "module call"))
    parts += [f"{report.runs:,} runs of each side"] if sides.is_comparison(report) and environment else []
    parts += ["fresh processes"] if covered.fresh else []
    parts += [f"{covered.processes:,} processes each"] if covered.processes > 1 else []
    parts += [environment["device"]] if "device" in environment else []
    if threads := environment.get("threads"):
        parts.append(f"{threads} thread{'' if threads == '1' else 's'}")
    parts += [f"torch {environment['torch']}"] if "torch" in environment else []
    missed = [f"never reached: {', '.join(covered.phases_not_reached)}"] if covered.phases_not_reached else []
    return "; ".join(filter(None, [", ".join(parts), *missed]))


def downstream(report: Report) -> set[tuple[str | None, str]]:
    """Return each (model, module) that inherits a difference and is not an origin in any phase."""
    origins = {(layer.model, layer.module) for layer in report.layers if layer.status is Status.ORIGIN}
    return {(layer.model, layer.module) for layer in report.layers if layer.status is Status.INHERITED} - origins


def tally(report: Report) -> str:
    """Count the findings, as in `1 origin, 11 modules downstream, 0 allowed`."""
    levels = Counter(found for found, _ in unfolded(report))
    if sides.is_comparison(report):
        rounding = f"{count(len(sides.rounding(report)), 'layer')} with rounding"
        allowed = " (allowed)" * (rounding_level(report) is Level.ALLOWED)
        others = f", {levels[Level.ALLOWED]:,} more allowed" if levels[Level.ALLOWED] else ""
        return f"{count(levels[Level.ERROR], 'origin')} beyond rounding{others}, {rounding}{allowed}"
    inherited = downstream(report)
    parts = [count(levels[Level.ERROR], "origin")] if report.verdict is Verdict.DIVERGED or levels[Level.ERROR] else []
    parts += [f"{count(len(inherited), 'module')} downstream"] if inherited else []
    parts += [f"{levels[found]:,} {found}" for found in (Level.PREDICTED, Level.TOLERATED) if levels[found]]
    return ", ".join([*parts, f"{levels[Level.ALLOWED]:,} allowed"])


def summary(reports: Sequence[Report]) -> str:
    """Count several audits by their verdicts, to follow the word for the overall verdict."""
    words = Counter(WORDS[report.verdict] for report in reports)
    order = dict.fromkeys(WORDS[verdict] for verdict in _WORST_FIRST)
    return ", ".join([count(len(reports), "audit"), *(f"{words[w]:,} {w.lower()}" for w in order if words[w])])


def audit_name(report: Report, number: int) -> str:
    return report.name or f"audit {number}"


def proof(report: Report) -> str | None:
    """Say whether holding the origins fixed made the runs identical, and if not, what is left open."""
    if sides.is_comparison(report):
        return sides.proof(report)
    if report.unfinished and report.verdict is Verdict.DIVERGED and not report.explained:
        doubt = "origins may be missing, or may not be the cause"
        advice = ". Leave out --quick to search further" if report.unfinished is Unfinished.QUICK else ""
        return f"unproved, since {ENDINGS[report.unfinished]}; {doubt}{advice}"
    if (found := report.proof) is None:
        return None
    held = "this origin" if found.held == 1 else f"these {found.held:,} origins"
    if report.explained:
        identical = f"{found.identical:,} of {found.runs:,} runs are identical"
        # For a source that could not be confirmed, what was held is the tensor that its value goes into.
        suspected = sum(bool(finding.traced) and not finding.confirmed for finding in report.findings)
        if not suspected:
            return f"with {held} held fixed, {identical}"
        doubt = "the line where they begin is" if suspected == 1 else f"{suspected:,} lines where they begin are"
        values = "the values held fixed where they first show"
        if found.held > suspected:
            values = f"{count(found.held - suspected, 'origin')} held fixed, and other values where they first show"
        return f"with {values}, {identical}; {doubt} only suspected"
    rounds = f"not reached in {count(found.rounds, 'round')} (the limit is {found.max_rounds:,})"
    if not found.held:
        return f"{rounds}: no origin could be held fixed"
    matching = f"{found.identical:,} of {found.runs:,} runs match the first, itself included"
    return f"{rounds}: with {held} held fixed, {matching}; there may be other origins"


def agreement(report: Report, limit: int | None = 8) -> str | None:
    groups = [group for group in report.agreement if len(group) > 1]
    if len(report.agreement) < 2:
        return None
    if not groups:
        return "no two runs gave the same results"
    alone = len(report.agreement) - len(groups)
    agreeing = [f"runs {listing([str(run) for run in group], limit)} match" for group in groups]
    return "; ".join(agreeing + ([f"{count(alone, 'run matches', 'runs match')} no other"] if alone else []))


def growth(report: Report) -> str | None:
    """Say how the largest difference of each kind of result changed from its first step to its last."""
    parts = []
    for role in dict.fromkeys(point.role for point in report.growth):
        points = sorted(
            (p for p in report.growth if p.role == role and (p.max_abs or p.fraction)), key=lambda p: p.step
        )
        if len(points) > 1:
            first, last = points[0], points[-1]
            parts.append(
                f"{role} {magnitude(first.max_abs)} at step {first.step} to {magnitude(last.max_abs)} "
                f"at step {last.step} ({percent(last.fraction)} of elements)"
            )
    return f"max abs of {'; '.join(parts)}" if parts else None


def attack(report: Report) -> str | None:
    if (found := report.attack) is None or (found.gradient_step is None and found.input_step is None):
        return None
    gradient, adversarial = (
        "never differs" if step is None else f"first differs at step {step}"
        for step in (found.gradient_step, found.input_step)
    )
    end = f"; at the end, {size_sentence(found.final)}" if found.final and found.final.differing else ""
    return f"{found.method}: the gradient {gradient}, the adversarial input {adversarial}{end}"


def result_label(result: Result) -> str:
    return phrases.result_label(result.role, result.name)


def results(report: Report, limit: int | None = 3) -> str | None:
    names = [result_label(result) for result in report.results if not result.tolerated]
    return f"{count(len(names), 'differs', 'differ')}: {listing(names, limit)}" if names else None


def versions(result: Result) -> str | None:
    """Quote what two runs printed or wrote, if the result has such text."""
    if not (result.first or result.second):
        return None
    where = f"{result.where}: " if result.where else ""
    return f"{where}`{result.first}` in one run, `{result.second}` in another"


def tolerance(report: Report) -> str | None:
    if (limits := report.tolerance) is None:
        return None
    parts = [f"atol {limits.atol:g}, rtol {limits.rtol:g}, max fraction {limits.max_fraction:g}"]
    if report.results:
        within = sum(result.tolerated for result in report.results)
        parts.append(f"{within:,} of {count(len(report.results), 'differing result')} within it")
    sized = [(r.size.max_abs, result_label(r), r.step) for r in report.results if r.size and r.size.max_abs is not None]
    # A result's size is that of its first difference, which may have grown since.
    sized += [(point.max_abs, point.role, point.step) for point in report.growth if sized and point.role != Role.LOSS]
    if sized:
        largest, label, step = max(sized, key=lambda each: each[0])
        parts.append(f"max abs {magnitude(largest)} in {label} at step {step}")
    return "; ".join(parts)


def fix_trial(trial: FixTrial) -> str:
    if not trial.verified and trial.remedies:
        rest = f", but {count(trial.held, 'origin')} must still be mended" if trial.held else ", but not all together"
        return f"each remedy below made the runs identical with the other origins held fixed{rest}"
    if not trial.verified and not trial.rejected:
        return "no remedy was tried, since none is known for an origin that can be tried apart from the others"
    if not trial.verified:
        return "no remedy that was tried made the runs identical"
    remedies = "this remedy" if len(trial.remedies) == 1 else f"these {len(trial.remedies):,} remedies"
    parts = [f"with {remedies}, {trial.runs:,} of {trial.runs:,} runs are identical"]
    parts += [f"a run takes {trial.slowdown:.2f} times as long"] if trial.slowdown is not None else []
    changed = {
        True: "values change by more than rounding",
        False: "values change by no more than rounding",
        None: "whether values change was not measured",
    }
    return "; ".join([*parts, changed[trial.values_changed]])


def overview(report: Report) -> list[tuple[str, str]]:
    """Return labelled sentences on how the runs differ."""
    rows = {"results": results, "agreement": agreement, "attack": attack, "growth": growth, "tolerance": tolerance}
    return [(label, sentence) for label, write in rows.items() if (sentence := write(report))]


def caveats(report: Report, *, limit: int | None = 6) -> list[tuple[str, str]]:
    """Return labelled sentences on what a reader should know beside the verdict."""
    rows = [
        ("changed", f"{change.name}: {change.first or '(unset)'} -> {change.second or '(unset)'}")
        for change in report.changes
    ]
    rows += [("remark", remark) for remark in report.remarks]
    if report.unfinished and report.explained:
        rows.append(("remark", f"{ENDINGS[report.unfinished]} after the proof, so figures or fixes may be missing"))
    skipped = report.coverage.not_compared
    rows += [("remark", f"not compared: {text}") for text in skipped[:limit]]
    if limit is not None and skipped[limit:]:
        rows.append(("remark", f"not compared: {len(skipped) - limit:,} more, which --verbose lists"))
    return rows
