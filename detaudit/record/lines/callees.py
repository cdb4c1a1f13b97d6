"""Inspects a function that returned a differing value, for the advice: its library, seed argument and fields."""

import ast
import inspect
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from detaudit.record.lines.digests import Digests
from detaudit.record.lines.lookup import ABSENT, attribute_of, is_code
from detaudit.record.patching import StandIn
from detaudit.terms import Frame
from detaudit.trace.statements import Statements

SEED_ARGUMENTS = ("seed", "rng", "random_state", "generator", "random_seed")


def seed_argument(parameters: Iterable[str]) -> str:
    """Return the first of these parameters that takes a seed, or "" if none does."""
    return next((name for name in parameters if name in SEED_ARGUMENTS), "")


def unused_seed_argument(callee: Any, positional_count: int, keywords: Collection[str]) -> str:
    """Return the parameter through which a call could have been seeded, if the call passed no seed."""
    try:
        parameters = list(inspect.signature(callee).parameters)
    except (TypeError, ValueError):
        return ""
    passed = [*parameters[:positional_count], *keywords]
    if seed_argument(passed):
        return ""
    return seed_argument(parameters)


def library_of(callee: Any) -> str:
    """Return the package whose code a call runs. A function that a library has compiled belongs to that library."""
    if is_code(callee) or type(callee) is StandIn:
        module = getattr(callee, "__module__", None)
    else:
        module = type(callee).__module__
    if not module:
        # A built-in method names no module, but its object's class does.
        module = type(getattr(callee, "__self__", None)).__module__
    return str(module).partition(".")[0]


def library_behind(callee: Any, digests: Digests) -> str:
    """Like `library_of`, but a class of the user's counts as the library of the class that it derives from."""
    kind = callee if issubclass(type(callee), type) else type(callee)
    if not digests.is_users(kind):
        return library_of(callee)
    return library_of(next(base for base in kind.__mro__ if not digests.is_users(base)))


def differing_defaults(callee: Any, one: object, other: object, digests: Digests) -> Iterator[Frame]:
    """Yield the lines where a class of the user's gives defaults to the fields in which two of its objects differ.

    A generated constructor, such as a dataclass's, has no lines of its own. Each frame's function is the field's name.
    """
    if type(one) is not callee:
        return
    for kind in filter(digests.is_users, callee.__mro__):
        for default in _defaults_of(kind):
            values = [attribute_of(made, default.function) for made in (one, other)]
            fingerprints = {digests.of(value).fingerprint for value in values if value is not ABSENT}
            if len(fingerprints) > 1:
                yield default


def _defaults_of(kind: type) -> Iterator[Frame]:
    """Yield the lines that give a class's fields their defaults, if its file has only one class of that name."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if not file:
        return
    statements = Statements(os.path.abspath(file))
    classes = [node for node in ast.walk(statements.tree) if isinstance(node, ast.ClassDef)]
    definitions = [node for node in classes if node.name == kind.__name__]
    if len(definitions) != 1:
        return
    for node in definitions[0].body:
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and node.value:
            yield statements.frame(node.lineno, function=node.target.id)
