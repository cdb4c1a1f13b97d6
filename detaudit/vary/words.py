"""The headline, explanation and advice of each finding between two sides."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from detaudit.causes.pattern import Words
from detaudit.report.phrases import listing, magnitude
from detaudit.terms import Fix, Phase, Role
from detaudit.trace.sides import Delta, ModuleTraits, PointKind, Variant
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
_ROLES = {Role.READ: "a value that the program reads", Role.SAVED: "what is saved", Role.RETURNED: "the returned value"}
_USE_EVAL = "For inference, call `model.eval()`."
# This is a headline, an explanation and advice.
_Text = tuple[str, str, str]


@dataclass(frozen=True, kw_only=True)
class Case:
    """The facts about one origin from which its words are chosen."""

    delta: Delta
    source: DeltaSource
    variant: Variant
    judged: Judged | None
    resumed: bool
    recomputed: bool
    # `traits` describes the module on the side that compared, and `saved_traits` on the side that saved its values.
    traits: ModuleTraits | None
    saved_traits: ModuleTraits | None
    # This names the module whose input or output differs.
    at: str
    # The module differs only for samples whose padding was removed.
    padded: bool
    # It is the variant that saved its values.
    swapped: bool
    # These weights of the module have no counterpart in the other model.
    unmatched_weights: tuple[str, ...]
    # These generators differ between the sides.
    generators: tuple[str, ...]

    @property
    def side(self) -> str:
        return "the resumed run" if self.resumed else "the variant"

    @property
    def names(self) -> str:
        """The values that differ at the same point."""
        return listing([f"`{delta.name}`" for delta in self.source.deltas if delta.point == self.delta.point], 3)

    @property
    def kind(self) -> str:
        """The module's class, as a headline names it."""
        return f"`{self.traits.kind}`" if self.traits else "this module"

    @property
    def draws(self) -> bool:
        """Whether the op, or else the module, is one that draws random numbers."""
        culprit = self.delta.culprit
        if culprit and culprit.op:
            return bool(_RANDOM.search(culprit.op))
        return bool(_RANDOM.search(self.kind.lower()))

    @property
    def at_step(self) -> str:
        return f"at step {self.delta.point.step:,}"


def rounding_words(case: Case) -> Words:
    if case.delta.phase is Phase.OPTIMIZER:
        subject = "the optimizer"
    elif case.delta.owner is None:
        subject = "the code outside the model"
    else:
        subject = case.kind
    if case.judged is Judged.FLOAT64:
        why = "Given equal inputs its values differ, and in float64 the difference goes away."
    else:
        why = "Given equal inputs its values differ, by no more than the dtype's precision allows."
    return Words(f"{subject} rounds differently", why, Fix(summary="Accept it with `--allow rounding`."))


def words_of(case: Case) -> Words:
    """Return the words for an origin that is more than rounding."""
    headline, why, advice = _text(case)
    return Words(headline, why, Fix(summary=advice), tuple(_notes(case)))


def _text(case: Case) -> _Text:
    delta = case.delta
    match delta.point.kind:
        case PointKind.GENERATOR:
            return _of_generator(case)
        case PointKind.SETTING:
            return _of_optimizer_setting(case)
        case PointKind.OPTIMIZER_STATE:
            return _of_optimizer_state(case)
        case PointKind.STATE:
            return _of_model_state(case)
    if delta.owner is not None:
        return _of_module(case)
    if delta.role is not None:
        return _of_result(case, delta.role)
    if delta.phase is Phase.BACKWARD:
        return _of_loss(case)
    return _of_data(case)


def _of_generator(case: Case) -> _Text:
    generator = case.delta.name
    why = f"It is in another state {case.at_step} than on the first side, so other numbers are drawn from there on."
    if not case.resumed:
        return f"{case.side} draws differently from {generator}", why, "Give the added draws a generator of their own."
    read, write = _GENERATORS.get(generator, _OF_OTHER_GPUS)
    advice = _SAVE.format(read, f"call {write} last, once nothing else will draw before the next step")
    return f"{case.side} does not continue {generator}", why, advice


