"""The edits that the table of causes offers. They use the user's own spelling, so that they can be pasted."""

import ast

from detaudit.causes import advice
from detaudit.causes.advice import Advice
from detaudit.causes.origin import Origin
from detaudit.causes.pattern import Sighting
from detaudit.causes.seedings import generator_at, varying_seeding
from detaudit.causes.wording import SEED_CALLS
from detaudit.files import shown_path
from detaudit.terms import Edit, Fix, Frame
from detaudit.trace.sites import FORK, Seeded, Seeding, Site, user_frame
from detaudit.trace.statements import Expression, Statements

# The recorder gives one name to each kind of seeding. These are the names by which the source may call it.
_NAMES_IN_SOURCE = {
    "numpy.random.RandomState": ("RandomState", "seed"),
    "numpy.random.SeedSequence": ("SeedSequence", "PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"),
    "random.Random": ("Random", "seed"),
}
_IN_FORKED_CHILD = "at the start of the function that each forked process runs"
_WITH_ZEROS = {"empty": "zeros", "empty_like": "zeros_like", "new_empty": "new_zeros"}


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
    draw = origin.first_draw
    # Without a seeding, the origin could not have been held.
    assert draw and draw.seeding
    return Fix(summary="Seed the generator.", edits=_seed_edits(draw, draw.seeding))


def zero(origin: Origin) -> Fix:
    """Return the fix that allocates the origin's memory as zeros."""
    edits = _allocations_as_zeros(origin.site)
    if not edits:
        where = f"right after the tensor is allocated {_at(origin.site.frame)}, with its name for `tensor`"
        edits = (Edit(where=where, code="torch.nn.init.zeros_(tensor)"),)
    return Fix(summary="Start the memory at zero.", edits=edits)


def keep_order(origin: Origin) -> Fix:
    """Return the fix that has a DataLoader hand out its batches in order."""
    edit = Edit(where=f"in the DataLoader at {origin.site.where}", code="in_order=True")
    return Fix(summary="Have the loader keep its order.", edits=(edit,))


def seed_argument(sighting: Sighting) -> Advice | None:
    """Return advice to pass a seed, if a library made the generator inside a call that takes one."""
    seeding = sighting.origin.seeding
    if seeding is None or not seeding.argument:
        return None
    frame = user_frame(seeding.stack)
    if frame is None:
        return None
    statements = Statements(frame.file)
    calls = statements.calls(names=[seeding.through], line=frame.line) or statements.calls(line=frame.line)
    if len(calls) != 1:
        return None
    return advice.seed_argument(statements.expression(calls[0]), seeding.argument)


def sort(sighting: Sighting) -> Advice | None:
    """Return advice to sort the set that the source iterates over."""
    iterated = _expression_at_fault(sighting)
    if iterated is None:
        return None
    return advice.sorting(iterated)


def zero_array(sighting: Sighting) -> Advice | None:
    """Return advice to replace `numpy.empty` or its like with `zeros`."""
    allocation = _expression_at_fault(sighting)
    # A bare `empty` is left alone, since `zeros` may not be imported beside it.
    if allocation is None or ".empty" not in allocation.code.partition("(")[0]:
        return None
    return advice.replacing("Start the array at zero.", allocation, allocation.code.replace(".empty", ".zeros", 1))


def at_source(sighting: Sighting) -> Advice | None:
    """Return the advice for the line where a value from Python begins to differ."""
    if sighting.source is None:
        return None
    return sighting.source.advice


def _expression_at_fault(sighting: Sighting) -> Expression | None:
    if sighting.source is None:
        return None
    return sighting.source.expression


def _seed_edits(draw: Site, seeding: Seeding) -> tuple[Edit, ...]:
    """Return the edits that add a seeding where there was none, or give the existing one a fixed seed."""
    if seeding.how is Seeded.NEVER:
        where = _IN_FORKED_CHILD if seeding.call == FORK else advice.AT_TOP
        return (Edit(where=where, code=f"import {seeding.family}\n{SEED_CALLS[seeding.family]}"),)
    if not seeding.stack:
        return (_edit_for_unseen_seeding(draw.frame),)
    frame = seeding.stack[-1]
    if edits := _seedings_with_fixed_seed(seeding.call, frame):
        return edits
    return (Edit(where=f"as the seed of the generator made {_at(frame)}", code="0"),)


def _seedings_with_fixed_seed(recorded_name: str, frame: Frame) -> tuple[Edit, ...]:
    """Return an edit for each call on the frame's line that may be the recorded seeding, unless its seed is 0."""
    names = _NAMES_IN_SOURCE.get(recorded_name) or [recorded_name.rpartition(".")[2]]
    statements = Statements(frame.file)
    calls = statements.calls(names=names, line=frame.line)
    edits = []
    for call in calls:
        # In nested calls such as PCG64(SeedSequence()), only the innermost takes the seed.
        if any(inner in calls for inner in ast.walk(call) if inner is not call):
            continue
        function = ast.unparse(call.func)
        if recorded_name == "torch.seed":
            function = function.removesuffix("seed") + "manual_seed"
        seeded = f"{function}(0)"
        if ast.unparse(call) != seeded:
            edits.append(Edit(where=_in_place_of(statements.spelling(call), frame), code=seeded))
    return tuple(dict.fromkeys(edits))


def _edit_for_unseen_seeding(draw: Frame | None) -> Edit:
    """Return the edit for a torch.Generator. The recorder cannot see its seeding, so the source is searched."""
    drawn_from = f"the generator that is drawn from {_at(draw)}"
    without_name = Edit(where=f"on {drawn_from}, in place of its seeding", code=".manual_seed(0)")
    if draw is None:
        return without_name
    statements = Statements(draw.file)
    generator = generator_at(statements, draw.line)
    if generator is None:
        return without_name
    if call := varying_seeding(statements, draw.line):
        where = _in_place_of(call.code, call.frame)
    else:
        where = f"in place of the seeding of {drawn_from}"
    return Edit(where=where, code=f"{generator}.manual_seed(0)")


def _allocations_as_zeros(allocation: Site) -> tuple[Edit, ...]:
    """Return an edit for each `empty` on the allocation's line. There are none if a library made the allocation."""
    frame = allocation.frame
    if frame is None or frame != allocation.stack[-1]:
        return ()
    statements = Statements(frame.file)
    edits = []
    for call in statements.calls(names=_WITH_ZEROS, line=frame.line):
        code = statements.spelling(call)
        function = statements.spelling(call.func)
        owner, dot, name = function.rpartition(".")
        # A bare `empty` is left alone, since `zeros` may not be imported beside it.
        if dot and code.startswith(function):
            arguments = code.removeprefix(function)
            edits.append(Edit(where=_in_place_of(code, frame), code=f"{owner}.{_WITH_ZEROS[name]}{arguments}"))
    return tuple(dict.fromkeys(edits))


def _in_place_of(code: str, frame: Frame) -> str:
    return f"in place of `{code}` {_at(frame)}"


def _at(frame: Frame | None) -> str:
    if frame is None:
        return "where the finding points"
    return f"at {shown_path(frame.file)}:{frame.line}"
