"""The headline, explanation and advice of each finding between two sides."""

import re
from dataclasses import dataclass

from detaudit.causes.pattern import Words
from detaudit.report.phrases import listing, magnitude
from detaudit.terms import Fix, Phase, Role
from detaudit.trace.sides import Delta, Edge, ModuleTraits, Variant
from detaudit.vary.judge import DeltaSource, Judged

_RANDOM = re.compile("rand|bernoulli|dropout|normal|uniform|multinomial")
_WHEN = {"batch": "for a sample alone", "compile": "when compiled", "model": "in the port"}
_SAVE = "Save {} in the checkpoint, and {}."
_GENERATORS = {
    "torch's generator": ("`torch.get_rng_state()`", "`torch.set_rng_state`"),
    "torch's CUDA generator": ("`torch.cuda.get_rng_state()`", "`torch.cuda.set_rng_state`"),
    "NumPy's generator": ("`numpy.random.get_state()`", "`numpy.random.set_state`"),
    "the generator of `random`": ("`random.getstate()`", "`random.setstate`"),
}
_OF_OTHER_GPUS = ("`torch.cuda.get_rng_state_all()`", "`torch.cuda.set_rng_state_all`")


@dataclass(frozen=True, kw_only=True)
class Case:
    """The facts about one origin from which its words are chosen."""

    delta: Delta
    source: DeltaSource
    variant: Variant
    judged: Judged | None
    resumed: bool
    recomputed: bool
    # `traits` describes the module on the side that compared, and `other` on the side that saved its values.
    traits: ModuleTraits | None
    other: ModuleTraits | None
    # This names the module whose input or output differs.
    at: str
    # The module differs only for samples whose padding was removed.
    padded: bool
    swapped: bool
    # These weights of the module have no counterpart in the other model.
    strangers: tuple[str, ...]
    # These generators differ between the sides.
    generators: tuple[str, ...]

    @property
    def side(self) -> str:
        return "the resumed run" if self.resumed else "the variant"

    @property
    def names(self) -> str:
        """The values that differ at the same point."""
        return listing([f"`{delta.name}`" for delta in self.source.deltas if delta.point == self.delta.point], 3)


def rounding_words(case: Case) -> Words:
    subject = "the code outside the model" if case.delta.owner is None else f"`{case.traits and case.traits.kind}`"
    subject = "the optimizer" if case.delta.phase is Phase.OPTIMIZER else subject
    why = (
        "Given equal inputs its values differ, and in float64 the difference goes away."
        if case.judged is Judged.FLOAT64
        else "Given equal inputs its values differ, by no more than the dtype's precision allows."
    )
    return Words(f"{subject} rounds differently", why, Fix(summary="Accept it with `--allow rounding`."))


def words_of(case: Case) -> Words:
    """Return the words for an origin that is more than rounding."""
    delta = case.delta
    if delta.point.edge in (Edge.GENERATOR, Edge.SETTING, Edge.MOMENT, Edge.STATE):
        headline, why, advice = _of_state(case)
    elif delta.owner is None:
        headline, why, advice = _of_outside(case)
    else:
        headline, why, advice = _of_module(case)
    return Words(headline, why, Fix(summary=advice), tuple(_notes(case)))