def _of_optimizer_setting(case: Case) -> _Text:
    delta = case.delta
    headline = f"the optimizer's `{delta.name}` differs in {case.side}, from step {delta.point.step:,}"
    why = "The schedule or the setting is another one."
    if delta.values:
        first, variant = reversed(delta.values) if case.swapped else delta.values
        why += f" It is {variant:.6g}, where the first side has {first:.6g}."
    if case.resumed:
        return headline, why, _SAVE.format("the scheduler's `state_dict()`", "load it after the optimizer's")
    return headline, why, "Give both sides the same setting and schedule."


def _of_optimizer_state(case: Case) -> _Text:
    keys = dict.fromkeys(f"`{delta.name.partition(' of ')[0]}`" for delta in case.source.deltas)
    verb = "lacks" if case.delta.missing else "has other values for"
    why = f"The update {case.at_step} starts from other state than on the first side."
    advice = _SAVE.format("`optimizer.state_dict()`", "load it with `optimizer.load_state_dict`")
    return f"{case.side} {verb} the optimizer's {listing(list(keys), 4)}", why, advice


def _of_model_state(case: Case) -> _Text:
    why = f"Before the model is called {case.at_step}, {case.side} holds other values than the first side."
    if case.resumed:
        advice = _SAVE.format("it", "load it") + " A buffer with `persistent=False` is in no `state_dict`."
        return f"{case.names} is not restored", why, advice
    return f"{case.names} differs before it is used", why, "Look at the code that makes or updates it."


def _of_result(case: Case, role: Role) -> _Text:
    """Return the text for a result that begins to differ outside any module."""
    if role is Role.PARAMETER:
        why = f"Given equal gradients and settings, {case.names} come out differently.{_stays(case)}"
        return "the optimizer makes another update", why, "Compare the optimizers and their arguments."
    if role is Role.GRADIENT:
        why = f"The gradients of {case.names} differ.{_stays(case)}"
        advice = "Look at how the loss is weighted, at terms that use the parameters, and at clipping or scaling."
        return "the gradients that reach the update differ", why, advice
    why = f"Every value that came out of a model, and every parameter, was made equal before it.{_stays(case)}"
    advice = "Follow the value back from this line."
    if case.resumed:
        advice += " Save any running sum or average."
    subject = _ROLES.get(role, f"the {role}")
    return f"{subject} differs", why, advice


def _of_loss(case: Case) -> _Text:
    headline = f"the loss sends another gradient into {case.at}"
    why = f"The model's outputs were equal, so the loss, its weight or its labels differ.{_stays(case)}"
    if case.resumed:
        return headline, why, "Check the labels."
    advice = (
        "Where a step is made of pieces, sum each piece's losses and divide by the count of the whole step. "
        "A mean of means weighs small pieces too much."
    )
    return headline, why, advice


def _of_data(case: Case) -> _Text:
    headline = f"{case.side} gives {case.at} other data"
    why = f"Its inputs differ {case.at_step}, before it has computed anything."
    if not case.resumed:
        return headline, why, "Compare the code that loads or prepares this input."
    advice = _SAVE.format("the place in the data and the state of what shuffles or augments it", "go on from there")
    return headline, why, advice


def _of_module(case: Case) -> _Text:
    """Return the text for a difference in a module's own code."""
    delta = case.delta
    kind = case.kind
    if case.source.hidden and not delta.size.non_finite:
        why = f"Given equal inputs its values differ by {magnitude(delta.error)}; float64 does not reach this line."
        return f"{kind} takes a branch that depends on the dtype", why, "Check what the branch does for this dtype."
    if delta.size.non_finite and (case.source.hidden or not case.padded):
        why = "Given equal inputs, one side has NaN or infinity where the other has a number."
        return f"{kind} gives NaN or infinity on one side only", why, "If it overflows, run it in a wider dtype."
    if case.recomputed:
        return _of_recomputation(case)

    values = "gradients" if delta.phase is Phase.BACKWARD else "values"
    why = f"Given equal inputs, its {values} differ.{_stays(case)}"
    if case.resumed:
        advice = _SAVE.format("what it keeps outside its `state_dict`, such as a counter or a generator", "restore it")
        return f"{kind} does not go on where it left off", why, advice
    if case.unmatched_weights:
        advice = "Give the weights the names and shapes of the first model's."
        return f"{kind} has weights that found no namesake: {listing(case.unmatched_weights, 3)}", why, advice
    when = "without the padding" if case.padded else _WHEN.get(case.variant.key, "in the variant")
    if delta.phase is Phase.BACKWARD:
        action = "computes another gradient"
    elif delta.point.kind is PointKind.INPUT:
        action = f"gives {case.at} other values"
    else:
        action = "computes something else"
    return f"{kind} {action} {when}", why, _advice_for_module(case)


