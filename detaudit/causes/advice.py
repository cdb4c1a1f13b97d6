"""Advice in the form of an edit to the user's code. `--fix` tries the same edit that the report shows."""

import ast
from dataclasses import dataclass

from detaudit.files import shown_path
from detaudit.terms import Edit, Fix
from detaudit.trace.notes import Items, Probed
from detaudit.trace.statements import Expression

# The code must be outside that block because a spawned process skips it.
AT_TOP = "at the top of the program, outside any `if __name__` block"
_NUMBA_SEEDING = "import numba, numpy, random\nnumba.njit(lambda: (numpy.random.seed(0), random.seed(0)))()"
# Each kind of items is sorted by this code.
_SORTING = {
    Items.SORTABLE: "sorted({})",
    Items.KEYS: "dict(sorted({}.items()))",
    Items.ENTRIES: "sorted({}, key=lambda entry: entry.name)",
}


@dataclass(frozen=True)
class Advice:
    """A fix as the user is shown it, together with the same change in a form that a trial can apply."""

    fix: Fix
    # Each pair is an expression of the user's, and the code that takes its place.
    edits: tuple[tuple[Expression, str], ...] = ()
    # A trial runs this code at start-up.
    code: str = ""

    @property
    def can_be_tried(self) -> bool:
        return bool(self.edits or self.code)


FIXED_VALUE = Advice(
    Fix(summary="Put in its place a value that is the same in each run, such as a constant or a counter.")
)
IN_THREADS = Advice(
    Fix(summary="Have each task put its result at an index of its own, or sort the results afterwards.")
)
SEED_NUMBA = Advice(
    Fix(summary="Seed Numba's generator from compiled code.", edits=(Edit(where=AT_TOP, code=_NUMBA_SEEDING),)),
    code=_NUMBA_SEEDING,
)


def replacing(summary: str, old: Expression, code: str) -> Advice:
    """Return advice to replace one expression with `code`."""
    edit = Edit(where=f"in place of `{old.code}` at {shown_path(old.file)}:{old.line}", code=code)
    return Advice(Fix(summary=summary, edits=(edit,)), edits=((old, code),))


def own_seeding(library: str) -> Advice:
    """Return advice for a library's call that takes no seed."""
    summary = f"Use the seeding or the deterministic option of `{library}` itself, or make the value once and save it."
    return Advice(Fix(summary=summary))


def seed_argument(old: Expression, name: str) -> Advice:
    """Return advice to pass a fixed seed to the call `old`, as its keyword argument `name`."""
    call = old.parsed()
    assert isinstance(call, ast.Call)
    seed = "torch.Generator().manual_seed(0)" if name == "generator" else "0"
    code = with_keyword(call, old.code, name, seed)
    return replacing(f"Give `{ast.unparse(call.func)}` a fixed `{name}=`.", old, code)


def with_keyword(call: ast.Call, spelling: str, name: str, value: str) -> str:
    """Return the code of the call with this keyword argument added, or put in place of the one that it has."""
    other_keywords = [keyword for keyword in call.keywords if keyword.arg != name]
    has_keyword = len(other_keywords) < len(call.keywords)
    # A generator expression needs parentheses of its own once it is not the only argument.
    needs_parentheses = any(isinstance(argument, ast.GeneratorExp) for argument in call.args)
    if has_keyword or needs_parentheses:
        spelling = ast.unparse(ast.Call(call.func, call.args, other_keywords))
    unclosed = spelling.removesuffix(")").rstrip(" ,")
    if call.args or other_keywords:
        unclosed += ", "
    return f"{unclosed}{name}={value})"


def sorting(old: Expression, items: Items = Items.SORTABLE) -> Advice:
    """Return advice to sort the expression, in the way that suits its items."""
    code = old.code
    # Without parentheses, `.items()` would apply only to the last operand of an expression such as `a | b`.
    if items is Items.KEYS and not isinstance(old.parsed(), ast.Name | ast.Attribute | ast.Call | ast.Subscript):
        code = f"({code})"
    return replacing("Fix the order with `sorted(...)`.", old, _SORTING[items].format(code))


def order(probe: Probed, callee: str | None) -> Advice:
    """Return advice for an expression that gave the same items in another order. `callee` is what it calls."""
    old = probe.expression
    node = old.parsed()
    function = (callee or "").rpartition(".")[2]
    if function == "as_completed" and isinstance(node, ast.Call) and node.args:
        return replacing("Take the tasks in the order in which they were submitted.", old, ast.unparse(node.args[0]))
    if function == "imap_unordered":
        return replacing("Take the results in the order of the tasks.", old, old.code.replace(function, "imap", 1))
    if probe.in_place:
        return Advice(Fix(summary="Put the items in a fixed order after this call, as with `sorted(...)`."))
    if probe.items in _SORTING:
        return sorting(old, probe.items)
    if probe.is_set:
        return Advice(Fix(summary="Keep them in a list or a dict, or use `sorted(...)` with a `key=` of their own."))
    return Advice(Fix(summary="Give each item an index or a name, and put them in that order with `sorted(...)`."))
