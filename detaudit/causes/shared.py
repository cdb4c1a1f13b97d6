"""The hold, the words and the edit for a generator that another thread draws from at a line of its own."""

import ast

from detaudit.causes.advice import with_keyword
from detaudit.causes.origin import Origin
from detaudit.causes.pattern import Sighting, Words, op_name
from detaudit.terms import Edit, Fix
from detaudit.trace.plan import Hold, HoldKind
from detaudit.trace.sites import Site, in_pool
from detaudit.trace.statements import Statements

_PRIVATE_GENERATORS = {
    "random": "random.Random(0)",
    "numpy": "numpy.random.RandomState(0)",
    "torch": "torch.Generator().manual_seed(0)",
}


def draws_at_own_line(origin: Origin) -> bool:
    """Return whether two threads draw at different lines, and neither runs a pool's task.

    The tasks of a pool may take turns at any line.
    """
    draw = origin.site
    other_draw = origin.counterpart
    if other_draw is None or other_draw.where == draw.where:
        return False
    if in_pool(draw.stack) or in_pool(other_draw.stack):
        return False
    return draw.pooled or other_draw.pooled


def hold(origin: Origin) -> list[Hold]:
    """Hold the draws on each line that another thread runs."""
    return [Hold(HoldKind.DRAWS, draw.place) for draw in _draws_in_threads(origin)]


def words(sighting: Sighting) -> Words:
    return Words(
        f"`{sighting.op}` draws from a generator that another thread also draws from",
        "Which numbers this line gets depends on how many the other thread has taken, however it is seeded.",
        private_generator(sighting.origin),
    )


def private_generator(origin: Origin) -> Fix:
    """Return the fix that gives each of the other threads a generator of its own."""
    edits = []
    for number, draw in enumerate(_draws_in_threads(origin), start=1):
        name = f"rng_{number}"
        edits.append(_creating_edit(draw, name))
        edits.append(_using_edit(draw, name))
    return Fix(summary="Give the other thread a private generator.", edits=tuple(edits))


def _draws_in_threads(origin: Origin) -> list[Site]:
    return [draw for draw in (origin.site, origin.counterpart) if draw and draw.pooled]


def _family(draw: Site) -> str:
    """Return the library that the draw is from. Only torch's random ops have `random` set."""
    if draw.random:
        return "torch"
    return draw.op.partition(".")[0]


def _creating_edit(draw: Site, name: str) -> Edit:
    """Return the edit that makes a private generator called `name`."""
    family = _family(draw)
    file = draw.where.rpartition(":")[0]
    return Edit(where=f"at the top of {file}", code=f"import {family}\n{name} = {_PRIVATE_GENERATORS[family]}")


def _using_edit(draw: Site, name: str) -> Edit:
    """Return the edit that has the draw use the generator called `name`."""
    in_words = Edit(where=f"as the generator of the draw at {draw.where}", code=name)
    if draw.frame is None:
        return in_words
    statements = Statements(draw.frame.file)
    for call in statements.calls(line=draw.frame.line):
        function = ast.unparse(call.func)
        owner, _, method = function.rpartition(".")
        if _family(draw) == "torch":
            # Functions such as `rand_like` take no `generator=`.
            if method == op_name(draw.op) and not method.endswith("_like"):
                old_code = statements.spelling(call)
                new_code = with_keyword(call, old_code, "generator", name)
                return Edit(where=f"in place of `{old_code}` at {draw.where}", code=new_code)
        elif owner.rpartition(".")[2] == "random":
            return Edit(where=f"in place of `{function}` at {draw.where}", code=f"{name}.{method}")
    return in_words