def _of_recomputation(case: Case) -> _Text:
    why = "During backward it is run again on equal inputs, and gives other values than it did in forward."
    if case.draws:
        advice = "Draw from torch's global generator, with `preserve_rng_state=True`, or draw outside the checkpoint."
        return f"{case.kind} draws anew when it is recomputed", why, advice
    advice = "Keep what changes from call to call outside the checkpoint."
    return f"{case.kind} gives other values when it is recomputed", why, advice


def _advice_for_module(case: Case) -> str:
    traits = case.traits
    key = case.variant.key
    if traits and case.saved_traits and traits.training != case.saved_traits.training:
        return "Put both sides in the same mode, with `.eval()` or `.train()`."
    use_eval = f" {_USE_EVAL}" if traits and traits.training else ""
    if case.draws:
        return f"It draws random numbers.{use_eval}"
    if "BatchNorm" in case.kind and key not in ("model", "compile"):
        return f"It normalises by the statistics of the batch.{use_eval}"
    if key == "batch" and traits and traits.time_first:
        return "It takes axis 0 for time. Build it with `batch_first=True`; or, if time is first, use `batch=1`."
    passes_on_integers = case.delta.point.kind is PointKind.INPUT and not case.delta.epsilon
    if case.padded and passes_on_integers:
        return "If these are positions, count them from the mask: `position_ids=(mask.cumsum(-1) - 1).clamp(min=0)`."
    if case.padded:
        return "Use the mask here, so that padding is not counted, and check that no axis mixes the samples."
    if key == "batch":
        return "Check the axis of each reduction here: none may run over the batch."
    if key == "compile":
        return "Look for a branch on `is_compiling()`. `torch.compiler.disable` on its `forward` keeps it eager."
    return "Compare its formula and constants on the two sides."


def _stays(case: Case) -> str:
    """Return a sentence, after a space, on why the difference is no rounding. It is empty if that was not judged."""
    error = magnitude(case.delta.error)
    if case.judged is Judged.FLOAT64:
        return f" In float64 the difference stays (relative error {error})."
    if case.judged is Judged.PRECISION:
        return f" A relative error of {error} is more than rounding."
    return ""


def _notes(case: Case) -> Iterator[str]:
    delta = case.delta
    yield from _notes_on_traits(case)
    if delta.factor and case.variant.key != "batch":
        factor = 1 / delta.factor if case.swapped else delta.factor
        yield f"the variant's is {factor:.6g} times the first side's"
    if delta.culprit and not delta.culprit.sure:
        note = "this is the first line whose values the other side does not have"
        if lines := [f"line {frame.line}" for frame in delta.culprit.others]:
            note += f"; it may instead be at {listing(lines, 5)}, which differ from the other side's too"
        yield note
    if delta.owner is None and delta.point.kind is PointKind.INPUT and case.generators:
        yield f"{listing(case.generators)} is in another state too, which is the cause if the data come from it"
    if delta.point.kind is PointKind.GENERATOR and any(
        effect.point.kind is PointKind.INPUT for effect in case.source.effects
    ):
        yield "the data of that step differ too, and those of no later step once the generator is made equal"


def _notes_on_traits(case: Case) -> Iterator[str]:
    first = case.traits if case.swapped else case.saved_traits
    variant = case.saved_traits if case.swapped else case.traits
    if variant is None:
        return
    if first and _as_built(first) != _as_built(variant):
        yield f"the first side has {_as_built(first)}, and the variant {_as_built(variant)}"
    # That both sides train is worth a note only where samples are run alone, which is for inference.
    does_first_train = first is not None and first.training
    is_worth_a_note = not does_first_train or case.variant.key == "batch"
    if variant.training and variant.built_in and is_worth_a_note:
        yield "it is in training mode"


def _as_built(traits: ModuleTraits) -> str:
    return f"`{traits.kind}({traits.settings})`"
