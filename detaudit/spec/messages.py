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


def is_unknown_key(error: ErrorDetails) -> bool:
    return error["type"] == "extra_forbidden"


def describe(error: ErrorDetails) -> str:
    if is_unknown_key(error):
        return unknown_key(error["loc"])
    if error["type"] not in _WORDING:
        return error["msg"]
    return _WORDING[error["type"]].format(got=shown(error["input"]), **error.get("ctx", {}))


def unknown_key(location: Location) -> str:
    """Return the message for an unknown key, with a hint. The key ends `location`, which starts at an audit's keys."""
    key = str(location[-1])
    if key == "audits":
        hint = "; `audits` belongs at the top level"
    elif len(location) == 1:
        hint = _hint_for_audit(key)
    else:
        hint = _hint_for_section(key, location[0])
    return f"unknown key {shown(key)}{hint}"


def _hint_for_audit(key: str) -> str:
    known = (*KEYS, "audits")
    if _SYNONYMS.get(key) in known:
        return f"; did you mean `{_SYNONYMS[key]}`?"
    for name, section in _SECTIONS.items():
        if key in section.model_fields:
            return f"; it belongs under `{name}`"
    return suggest(key, known)


def _hint_for_section(key: str, section_name: str | int) -> str:
    # The sections that the table lacks, such as `targets`, hold inputs.
    section = _SECTIONS.get(section_name, Input)
    known = tuple(section.model_fields)
    if _SYNONYMS.get(key) in known:
        return f"; did you mean `{_SYNONYMS[key]}`?"
    if section is Input:
        return suggest(key, known) or "; a dict input goes under `mapping`"
    if key in KEYS:
        return f"; it belongs beside `{section_name}`, not under it"
    return suggest(key, known) or f"; the keys are {', '.join(known)}"
