"""The rules for which keys go together. A key that would be ignored is a mistake."""

from collections.abc import Iterator, Mapping
from typing import Any

from detaudit.spec.document import Location
from detaudit.spec.inputs import Input, memory_limit
from detaudit.spec.model import Spec
from detaudit.spec.sections import AttackSettings, Optimizer

# A conflict is the location of a value, and what is wrong with it.
Conflict = tuple[Location, str]

_MODEL_ONLY = (
    "loop", "device", "seed", "init_args", "init_kwargs", "weights", "mode", "inputs", "keyword_inputs", "targets",
    "loss", "optimizer", "autocast", "attack", "flags", "fresh",
)  # fmt: skip
# These keys do not go with `vary`.
_ONE_SIDE_ONLY = ("fix", "quick", "forecast", "depth")
# This gives the loops that use each key.
_LOOPS_OF = {
    "attack": ("attack",),
    "optimizer": ("train",),
    "loss": ("backward", "train", "attack"),
    "targets": ("backward", "train", "attack"),
    "autocast": ("forward", "backward", "train", "attack"),
}
# This gives the optimizers that take each setting.
_OPTIMIZERS_OF = {
    "momentum": ("sgd", "rmsprop"),
    "betas": ("adam", "adamw"),
    "eps": ("adam", "adamw", "rmsprop"),
    "fused": ("sgd", "adam", "adamw"),
}


def misfits(keys: Mapping[str, Any]) -> dict[str, str]:
    """Return the keys that have no meaning in the audit that they describe, each with the reason."""
    reasons = {key: misfit(key, keys) for key in keys}
    return {key: reason for key, reason in reasons.items() if reason}


def misfit(key: str, keys: Mapping[str, Any]) -> str | None:
    """Return why `key` has no meaning in the audit that `keys` describe, or None if it has one."""
    if keys.get("vary") and key in _ONE_SIDE_ONLY:
        is_default = keys[key] in (None, False, "auto")
        if not is_default:
            return "is for an audit of one setup, and does not go with `vary`"
    if "script" in keys:
        return "applies to a model, not to a script" if key in _MODEL_ONLY else None
    if key == "step_on":
        return "applies to a script, not to a model"
    loop = keys.get("loop", "backward")
    # A loop that was invalid is None, and is reported on its own.
    if loop is None or key not in _LOOPS_OF:
        return None
    if loop in _LOOPS_OF[key]:
        return None
    return f"is not used by the `{loop}` loop; it needs {_choice_of_loops(_LOOPS_OF[key])}"


def _choice_of_loops(loops: tuple[str, ...]) -> str:
    """Write the loops as in "`loop: backward`, `train` or `attack`"."""
    first, *others = loops
    words = [f"`loop: {first}`", *(f"`{loop}`" for loop in others)]
    if not others:
        return words[0]
    return f"{', '.join(words[:-1])} or {words[-1]}"


def conflicts(spec: Spec) -> Iterator[Conflict]:
    """Yield each value that is valid alone, but not together with the others."""
    if spec.quick and spec.fix:
        yield ("quick",), "a remedy needs every origin, and this stops at the first; leave out one of `quick` and `fix`"
    if spec.attack:
        yield from _attack_conflicts(spec.attack, spec)
    if spec.optimizer:
        yield from _optimizer_conflicts(spec.optimizer)
    if spec.flags and spec.flags.warn_only is not None and not spec.flags.deterministic_algorithms:
        yield ("flags", "warn_only"), "has no effect without `deterministic_algorithms: true`"
    if spec.targets is not None:
        yield from _target_conflicts(spec.targets, spec)
    yield from _memory_conflicts(spec)


def _attack_conflicts(attack: AttackSettings, spec: Spec) -> Iterator[Conflict]:
    if attack.method == "fgsm" and (spec.steps or 1) > 1:
        yield ("steps",), "fgsm takes one step; `method: bim` repeats it"
    if attack.method == "fgsm" and attack.step_size is not None:
        yield ("attack", "step_size"), "fgsm takes one step of size `eps`; remove this, or use `method: bim`"
    if attack.method != "mim" and attack.decay is not None:
        yield ("attack", "decay"), f"only mim has momentum, and the method is {attack.method}"
    if attack.targeted and spec.targets is None:
        yield ("attack", "targeted"), "a targeted attack needs `targets`"


def _optimizer_conflicts(optimizer: Optimizer) -> Iterator[Conflict]:
    for key, names in _OPTIMIZERS_OF.items():
        if getattr(optimizer, key) is not None and optimizer.name not in names:
            yield ("optimizer", key), f"{optimizer.name} does not take it; it belongs to {', '.join(names)}"


def _target_conflicts(targets: Input, spec: Spec) -> Iterator[Conflict]:
    if spec.loss and spec.loss.name == "model":
        yield ("targets",), "`loss: model` takes no targets; give the model its labels as inputs"
    for tensor in targets.generated():
        is_random = tensor.init in (None, "randint", "uniform") and tensor.fill is None
        holds_labels = tensor.is_integer and tensor.dtype != "bool"
        if is_random and holds_labels and tensor.high is None:
            yield ("targets",), "random labels need `high`, the number of classes"


def _memory_conflicts(spec: Spec) -> Iterator[Conflict]:
    """Yield a conflict at the largest key if the generated tensors do not fit in memory together."""
    keyword_inputs = spec.keyword_inputs or {}
    sizes = {
        "inputs": sum(item.size_in_bytes for item in spec.inputs or ()),
        "keyword_inputs": sum(item.size_in_bytes for item in keyword_inputs.values()),
    }
    if spec.targets is not None:
        sizes["targets"] = spec.targets.size_in_bytes
    total = sum(sizes.values())
    if not total:
        return
    limit = memory_limit()
    if limit and total > limit:
        largest = max(sizes, key=lambda key: sizes[key])
        message = f"too large: the tensors need {total / 2**30:,.1f} GiB, and this machine has {limit / 2**30:,.1f} GiB"
        yield (largest,), message
