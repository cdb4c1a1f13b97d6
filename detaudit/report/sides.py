"""The sentences and the table of rounding for a `--vary` audit. Its two sides are the setups that it compares."""

from collections.abc import Sequence

from detaudit.causes.table import Cause
from detaudit.report.model import Finding, LayerError, Report, Verdict
from detaudit.report.phrases import count, listing, location, module_label, visible

HEADINGS = ("layer", "phase", "adds", "total")
_PROOFS = {
    "float64": "each layer was given equal inputs, and both sides were redone in float64",
    "precision": "each layer was given equal inputs; with no float64, rounding was judged by the dtype's precision",
    "bits": "the resumed run was given this state",
    "output": "the tensors that both sides have are bitwise identical",
}


def is_comparison(report: Report) -> bool:
    """Return whether the report compares two sides. If one side does not repeat, it is about that side's runs."""
    return report.vary is not None and report.vary.unsteady is None


def is_folded(finding: Finding) -> bool:
    """Return whether the finding is shown as a row of the table of rounding, and not on its own."""
    return finding.cause is Cause.ROUNDING


def error(value: float | None) -> str:
    if not value:
        return "-" if value is None else "0"
    return f"{value:.2g}" if value >= 0.01 else f"{value:.1e}".replace("e-0", "e-")


def answer(report: Report) -> str:
    """Return the verdict in words, for a report that compares two sides."""
    assert report.vary is not None
    if report.verdict is Verdict.IDENTICAL:
        resumed = f" from step {report.vary.resumed_at:,} on" if report.vary.resumed_at else ""
        return f"The two sides are bitwise identical{resumed}"
    others = [finding for finding in report.findings if finding.cause in (Cause.COMPUTATION, Cause.LOST_STATE)]
    failing = [finding for finding in others if not finding.allowed] or others
    if not failing and report.vary.judged_by is None and not report.results and report.verdict is Verdict.TOLERATED:
        return "The sides differ only in output that the allow list covers"
    if not failing and report.vary.judged_by is None:
        return f"The sides differ, by up to {error(report.vary.error)}; why was not found out"
    if not failing:
        return f"Only rounding differs, at most {error(report.vary.error)}"
    accepted = "" if report.verdict is Verdict.DIVERGED else ", which is accepted"
    lost = [finding for finding in failing if finding.cause is Cause.LOST_STATE]
    if lost or all(finding.module is None for finding in failing):
        first = visible((lost or failing)[0].headline).replace("`", "")
        more = f", and there {'is' if len(failing) == 2 else 'are'} {count(len(failing) - 1, 'more origin')}"
        # A headline that starts with a name keeps its case.
        first = first[0].upper() + first[1:] if first.startswith(("the ", "a ", "what ")) else first
        return first + more * (len(failing) > 1) + accepted
    names = [visible(module_label(name, each.module_type, each.model)) for each in failing for name in each.modules]
    names = list(dict.fromkeys(names))
    outside = [f"the code at {location(each) or 'no known line'}" for each in failing if each.module is None]
    verb = "computes" if len(names) == 1 else "compute"
    also = f"; so does {visible(outside[0])}" if outside else ""
    return f"{count(len(names), 'layer')} {verb} something else{accepted}: {listing(names, 2)}{also}"


def proof(report: Report) -> str | None:
    """Return the sentence that says how the origins were established."""
    if report.vary is None or report.vary.judged_by is None:
        return None
    how = _PROOFS.get(report.vary.judged_by, "")
    if report.vary.change == "compile":
        how = how.replace("each layer was given equal inputs", "the whole model was compiled, but for any origins")
    return f"{how}; {'nothing else differs' if report.explained else 'there may be other origins'}"


def rounding(report: Report) -> list[LayerError]:
    """Return the layers that round differently, starting with the one that adds the largest error."""
    rows = (row for row in (report.vary.layers if report.vary else ()) if row.cause is Cause.ROUNDING)
    return sorted(rows, key=lambda row: -row.added)


def cells(row: LayerError) -> list[str]:
    return [module_label(row.module, row.module_type, row.model), row.phase, error(row.added), error(row.total)]


def caption(rows: Sequence[LayerError]) -> str:
    verb = "rounds" if len(rows) == 1 else "round"
    return f"{count(len(rows), 'layer')} {verb} differently; errors are shares of a tensor's largest value"