def _of_state(case: Case) -> tuple[str, str, str]:
    """Return the headline, explanation and advice for state that differs as a step begins."""
    delta, side, start = case.delta, case.side, f"at step {case.delta.point.step:,}"
    if delta.point.edge is Edge.GENERATOR:
        read, write = _GENERATORS.get(delta.name, _OF_OTHER_GPUS)
        advice = _SAVE.format(read, f"call {write} last, once nothing else will draw before the next step")
        why = f"It is in another state {start} than on the first side, so other numbers are drawn from there on."
        if case.resumed:
            return f"{side} does not continue {delta.name}", why, advice
        return f"{side} draws differently from {delta.name}", why, "Give the added draws a generator of their own."
    if delta.point.edge is Edge.SETTING:
        first, second = (delta.values or (None, None))[:: -1 if case.swapped else 1]
        values = f" It is {second:.6g}, where the first side has {first:.6g}." if delta.values else ""
        advice = _SAVE.format("the scheduler's `state_dict()`", "load it after the optimizer's")
        advice = advice if case.resumed else "Give both sides the same setting and schedule."
        headline = f"the optimizer's `{delta.name}` differs in {side}, from step {delta.point.step:,}"
        return headline, f"The schedule or the setting is another one.{values}", advice
    if delta.point.edge is Edge.MOMENT:
        keys = dict.fromkeys(f"`{each.name.partition(' of ')[0]}`" for each in case.source.deltas)
        verb = "lacks" if delta.missing else "has other values for"
        advice = _SAVE.format("`optimizer.state_dict()`", "load it with `optimizer.load_state_dict`")
        why = f"The update {start} starts from other state than on the first side."
        return f"{side} {verb} the optimizer's {listing(list(keys), 4)}", why, advice
    why = f"Before the model is called {start}, {side} holds other values than the first side."
    advice = _SAVE.format("it", "load it") + " A buffer with `persistent=False` is in no `state_dict`."
    advice = advice if case.resumed else "Look at the code that makes or updates it."
    return f"{case.names} {'is not restored' if case.resumed else 'differs before it is used'}", why, advice


def _of_outside(case: Case) -> tuple[str, str, str]:
    """Return the headline, explanation and advice for a difference outside any module."""
    delta, stays = case.delta, _stays(case)
    if delta.role is Role.PARAMETER:
        why = f"Given equal gradients and settings, {case.names} come out differently.{stays}"
        return "the optimizer makes another update", why, "Compare the optimizers and their arguments."
    if delta.role is Role.GRADIENT:
        why = f"The gradients of {case.names} differ.{stays}"
        advice = "Look at how the loss is weighted, at terms that use the parameters, and at clipping or scaling."
        return "the gradients that reach the update differ", why, advice
    if delta.role is not None:
        why = f"Every value that came out of a model, and every parameter, was made equal before it.{stays}"
        advice = "Follow the value back from this line." + " Save any running sum or average." * case.resumed
        return f"{_ROLES.get(delta.role, f'the {delta.role}')} differs", why, advice
    if delta.phase is Phase.BACKWARD:
        why = f"The model's outputs were equal, so the loss, its weight or its labels differ.{stays}"
        advice = (
            "Where a step is made of pieces, sum each piece's losses and divide by the count of the whole step. "
            "A mean of means weighs small pieces too much."
        )
        return f"the loss sends another gradient into {case.at}", why, "Check the labels." if case.resumed else advice
    why = f"Its inputs differ at step {delta.point.step:,}, before it has computed anything."
    advice = _SAVE.format("the place in the data and the state of what shuffles or augments it", "go on from there")
    advice = advice if case.resumed else "Compare the code that loads or prepares this input."
    return f"{case.side} gives {case.at} other data", why, advice


_ROLES = {Role.READ: "a value that the program reads", Role.SAVED: "what is saved", Role.RETURNED: "the returned value"}


