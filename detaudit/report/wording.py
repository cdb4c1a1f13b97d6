"""Ranks the findings, and puts the verdict and what it rests on in words, so that every format says the same thing."""

from collections import Counter
from collections.abc import Sequence

from detaudit.report import sides
from detaudit.report.model import Coverage, Evidence, Finding, FixTrial, Proof, Report, Status, Unfinished, Verdict
from detaudit.report.phrases import Row, count, join_nonempty, listing, location, module_label, visible
from detaudit.terms import StrEnum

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
# The keys are the values of `FixTrial.values_changed`.
_VALUE_CHANGES = {
    True: "values change by more than rounding",
    False: "values change by no more than rounding",
    None: "whether values change was not measured",
}


class Level(StrEnum):
    """What a finding means for the verdict. Findings are shown in this order."""

    ERROR = "error"
    PREDICTED = "predicted"
    TOLERATED = "tolerated"
    ALLOWED = "allowed"

    @property
    def fails(self) -> bool:
        return self in (Level.ERROR, Level.PREDICTED)


def _level_of(finding: Finding, report: Report) -> Level:
    if finding.allowed:
        return Level.ALLOWED
    if finding.evidence is Evidence.PREDICTED:
        return Level.PREDICTED
    if report.verdict in (Verdict.TOLERATED, Verdict.AT_RISK):
        return Level.TOLERATED
    return Level.ERROR


def ranked(report: Report) -> list[tuple[Level, Finding]]:
    """Return the findings with their levels, starting with those that fail the audit."""
    pairs = [(_level_of(finding, report), finding) for finding in report.findings]
    return sorted(pairs, key=lambda pair: list(Level).index(pair[0]))


def ranked_without_rounding(report: Report) -> list[tuple[Level, Finding]]:
    """Return what `ranked` does, without the findings that the table of rounding stands for."""
    return [(level, finding) for level, finding in ranked(report) if not sides.is_rounding(finding)]


def failing_findings(report: Report) -> list[Finding]:
    return [finding for level, finding in ranked(report) if level.fails]


def rounding_level(report: Report) -> Level:
    """Return the worst level among the findings that the table of rounding stands for."""
    for level, finding in ranked(report):
        if sides.is_rounding(finding):
            return level
    return Level.TOLERATED


def overall_verdict(reports: Sequence[Report]) -> Verdict:
    """Return the worst verdict. A difference that was seen outranks all else, and an empty list is inconclusive."""
    return min((report.verdict for report in reports), key=_WORST_FIRST.index, default=Verdict.INCONCLUSIVE)


def verdict_line(report: Report) -> str:
    return f"{WORDS[report.verdict]}: {answer(report)}"


def answer(report: Report) -> str:
    """Return the verdict in words, to follow `WORDS[report.verdict]`."""
    if report.vary is None or report.verdict is Verdict.INCONCLUSIVE:
        return _answer_about_runs(report)
    if sides.is_comparison(report):
        return sides.answer(report, report.vary)
    side = "first side" if report.vary.unsteady == "first" else "variant"
    return f"The {side} does not repeat: {_answer_about_runs(report)}"


def _answer_about_runs(report: Report) -> str:
    runs = count(report.runs, "run")
    levels = Counter(level for level, _ in ranked(report))
    match report.verdict:
        case Verdict.IDENTICAL:
            return f"{runs} {_identical(levels)}"
        case Verdict.TOLERATED:
            return f"{runs} {_tolerated(report, levels)}"
        case Verdict.AT_RISK:
            return f"{runs} {_at_risk(report, levels)}"
        case Verdict.DIVERGED if levels[Level.ERROR]:
            return f"{runs} {_diverged(report)}"
        case Verdict.DIVERGED:
            return f"{runs} {_diverged_without_origin(report, levels)}"
    if report.failure:
        return report.failure.message
    return "the audit gave no answer"


def _identical(levels: Counter[Level]) -> str:
    if allowed := levels[Level.ALLOWED]:
        return f"bitwise identical, with {count(allowed, 'prediction')} allowed"
    return "bitwise identical"


def _tolerated(report: Report, levels: Counter[Level]) -> str:
    reasons = []
    if report.tolerance:
        reasons.append("within tolerance")
    if allowed := levels[Level.ALLOWED]:
        reasons.append(f"at {count(allowed, 'allowed origin')}")
    if not reasons:
        reasons.append("in accepted ways")
    return f"differ, but only {' or '.join(reasons)}"


def _at_risk(report: Report, levels: Counter[Level]) -> str:
    has_observed_origin = any(finding.evidence is Evidence.OBSERVED for finding in report.findings)
    outcome = "identical"
    if report.results or has_observed_origin:
        outcome = "differ only in accepted ways"
    device = report.forecast or "another device"
    return f"{outcome} here, but {count(levels[Level.PREDICTED], 'origin')} predicted on {device}"


