"""The edits that the table of causes offers. They use the user's own spelling, so that they can be pasted."""

import ast

from detaudit.causes import advice
from detaudit.causes.advice import Advice
from detaudit.causes.code import SourceFile
from detaudit.causes.origin import Origin
from detaudit.causes.pattern import Sighting
from detaudit.causes.seedings import generator_at, varying_seeding
from detaudit.causes.wording import SEED_CALLS
from detaudit.files import shown_path
from detaudit.terms import Edit, Fix, Frame
from detaudit.trace.sites import FORK, Seeded, Seeding, Site, user_frame

# The recorder gives one name to each kind of seeding. These are the names by which the source may call it.
_SPELLINGS = {
    "numpy.random.RandomState": ("RandomState", "seed"),
    "numpy.random.SeedSequence": ("SeedSequence", "PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"),
    "random.Random": ("Random", "seed"),
}
_IN_CHILD = "at the start of the function that each forked process runs"
_ZEROED = {"empty": "zeros", "empty_like": "zeros_like", "new_empty": "new_zeros"}


ONE_TASK = Fix(
    summary="Run the program's own tasks one at a time.",
    edits=(
        Edit(where="for each pool of threads or processes (or join each thread as it starts)", code="max_workers=1"),
    ),
)
HASH_SEED = Fix(
    summary="Fix Python's hash seed.",
    edits=(Edit(where="in the shell, before Python starts", code="export PYTHONHASHSEED=0"),),
)
ORIGINAL_FILES = Fix(summary="Before each run, remove the files that the last one created.")


def seed(origin: Origin) -> Fix:
    """Return the fix that seeds the origin's generator."""
    # Without a seeding, the origin could not have been held.
    assert origin.first_draw and origin.first_draw.seeding
    return Fix(summary="Seed the generator.", edits=_seed_edits(origin.first_draw, origin.first_draw.seeding))


def zero(origin: Origin) -> Fix:
    """Return the fix that allocates the origin's memory as zeros."""
    return Fix(summary="Start the memory at zero.", edits=_zero_edits(origin.site))


def seed_argument(seen: Sighting) -> Advice | None:
    """Return advice to pass a seed, if a library made the generator inside a call that takes one."""
    seeding = seen.origin.first_draw.seeding if seen.origin.first_draw else None
    if not (seeding and seeding.argument and (frame := user_frame(seeding.stack))):
        return None
    source = SourceFile(frame.file)
    calls = source.calls((seeding.through,), frame.line) or source.calls(None, frame.line)
    return advice.seed_argument(source.expression(calls[0]), seeding.argument) if len(calls) == 1 else None


def sort(seen: Sighting) -> Advice | None:
    return advice.sorting(seen.source.expression) if seen.source and seen.source.expression else None


def zero_array(seen: Sighting) -> Advice | None:
    """Return advice to replace `numpy.empty` or its like with `zeros`."""
    old = seen.source.expression if seen.source else None
    # A bare `empty` is left alone, since `zeros` may not be imported beside it.
    if old is None or ".empty" not in old.code.partition("(")[0]:
        return None
    return advice.replacing("Start the array at zero.", old, old.code.replace(".empty", ".zeros", 1))


def keep_order(origin: Origin) -> Fix:
    edit = Edit(where=f"in the DataLoader at {origin.site.where}", code="in_order=True")
    return Fix(summary="Have the loader keep its order.", edits=(edit,))


def _seed_edits(draw: Site, seeding: Seeding) -> tuple[Edit, ...]:
    """Return the edits that add a seeding where there was none, or give the existing one a fixed seed."""
    if seeding.how is Seeded.NEVER:
        where = _IN_CHILD if seeding.call == FORK else advice.AT_TOP
        return (Edit(where=where, code=f"import {seeding.family}\n{SEED_CALLS[seeding.family]}"),)
    if not seeding.stack:
        return (_unseen_seeding(draw),)
    line, names = seeding.stack[-1], _SPELLINGS.get(seeding.call, (seeding.call.rpartition(".")[2],))
    source, edits = SourceFile(line.file), []
    calls = source.calls(names, line.line)
    for call in calls:
        if any(inner in calls for inner in ast.walk(call) if inner is not call):
            # In nested calls such as PCG64(SeedSequence()), only the innermost takes the seed.
            continue
        function = ast.unparse(call.func)
        if seeding.call == "torch.seed":
            function = function.removesuffix("seed") + "manual_seed"
        if ast.unparse(call) != (code := f"{function}(0)"):
            edits.append(Edit(where=_instead_of(source.spelling(call), line), code=code))
    return tuple(dict.fromkeys(edits)) or (Edit(where=f"as the seed of the generator made {_at(line)}", code="0"),)


def _unseen_seeding(draw: Site) -> Edit:
    """Return the edit for a torch.Generator. The recorder cannot see its seeding, so the source is searched."""
    if (frame := draw.frame) and (generator := generator_at(frame)):
        if call := varying_seeding(frame):
            where = _instead_of(call.code, call.frame)
        else:
            where = f"in place of the seeding of the generator that is drawn from {_at(frame)}"
        return Edit(where=where, code=f"{generator}.manual_seed(0)")
    return Edit(
        where=f"on the generator that is drawn from {_at(frame)}, in place of its seeding", code=".manual_seed(0)"
    )


def _zero_edits(allocation: Site) -> tuple[Edit, ...]:
    frame = user_frame(allocation.stack)
    edits = []
    if frame and frame == allocation.stack[-1]:
        source = SourceFile(frame.file)
        for call in source.calls(tuple(_ZEROED), frame.line):
            text, function = source.spelling(call), source.spelling(call.func)
            owner, dot, name = function.rpartition(".")
            # A bare `empty` is left alone, since `zeros` may not be imported beside it.
            if dot and text.startswith(function):
                code = f"{owner}.{_ZEROED[name]}{text.removeprefix(function)}"
                edits.append(Edit(where=_instead_of(text, frame), code=code))
    where = f"right after the tensor is allocated {_at(frame)}, with its name for `tensor`"
    return tuple(dict.fromkeys(edits)) or (Edit(where=where, code="torch.nn.init.zeros_(tensor)"),)


def _instead_of(code: str, frame: Frame) -> str:
    return f"in place of `{code}` {_at(frame)}"


def _at(frame: Frame | None) -> str:
    return f"at {shown_path(frame.file)}:{frame.line}" if frame else "where the finding points"
