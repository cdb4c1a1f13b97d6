"""Parses the Python that Inductor generated for a graph, to tell what each line does and for which op of the user's."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType

from xxhash import xxh3_64_intdigest

from detaudit.record.compiled.marks import PREFIX, Mark, UserOp, mark_in

# These match the names in a kernel's call that are not tensors: sizes, and names that carry no data.
_SIZE = re.compile(r"(s|u|ps|zuf|zf)\d+|\w*numel\w*")
_NO_DATA = re.compile(r"\w*stream\w*|(workspace|semaphores)\w*|reinterpret_tensor|math|torch|int|float|min|max")
# Inductor hands a buffer's memory on with a line such as `buf1 = buf0; del buf0  # reuse`.
_RENAME = re.compile(r"\s*(\w+) = (?:reinterpret_tensor\()?(\w+)\b.*# (reuse|alias)")


class _Unreadable(Exception):
    """The generated code is written in a way that cannot be followed."""


@dataclass(frozen=True)
class Share:
    """The outputs of a kernel that come from one op of the user's, with the inputs that they are computed from.

    Tensors are given by the names of their variables. `source` is None if no single op can be named.
    """

    source: UserOp | None
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    scatters: bool


@dataclass(frozen=True)
class Launch:
    """A line that calls a generated kernel."""

    kernel: str
    # This is a hash of the kernel's code.
    identity: int
    # The call is compiled, so that the kernel can be launched again.
    call: CodeType
    sizes: tuple[str, ...]
    shares: tuple[Share, ...]


@dataclass
class Listing:
    """The lines of a graph's generated code that matter to the recorder, by line number."""

    launches: dict[int, Launch] = field(default_factory=dict)
    # These lines call ops through the dispatcher.
    sources: dict[int, UserOp] = field(default_factory=dict)
    # These lines take a number from a tensor, for the graph's own use.
    reads: set[int] = field(default_factory=set)
    # From each of these lines on, the named buffer is written piece by piece, through aliases.
    wholes: dict[int, str] = field(default_factory=dict)
    # These are the variables of those aliases.
    pieces: set[str] = field(default_factory=set)


def listing_of(code: str) -> Listing | None:
    """Parse generated code. Return None unless every generated kernel is accounted for.

    If a kernel wrote a buffer unseen, the next op to read that buffer would be blamed.
    """
    if PREFIX not in code:
        return None
    try:
        return _Reader(code).read()
    except (_Unreadable, SyntaxError):
        return None


class _Reader:
    def __init__(self, code: str) -> None:
        self._lines, self._tree = code.split("\n"), ast.parse(code)
        self._kernels = {name: xxh3_64_intdigest(ast.dump(node).encode()) for name, node in _kernels_in(self._tree)}
        calls = (node for node in ast.walk(self._tree) if isinstance(node, ast.Call))
        self._calls = {call.lineno: call for call in calls if self._kernel_of(call)}
        # This maps a buffer's name to the new name under which its memory is reused.
        self._renamed: dict[str, str] = {}

    def read(self) -> Listing:
        listing, marks, source = Listing(), {}, None
        for number, line in enumerate(self._lines, 1):
            if mark := mark_in(line):
                marks[mark.kernel] = mark
                source = mark.source
            elif call := self._calls.get(number):
                listing.launches[number] = self._launch(call, marks.pop(self._kernel_of(call), None))
            elif rename := _RENAME.match(line):
                self._rename(listing, number, *rename.groups())
            elif ".item()" in line:
                listing.reads.add(number)
            elif source:
                listing.sources[number] = source
        # A kernel without a launch is called from C++, or by another kernel.
        if len(listing.launches) < len(self._kernels):
            raise _Unreadable
        # A kernel whose mark is left over is defined in a way that is not known here.
        if any(marks):
            raise _Unreadable
        return listing

    def _rename(self, listing: Listing, number: int, new: str, old: str, how: str) -> None:
        if how == "reuse":
            self._renamed[old] = new
            return
        if old not in listing.pieces and old not in listing.wholes.values():
            listing.wholes[number] = old
        listing.pieces.add(new)

    def _kernel_of(self, node: ast.Call) -> str:
        # A Triton kernel is launched as `kernel.run(...)`.
        called = node.func.value if isinstance(node.func, ast.Attribute) else node.func
        return called.id if isinstance(called, ast.Name) and called.id in self._kernels else ""

    def _launch(self, call: ast.Call, mark: Mark | None) -> Launch:
        if mark is None or not mark.writes or call.lineno != call.end_lineno:
            raise _Unreadable
        names = sorted({node.id for node in ast.walk(call) if isinstance(node, ast.Name)} - {mark.kernel})
        # If several buffers share one variable's memory, it ends up holding the last of them.
        last = {variable: write for write in mark.writes for variable in self._variables([write.buffer], names)}
        written: dict[UserOp | None, list[str]] = defaultdict(list)
        for variable, write in last.items():
            written[write.source].append(variable)
        shares = tuple(
            Share(
                source,
                self._variables((name for variable in variables for name in last[variable].reads), names),
                tuple(variables),
                any(last[variable].scatters for variable in variables),
            )
            for source, variables in written.items()
        )
        others = [name for name in names if not any(name in (*share.reads, *share.writes) for share in shares)]
        if not all(_SIZE.fullmatch(name) or _NO_DATA.fullmatch(name) for name in others):
            raise _Unreadable
        code = compile(ast.Expression(call), "<generated>", "eval")
        return Launch(mark.kernel, self._kernels[mark.kernel], code, tuple(filter(_SIZE.fullmatch, others)), shares)

    def _variables(self, buffers: Iterable[str], arguments: list[str]) -> tuple[str, ...]:
        """Return the arguments that hold these buffers. A buffer that lives only inside the kernel has none."""
        found = set()
        for name in buffers:
            seen = set()
            while name not in arguments and name in self._renamed and name not in seen:
                seen.add(name)
                name = self._renamed[name]
            found.add(name)
        return tuple(name for name in arguments if name in found)


def _kernels_in(tree: ast.Module) -> Iterator[tuple[str, ast.AST]]:
    """Yield the name and definition of each generated kernel.

    A kernel is a string that is passed to `async_compile`. From torch 2.16 it may be a decorated function.
    """
    for node in tree.body:
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            if _is_call_of(node.value, "async_compile"):
                yield node.targets[0].id, node.value
        elif isinstance(node, ast.FunctionDef) and any(
            _is_call_of(d, "triton_heuristics") for d in node.decorator_list
        ):
            yield node.name, node


def _is_call_of(value: ast.expr, module: str) -> bool:
    owner = getattr(getattr(value, "func", None), "value", None)
    return isinstance(owner, ast.Name) and owner.id == module
