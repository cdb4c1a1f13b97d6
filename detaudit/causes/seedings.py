"""Finds where a torch.Generator is seeded. The recorder cannot see that call, so the source is searched for it."""

import ast
from typing import NamedTuple

from detaudit.terms import Frame
from detaudit.trace.statements import Statements


class SeedingCall(NamedTuple):
    frame: Frame
    code: str
    has_seed: bool


def generator_at(statements: Statements, line: int) -> str | None:
    """Return the code of the `generator=` argument on the line of a draw."""
    for call in statements.calls(line=line):
        for keyword in call.keywords:
            if keyword.arg == "generator":
                return ast.unparse(keyword.value)
    return None


def varying_seeding(statements: Statements, line: int) -> SeedingCall | None:
    """Return the call that seeds the line's generator with no constant, if the file has exactly one such call."""
    generator = generator_at(statements, line)
    seedings = statements.calls(names=("seed", "manual_seed"))
    varying = [call for call in seedings if _receiver(call) == generator and not _has_constant_seed(call)]
    if len(varying) != 1:
        return None
    call = varying[0]
    return SeedingCall(statements.frame(call.lineno), statements.spelling(call), has_seed=bool(call.args))


def _receiver(call: ast.Call) -> str:
    """Return the code of the object whose method is called."""
    return ast.unparse(call.func).rpartition(".")[0]


def _has_constant_seed(call: ast.Call) -> bool:
    return bool(call.args) and isinstance(call.args[0], ast.Constant)
