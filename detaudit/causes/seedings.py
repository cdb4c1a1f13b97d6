"""Finds where a torch.Generator is seeded. The recorder cannot see that call, so the source is searched for it."""

import ast
import linecache
from typing import NamedTuple

from detaudit.causes.code import SourceFile
from detaudit.terms import Frame


class SeedingCall(NamedTuple):
    frame: Frame
    code: str
    has_seed: bool


def generator_at(draw: Frame) -> str | None:
    """Return the code of the `generator=` argument on the line of a draw."""
    given = (keyword for call in SourceFile(draw.file).calls(None, draw.line) for keyword in call.keywords)
    return next((ast.unparse(each.value) for each in given if each.arg == "generator"), None)


def varying_seeding(draw: Frame) -> SeedingCall | None:
    """Return the call that seeds the line's generator with no constant, if the file has exactly one such call."""
    source, generator = SourceFile(draw.file), generator_at(draw)
    seedings = source.calls(("seed", "manual_seed"))
    own = [call for call in seedings if ast.unparse(call.func).rpartition(".")[0] == generator]
    varying = [call for call in own if not _has_constant_seed(call)]
    if len(varying) != 1:
        return None
    (call,) = varying
    text = linecache.getline(draw.file, call.lineno).rstrip()
    frame = Frame(file=draw.file, line=call.lineno, source=text, user=True)
    return SeedingCall(frame, source.spelling(call), has_seed=bool(call.args))


def _has_constant_seed(call: ast.Call) -> bool:
    return bool(call.args) and isinstance(call.args[0], ast.Constant)