def _of_module(case: Case) -> tuple[str, str, str]:
    """Return the headline, explanation and advice for a difference in a module's own code."""
    delta, key, traits = case.delta, case.variant.key, case.traits
    kind = f"`{traits.kind}`" if traits else "this module"
    backward = delta.phase is Phase.BACKWARD
    why = f"Given equal inputs, its {'gradients' if backward else 'values'} differ.{_stays(case)}"
    draws = bool(_RANDOM.search((delta.culprit and delta.culprit.op) or kind.lower()))
    if case.source.hidden and not delta.size.non_finite:
        why = f"Given equal inputs its values differ by {magnitude(delta.error)}; float64 does not reach this line."
        return f"{kind} takes a branch that depends on the dtype", why, "Check what the branch does for this dtype."
    if delta.size.non_finite and (case.source.hidden or not case.padded):
        why = "Given equal inputs, one side has NaN or infinity where the other has a number."
        return f"{kind} gives NaN or infinity on one side only", why, "If it overflows, run it in a wider dtype."
    if case.recomputed:
        advice = "Draw from torch's global generator, with `preserve_rng_state=True`, or draw outside the checkpoint."
        why = "During backward it is run again on equal inputs, and gives other values than it did in forward."
        advice = advice if draws else "Keep what changes from call to call outside the checkpoint."
        return f"{kind} {'draws anew' if draws else 'gives other values'} when it is recomputed", why, advice
    if case.resumed:
        advice = _SAVE.format("what it keeps outside its `state_dict`, such as a counter or a generator", "restore it")
        return f"{kind} does not go on where it left off", why, advice
    if case.strangers:
        advice = "Give the weights the names and shapes of the first model's."
        return f"{kind} has weights that found no namesake: {listing(case.strangers, 3)}", why, advice
    when = "without the padding" if case.padded else _WHEN.get(key, "in the variant")
    headline = f"{kind} computes {'another gradient' if backward else 'something else'} {when}"
    if delta.point.edge is Edge.INPUT and not backward:
        headline = f"{kind} gives {case.at} other values {when}"
    return headline, why, _advice(case, draws)


def _advice(case: Case, draws: bool) -> str:
    traits, key = case.traits, case.variant.key
    kind, training = (traits.kind, traits.training) if traits else ("", False)
    if traits and case.other and traits.training != case.other.training:
        return "Put both sides in the same mode, with `.eval()` or `.train()`."
    if draws:
        return "It draws random numbers." + (" For inference, call `model.eval()`." if training else "")
    if "BatchNorm" in kind and key not in ("model", "compile"):
        return "It normalises by the statistics of the batch." + " For inference, call `model.eval()`." * training
    if key == "batch" and traits and traits.time_first:
        return "It takes axis 0 for time. Build it with `batch_first=True`; or, if time is first, use `batch=1`."
    if case.padded and case.delta.point.edge is Edge.INPUT and not case.delta.epsilon:
        return "If these are positions, count them from the mask: `position_ids=(mask.cumsum(-1) - 1).clamp(min=0)`."
    if case.padded:
        return "Use the mask here, so that padding is not counted, and check that no axis mixes the samples."
    if key == "batch":
        return "Check the axis of each reduction here: none may run over the batch."
    if key == "compile":
        return "Look for a branch on `is_compiling()`. `torch.compiler.disable` on its `forward` keeps it eager."
    return "Compare its formula and constants on the two sides."


def _stays(case: Case) -> str:
    error = magnitude(case.delta.error)
    if case.judged is Judged.FLOAT64:
        return f" In float64 the difference stays (relative error {error})."
    return f" A relative error of {error} is more than rounding." if case.judged is Judged.PRECISION else ""


def _notes(case: Case) -> list[str]:
    delta, notes = case.delta, []
    first, second = (case.other, case.traits)[:: -1 if case.swapped else 1]
    if first and second and (first.kind, first.settings) != (second.kind, second.settings):
        forms = [f"`{each.kind}({each.settings})`" for each in (first, second)]
        notes.append(f"the first side has {forms[0]}, and the variant {forms[1]}")
    if second and second.training and (not first or not first.training or case.variant.key == "batch"):
        notes += ["it is in training mode"] if second.built_in else []
    if delta.factor and case.variant.key != "batch":
        notes.append(
            f"the variant's is {1 / delta.factor if case.swapped else delta.factor:.6g} times the first side's"
        )
    if delta.culprit and not delta.culprit.sure:
        lines = [f"line {frame.line}" for frame in delta.culprit.others]
        rest = f"; it may instead be at {listing(lines, 5)}, which differ from the other side's too" if lines else ""
        notes.append(f"this is the first line whose values the other side does not have{rest}")
    if delta.owner is None and delta.point.edge is Edge.INPUT and case.generators:
        notes.append(f"{listing(case.generators)} is in another state too, which is the cause if the data come from it")
    if delta.point.edge is Edge.GENERATOR and any(each.point.edge is Edge.INPUT for each in case.source.effects):
        notes.append("the data of that step differ too, and those of no later step once the generator is made equal")
    return notes
