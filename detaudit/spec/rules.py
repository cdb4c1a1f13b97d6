"""The rules for which keys go together. A key that would be ignored is a mistake."""

from collections.abc import Iterator, Mapping
from typing import Any

from detaudit.spec.document import Location
from detaudit.spec.inputs import memory_limit
from detaudit.spec.model import Spec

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


def misfit(key: str, keys: Mapping[str, Any]) -> str | None:
    """Return why `key` has no meaning in the audit that `keys` describe, or None if it has one."""
    if keys.get("vary") and key in _ONE_SIDE_ONLY and keys[key] not in (None, False, "auto"):
        return "is for an audit of one setup, and does not go with `vary`"
    if "script" in keys:
        return "applies to a model, not to a script" if key in _MODEL_ONLY else None
    if key == "step_on":
        return "applies to a script, not to a model"
    loop = keys.get("loop", "backward")
    if key in _LOOPS_OF and loop not in _LOOPS_OF[key] and loop is not None:
        loops = "` or `".join("`, `".join(_LOOPS_OF[key]).rsplit("`, `", 1))
        return f"is not used by the `{loop}` loop; it needs `loop: {loops}`"
    return None


def conflicts(spec: Spec) -> Iterator[tuple[Location, str]]:
    """Yield a location and a message for each value that is valid alone, but not together with the others."""
    if spec.quick and spec.fix:
        yield ("quick",), "a remedy needs every origin, and this stops at the first; leave out one of `quick` and `fix`"
    if attack := spec.attack:
        if attack.method == "fgsm" and (spec.steps or 1) > 1:
            yield ("steps",), "fgsm takes one step; `method: bim` repeats it"
        if attack.method == "fgsm" and attack.step_size is not None:
            yield ("attack", "step_size"), "fgsm takes one step of size `eps`; remove this, or use `method: bim`"
        if attack.method != "mim" and attack.decay is not None:
            yield ("attack", "decay"), f"only mim has momentum, and the method is {attack.method}"
        if attack.targeted and spec.targets is None:
            yield ("attack", "targeted"), "a targeted attack needs `targets`"
    if optimizer := spec.optimizer:
        for key, names in _OPTIMIZERS_OF.items():
            if getattr(optimizer, key) is not None and optimizer.name not in names:
                yield ("optimizer", key), f"{optimizer.name} does not take it; it belongs to {', '.join(names)}"
    if spec.flags and spec.flags.warn_only is not None and not spec.flags.deterministic_algorithms:
        yield ("flags", "warn_only"), "has no effect without `deterministic_algorithms: true`"
    if spec.targets is not None:
        if spec.loss and spec.loss.name == "model":
            yield ("targets",), "`loss: model` takes no targets; give the model its labels as inputs"
        for tensor in spec.targets.generated():
            drawn = tensor.init in (None, "randint", "uniform") and tensor.fill is None
            if tensor.is_integer and tensor.dtype != "bool" and drawn and tensor.high is None:
                yield ("targets",), "random labels need `high`, the number of classes"
    sizes = {
        "inputs": sum(item.size_in_bytes for item in spec.inputs or ()),
        "keyword_inputs": sum(item.size_in_bytes for item in (spec.keyword_inputs or {}).values()),
        "targets": spec.targets.size_in_bytes if spec.targets is not None else 0,
    }
    if (total := sum(sizes.values())) and (limit := memory_limit()) and total > limit:
        message = f"too large: the tensors need {total / 2**30:,.1f} GiB, and this machine has {limit / 2**30:,.1f} GiB"
        yield (max(sizes, key=sizes.__getitem__),), message
