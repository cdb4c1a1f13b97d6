"""Puts pydantic's validation errors in the spec's own words."""

from pydantic_core import ErrorDetails

from detaudit.spec.document import Location
from detaudit.spec.inputs import Input
from detaudit.spec.model import KEYS
from detaudit.spec.sections import Allow, AttackSettings, Flags, Loss, Optimizer, Weights
from detaudit.spec.values import Section, shown, suggest

_SECTIONS: dict[str | int, type[Section]] = {
    "attack": AttackSettings, "flags": Flags, "optimizer": Optimizer, "loss": Loss, "weights": Weights, "allow": Allow,
    "inputs": Input,
}  # fmt: skip
# These are other tools' names for the spec's keys.
_SYNONYMS = {
    "epsilon": "eps", "alpha": "step_size", "learning_rate": "lr", "kwargs": "keyword_inputs", "labels": "targets",
    "checkpoint": "weights", "repeats": "runs", "min": "low", "max": "high", "distribution": "init", "size": "shape",
    "path": "file", "args": "init_args", "dict": "mapping",
}  # fmt: skip
_WORDING = {
    "missing": "is required",
    "greater_than": "must be above {gt:.12g}, got {got}",
    "greater_than_equal": "must be at least {ge:.12g}, got {got}",
    "less_than": "must be below {lt:.12g}, got {got}",
    "less_than_equal": "must be at most {le:.12g}, got {got}",
    "tuple_type": "expected a list, got {got}",
    "dict_type": "expected a mapping, got {got}",
    "model_type": "expected a mapping, got {got}",
    "string_type": "expected text, got {got}; put it in quotes",
    "string_too_short": "is empty",
    "too_long": "may have at most {max_length} items",
    "too_short": "needs at least {min_length} item",
    "value_error": "{error}",
}


def describe(error: ErrorDetails) -> str:
    if error["type"] not in _WORDING:
        return error["msg"]
    return _WORDING[error["type"]].format(got=shown(error["input"]), **error.get("ctx", {}))


def unknown_key(location: Location) -> str:
    """Return the message for an unknown key, with a hint. The key ends `location`, which starts at an audit's keys."""
    key = str(location[-1])
    section = _SECTIONS.get(location[0], Input) if len(location) > 1 else None
    known = tuple(section.model_fields) if section else (*KEYS, "audits")
    homes = [name for name, other in _SECTIONS.items() if key in other.model_fields]
    if key == "audits":
        hint = "; `audits` belongs at the top level"
    elif _SYNONYMS.get(key) in known:
        hint = f"; did you mean `{_SYNONYMS[key]}`?"
    elif section and section is not Input and key in KEYS:
        hint = f"; it belongs beside `{location[0]}`, not under it"
    elif not section and homes:
        hint = f"; it belongs under `{homes[0]}`"
    elif not (hint := suggest(key, known)) and section:
        hint = "; a dict input goes under `mapping`" if section is Input else f"; the keys are {', '.join(known)}"
    return f"unknown key {shown(key)}{hint}"


def dotted(location: Location) -> str:
    """Write a location as in `inputs[0].dtype`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).removeprefix(".")
