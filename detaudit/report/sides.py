"""The sentences and the table of rounding for a `--vary` audit. Its two sides are the setups that it compares."""

from collections.abc import Sequence

from detaudit.causes.table import Cause
from detaudit.report.model import Finding, LayerError, Report, Variation, Verdict
from detaudit.report.phrases import count, listing, location, module_label, visible

HEADINGS = ("layer", "phase", "adds", "total")
# The keys are the values of `Variation.judged_by`.
_METHODS = {
    "float64": "each layer was given equal inputs, and both sides were redone in float64",
    "precision": "each layer was given equal inputs; with no float64, rounding was judged by the dtype's precision",
    "bits": "the resumed run was given this state",
    "output": "the tensors that both sides have are bitwise identical",
}


def is_comparison(report: Report) -> bool:
    """Return whether the report compares two sides. If one side does not repeat, it is about that side's runs."""
    return report.vary is not None and report.vary.unsteady is None


def is_rounding(finding: Finding) -> bool:
    """Return whether the finding is shown as a row of the table of rounding, and not on its own."""
    return finding.cause is Cause.ROUNDING


def error_text(value: float | None) -> str:
    if value is None:
        return "-"
    if value == 0:
        return "0"
    if value >= 0.01:
        return f"{value:.2g}"
    return f"{value:.1e}".replace("e-0", "e-")


def answer(report: Report, vary: Variation) -> str:
    """Return the verdict in words, for a report that compares two sides."""
    if report.verdict is Verdict.IDENTICAL:
        sentence = "The two sides are bitwise identical"
        if vary.resumed_at:
            sentence += f" from step {vary.resumed_at:,} on"
        return sentence
    origins = _origins_to_name(report)
    if not origins:
        return _answer_without_origins(report, vary)
    accepted = "" if report.verdict is Verdict.DIVERGED else ", which is accepted"
    lost_state = [origin for origin in origins if origin.cause is Cause.LOST_STATE]
    if lost_state:
        return _headline_with_count(lost_state[0], len(origins) - 1) + accepted
    if all(origin.module is None for origin in origins):
        return _headline_with_count(origins[0], len(origins) - 1) + accepted
    return _answer_with_layers(origins, accepted)


def _origins_to_name(report: Report) -> list[Finding]:
    """Return the findings beyond rounding. Those that are allowed are left out, unless all are."""
    origins = [finding for finding in report.findings if finding.cause in (Cause.COMPUTATION, Cause.LOST_STATE)]
    not_allowed = [origin for origin in origins if not origin.allowed]
    return not_allowed or origins


def _answer_without_origins(report: Report, vary: Variation) -> str:
    if vary.judged_by is not None:
        return f"Only rounding differs, at most {error_text(vary.error)}"
    if report.verdict is Verdict.TOLERATED and not report.results:
        return "The sides differ only in output that the allow list covers"
    return f"The sides differ, by up to {error_text(vary.error)}; why was not found out"


def _headline_with_count(origin: Finding, further_origins: int) -> str:
    sentence = visible(origin.headline).replace("`", "")
    # A headline that starts with a name keeps its case.
    if sentence.startswith(("the ", "a ", "what ")):
        sentence = sentence[0].upper() + sentence[1:]
    if further_origins:
        verb = "is" if further_origins == 1 else "are"
        sentence += f", and there {verb} {count(further_origins, 'more origin')}"
    return sentence


def _answer_with_layers(origins: Sequence[Finding], accepted: str) -> str:
    labels = []
    for origin in origins:
        labels += [visible(module_label(module, origin.module_type, origin.model)) for module in origin.modules]
    layers = list(dict.fromkeys(labels))
    verb = "computes" if len(layers) == 1 else "compute"
    sentence = f"{count(len(layers), 'layer')} {verb} something else{accepted}: {listing(layers, 2)}"
    outside_modules = [origin for origin in origins if origin.module is None]
    if outside_modules:
        where = location(outside_modules[0]) or "no known line"
        sentence += f"; so does the code at {visible(where)}"
    return sentence


def proof(report: Report) -> str | None:
    """Return the sentence that says how the origins were established."""
    if report.vary is None or report.vary.judged_by is None:
        return None
    method = _METHODS.get(report.vary.judged_by, "")
    if report.vary.change == "compile":
        method = method.replace(
            "each layer was given equal inputs", "the whole model was compiled, but for any origins"
        )
    if report.explained:
        return f"{method}; nothing else differs"
    return f"{method}; there may be other origins"


def rounding(report: Report) -> list[LayerError]:
    """Return the layers that round differently, starting with the one that adds the largest error."""
    if report.vary is None:
        return []
    layers = [layer for layer in report.vary.layers if layer.cause is Cause.ROUNDING]
    return sorted(layers, key=lambda layer: -layer.added)


def cells(layer: LayerError) -> list[str]:
    """Return a layer's row of the table of rounding, in the order of `HEADINGS`."""
    name = module_label(layer.module, layer.module_type, layer.model)
    return [name, layer.phase, error_text(layer.added), error_text(layer.total)]


def caption(layers: Sequence[LayerError]) -> str:
    verb = "rounds" if len(layers) == 1 else "round"
    return f"{count(len(layers), 'layer')} {verb} differently; errors are shares of a tensor's largest value"