def _diverged(report: Report) -> str:
    origins = [finding for level, finding in ranked(report) if level is Level.ERROR]
    first = origins[0]
    lead = "the origin is" if len(origins) == 1 else f"{len(origins):,} origins, the first"
    sentence = f"differ; {lead} {visible(_place_of(first))}, {first.phase}"
    if report.unfinished and not report.explained:
        sentence += " (unproved)"
    return sentence


def _place_of(origin: Finding) -> str:
    if origin.module is not None:
        return f"in {module_label(origin.module, origin.module_type, origin.model)}"
    if origin.file:
        return f"at {location(origin)}"
    return module_label(None)


def _diverged_without_origin(report: Report, levels: Counter[Level]) -> str:
    if levels[Level.ALLOWED]:
        return "differ; no further origin was located"
    is_partly_recorded = report.coverage.steps_in_depth is not None
    if is_partly_recorded and report.results and not report.findings:
        first_step = min(result.step for result in report.results)
        return f"differ from step {first_step:,} on; no origin was located"
    return "differ; no origin was located"


def coverage(report: Report) -> str:
    """Say what the audit covered, apart from the number of runs. The text is empty if no run started."""
    covered = report.coverage
    parts = [_steps_covered(covered), _depth_covered(covered)]
    if sides.is_comparison(report) and report.environment:
        parts.append(f"{report.runs:,} runs of each side")
    if covered.fresh:
        parts.append("fresh processes")
    if covered.processes > 1:
        parts.append(f"{covered.processes:,} processes each")
    parts += _platform(report.environment)
    sentence = ", ".join(part for part in parts if part is not None)
    if covered.phases_not_reached:
        return join_nonempty("; ", sentence, f"never reached: {', '.join(covered.phases_not_reached)}")
    return sentence


def _steps_covered(covered: Coverage) -> str | None:
    if not covered.steps:
        return None
    if covered.loop in (None, "step"):
        return count(covered.steps, "step")
    return count(covered.steps, f"{covered.loop} step")


def _depth_covered(covered: Coverage) -> str | None:
    """Say how many ops or module calls were recorded, and in which steps if not in all."""
    if covered.steps_in_depth:
        recorded = count(covered.ops, "op") if covered.ops else "layers"
        spans = [_step_span(first, last) for first, last in covered.steps_in_depth]
        return f"{recorded} in steps {listing(spans, 2)}"
    if covered.steps_in_depth is not None:
        return "results only"
    if covered.ops:
        return count(covered.ops, "op")
    if covered.module_calls:
        return count(covered.module_calls, "module call")
    return None


def _step_span(first: int, last: int) -> str:
    if first == last:
        return f"{first:,}"
    return f"{first:,} to {last:,}"


def _platform(environment: dict[str, str]) -> list[str]:
    parts = []
    if "device" in environment:
        parts.append(environment["device"])
    if threads := environment.get("threads"):
        noun = "thread" if threads == "1" else "threads"
        parts.append(f"{threads} {noun}")
    if "torch" in environment:
        parts.append(f"torch {environment['torch']}")
    return parts


def downstream(report: Report) -> set[tuple[str | None, str]]:
    """Return each (model, module) that inherits a difference and is not an origin in any phase."""
    origins = {(layer.model, layer.module) for layer in report.layers if layer.status is Status.ORIGIN}
    inheriting = {(layer.model, layer.module) for layer in report.layers if layer.status is Status.INHERITED}
    return inheriting - origins


def tally(report: Report) -> str:
    """Count the findings, as in `1 origin, 11 modules downstream, 0 allowed`."""
    levels = Counter(level for level, _ in ranked_without_rounding(report))
    if sides.is_comparison(report):
        return _tally_of_sides(report, levels)
    parts = []
    if report.verdict is Verdict.DIVERGED or levels[Level.ERROR]:
        parts.append(count(levels[Level.ERROR], "origin"))
    if modules := downstream(report):
        parts.append(f"{count(len(modules), 'module')} downstream")
    for level in (Level.PREDICTED, Level.TOLERATED):
        if levels[level]:
            parts.append(f"{levels[level]:,} {level}")
    parts.append(f"{levels[Level.ALLOWED]:,} allowed")
    return ", ".join(parts)


def _tally_of_sides(report: Report, levels: Counter[Level]) -> str:
    sentence = f"{count(levels[Level.ERROR], 'origin')} beyond rounding"
    if allowed := levels[Level.ALLOWED]:
        sentence += f", {allowed:,} more allowed"
    sentence += f", {count(len(sides.rounding(report)), 'layer')} with rounding"
    if rounding_level(report) is Level.ALLOWED:
        sentence += " (allowed)"
    return sentence


