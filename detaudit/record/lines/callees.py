"""Inspects a function that returned a differing value, for the advice: its library, seed argument and fields."""

import ast
import inspect
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

from detaudit.record.lines.digests import Digests
from detaudit.record.lines.lookup import is_code, look_up
from detaudit.record.patching import StandIn
from detaudit.terms import Frame
from detaudit.trace.statements import Statements

SEED_ARGUMENTS = ("seed", "rng", "random_state", "generator", "random_seed")


def seed_argument(parameters: Iterable[str]) -> str:
    return next((name for name in parameters if name in SEED_ARGUMENTS), "")


def unused_seed_argument(callee: Any, positional: int, keywords: Collection[str]) -> str:
    """Return the parameter through which a call could have been seeded, if the call passed no seed."""
    with suppress(TypeError, ValueError):
        names = list(inspect.signature(callee).parameters)
        return "" if seed_argument([*names[:positional], *keywords]) else seed_argument(names)
    return ""


def library_of(callee: Any) -> str:
    """Return the package whose code a call runs. A function that a library has compiled belongs to that library."""
    is_function = is_code(callee) or type(callee) is StandIn
    module = getattr(callee, "__module__", None) if is_function else type(callee).__module__
    return str(module or type(getattr(callee, "__self__", None)).__module__).partition(".")[0]


def library_behind(callee: Any, digests: Digests) -> str:
    """Like `library_of`, but a class of the user's counts as the library of the class that it derives from."""
    kind = callee if issubclass(type(callee), type) else type(callee)
    if not digests.is_users(kind):
        return library_of(callee)
    return library_of(next(base for base in kind.__mro__ if not digests.is_users(base)))


def differing_defaults(callee: Any, both: tuple[object, object], digests: Digests) -> Iterator[Frame]:
    """Yield the lines where a class of the user's gives defaults to the fields in which two of its objects differ.

    A generated constructor, such as a dataclass's, has no lines of its own. Each frame's function is the field's name.
    """
    for kind in filter(digests.is_users, callee.__mro__) if type(both[0]) is callee else ():
        statements = Statements(os.path.abspath(getattr(sys.modules.get(kind.__module__), "__file__", None) or ""))
        classes = [each for each in ast.walk(statements.tree) if getattr(each, "name", "") == kind.__name__]
        for node in getattr(classes[0], "body", ()) if len(classes) == 1 else ():
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and node.value:
                found = [look_up(("made", node.target.id), ({"made": each},)) for each in both]
                if len({digests.of(value).fingerprint for value, is_whole in found if is_whole}) > 1:
                    line = statements.line(node.lineno)
                    yield Frame(file=statements.file, line=node.lineno, function=node.target.id, source=line)
