"""Tells what the advice needs to know of a function that gave another value: its name, and how it takes a seed."""

import inspect
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from detaudit.record.lines.lookup import is_code
from detaudit.record.patching import StandIn

SEED_ARGUMENTS = ("seed", "rng", "random_state", "generator", "random_seed")


def seed_argument(parameters: Iterable[str]) -> str:
    return next((name for name in parameters if name in SEED_ARGUMENTS), "")


def unused_seed_argument(callee: Any, positional: int, keywords: Collection[str]) -> str:
    """The argument through which a call could have been seeded, if it was given none."""
    with suppress(TypeError, ValueError):
        names = list(inspect.signature(callee).parameters)
        return "" if seed_argument([*names[:positional], *keywords]) else seed_argument(names)
    return ""


def library_of(callee: Any) -> str:
    """The package whose code a call runs. A function that a library has compiled belongs to that library."""
    is_function = is_code(callee) or type(callee) is StandIn
    module = getattr(callee, "__module__", None) if is_function else type(callee).__module__
    return str(module or type(getattr(callee, "__self__", None)).__module__).partition(".")[0]