def summary(reports: Sequence[Report]) -> str:
    """Count several audits by their verdicts, to follow the word for the overall verdict."""
    verdicts = sorted((report.verdict for report in reports), key=_WORST_FIRST.index)
    audits_by_word = Counter(WORDS[verdict] for verdict in verdicts)
    parts = [count(len(reports), "audit")]
    parts += [f"{audits:,} {word.lower()}" for word, audits in audits_by_word.items()]
    return ", ".join(parts)


def audit_name(report: Report, number: int) -> str:
    return report.name or f"audit {number}"


def proof(report: Report) -> str | None:
    """Say whether holding the origins fixed made the runs identical, and if not, what is left open."""
    if sides.is_comparison(report):
        return sides.proof(report)
    is_unexplained = report.verdict is Verdict.DIVERGED and not report.explained
    if is_unexplained and report.unfinished:
        return _proof_cut_short(report.unfinished)
    if report.proof is None:
        return None
    if report.explained:
        return _proof_reached(report.proof, report.findings)
    return _proof_not_reached(report.proof)


def _proof_cut_short(ending: Unfinished) -> str:
    sentence = f"unproved, since {ENDINGS[ending]}; origins may be missing, or may not be the cause"
    if ending is Unfinished.QUICK:
        sentence += ". Leave out --quick to search further"
    return sentence


def _proof_reached(last_round: Proof, findings: Sequence[Finding]) -> str:
    identical = f"{last_round.identical:,} of {last_round.runs:,} runs are identical"
    # For a source that could not be confirmed, what was held is the tensor that its value goes into.
    suspected = len([finding for finding in findings if finding.traced and not finding.confirmed])
    if not suspected:
        return f"with {_held_origins(last_round)} held fixed, {identical}"
    if last_round.held > suspected:
        held = f"{count(last_round.held - suspected, 'origin')} held fixed, and other values where they first show"
    else:
        held = "the values held fixed where they first show"
    if suspected == 1:
        return f"with {held}, {identical}; the line where they begin is only suspected"
    return f"with {held}, {identical}; {suspected:,} lines where they begin are only suspected"


def _proof_not_reached(last_round: Proof) -> str:
    rounds = f"not reached in {count(last_round.rounds, 'round')} (the limit is {last_round.max_rounds:,})"
    if not last_round.held:
        return f"{rounds}: no origin could be held fixed"
    matching = f"{last_round.identical:,} of {last_round.runs:,} runs match the first, itself included"
    return f"{rounds}: with {_held_origins(last_round)} held fixed, {matching}; there may be other origins"


def _held_origins(last_round: Proof) -> str:
    if last_round.held == 1:
        return "this origin"
    return f"these {last_round.held:,} origins"


def fix_trial(trial: FixTrial) -> str:
    """Say what came of `--fix`."""
    if not trial.verified:
        return _unverified_trial(trial)
    remedies = "this remedy" if len(trial.remedies) == 1 else f"these {len(trial.remedies):,} remedies"
    parts = [f"with {remedies}, {trial.runs:,} of {trial.runs:,} runs are identical"]
    if trial.slowdown is not None:
        parts.append(f"a run takes {trial.slowdown:.2f} times as long")
    parts.append(_VALUE_CHANGES[trial.values_changed])
    return "; ".join(parts)


def _unverified_trial(trial: FixTrial) -> str:
    if trial.remedies:
        success = "each remedy below made the runs identical with the other origins held fixed"
        if trial.held:
            return f"{success}, but {count(trial.held, 'origin')} must still be mended"
        return f"{success}, but not all together"
    if trial.rejected:
        return "no remedy that was tried made the runs identical"
    return "no remedy was tried, since none is known for an origin that can be tried apart from the others"


def caveats(report: Report, *, limit: int | None = 6) -> list[Row]:
    """Return what a reader should know beside the verdict. `limit` shortens the list of what was not compared."""
    rows = []
    for change in report.changes:
        rows.append(("changed", f"{change.name}: {change.first or '(unset)'} -> {change.second or '(unset)'}"))
    rows += [("remark", remark) for remark in report.remarks]
    if report.unfinished and report.explained:
        rows.append(("remark", f"{ENDINGS[report.unfinished]} after the proof, so figures or fixes may be missing"))
    not_compared = report.coverage.not_compared
    shown = not_compared[:limit]
    rows += [("remark", f"not compared: {text}") for text in shown]
    if left_out := len(not_compared) - len(shown):
        rows.append(("remark", f"not compared: {left_out:,} more, which --verbose lists"))
    return rows
