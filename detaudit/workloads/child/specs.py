"""Reads a spec and fills in its defaults.

The auditor has validated the spec, and sends it as plain dicts and lists, since this process does not load pydantic.
"""

from collections.abc import Mapping
from typing import Any

_ITERATIVE_STEPS = 10


def stated(section: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the keys that the user gave in one section of a spec. The others arrive as None."""
    if not section:
        return {}
    return {key: value for key, value in section.items() if value is not None}


def seed_of(spec: Mapping[str, Any]) -> int:
    seed: int = spec.get("seed", 0)
    return seed


def attack_method(attack: Mapping[str, Any] | None) -> str:
    return str(stated(attack).get("method", "pgd"))


def loop_of(spec: Mapping[str, Any], has_step: bool) -> str:
    """Return the name of the loop: the one in the spec, or else the one that its other keys imply."""
    if spec.get("loop"):
        return str(spec["loop"])
    if spec.get("attack"):
        return "attack"
    if spec.get("optimizer"):
        return "train"
    return "step" if has_step else "backward"


def steps_of(spec: Mapping[str, Any], loop: str) -> int:
    if spec.get("steps"):
        return int(spec["steps"])
    is_iterative_attack = loop == "attack" and attack_method(spec.get("attack")) != "fgsm"
    if loop == "train" or is_iterative_attack:
        return _ITERATIVE_STEPS
    return 1
