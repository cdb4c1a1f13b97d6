"""The hold, the words and the edit for a generator that another thread draws from at a line of its own."""

import ast

from detaudit.causes.advice import with_keyword
from detaudit.causes.code import SourceFile
from detaudit.causes.origin import Origin
from detaudit.causes.pattern import Sighting, Words
from detaudit.terms import Edit, Fix
from detaudit.trace.plan import Hold, HoldKind
from detaudit.trace.sites import Site, in_pool

_PRIVATE = {"random": "random.Random(0)", "numpy": "numpy.random.RandomState(0)", "torch": "torch.Generator()"}
_SUMMARY = "Give the other thread a private generator."


def is_apart(origin: Origin) -> bool:
    """Return whether two threads draw at different lines, and neither runs a pool's task.

    The tasks of a pool may take turns at any line.
    """
    other = origin.counterpart
    if other is None or other.where == origin.site.where:
        return False
    return any(site.pooled for site in (origin.site, other)) and not any(in_pool(s.stack) for s in (origin.site, other))


def hold(origin: Origin) -> list[Hold]:
    """Hold the draws on each line that another thread runs."""
    return [Hold(HoldKind.DRAWS, site.place) for site in _in_threads(origin)]


def words(seen: Sighting) -> Words:
    return Words(
        f"`{seen.op}` draws from a generator that another thread also draws from",
        "Which numbers this line gets depends on how many the other thread has taken, however it is seeded.",
        private_generator(seen.origin),
    )


def private_generator(origin: Origin) -> Fix:
    edits = [edit for number, site in enumerate(_in_threads(origin), 1) for edit in _edits(site, f"rng_{number}")]
    return Fix(summary=_SUMMARY, edits=tuple(edits))


def _in_threads(origin: Origin) -> list[Site]:
    return [site for site in (origin.site, origin.counterpart) if site and site.pooled]


def _edits(draw: Site, name: str) -> list[Edit]:
    """Return the edits that make a private generator called `name`, and have this draw use it."""
    # `draw.random` is true for a random op of torch's, and false for a draw from NumPy or `random`.
    family = "torch" if draw.random else draw.op.partition(".")[0]
    made = f"import {family}\n{name} = {_PRIVATE[family]}{'.manual_seed(0)' * draw.random}"
    top = Edit(where=f"at the top of {draw.where.rpartition(':')[0]}", code=made)
    source = SourceFile(draw.frame.file) if draw.frame else None
    for call in source.calls(None, draw.frame.line) if source and draw.frame else ():
        function, text = ast.unparse(call.func), source.spelling(call) if source else ""
        owner, _, method = function.rpartition(".")
        if draw.random and method == draw.op.removeprefix("aten.") and not method.endswith("_like"):
            code = with_keyword(call, text, "generator", name)
            return [top, Edit(where=f"in place of `{text}` at {draw.where}", code=code)]
        if not draw.random and owner.rpartition(".")[2] == "random":
            return [top, Edit(where=f"in place of `{function}` at {draw.where}", code=f"{name}.{method}")]
    return [top, Edit(where=f"as the generator of the draw at {draw.where}", code=name)]
