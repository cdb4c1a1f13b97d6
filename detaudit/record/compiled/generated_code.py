"""Parses the Python that Inductor generated for a graph, to tell what each line does and for which op of the user's."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType

from xxhash import xxh3_64_intdigest

from detaudit.record.compiled.annotations import PREFIX, Annotation, UserOp, Write, annotation_in

# These match the names in a kernel's call that are not tensors: sizes, and names that carry no data.
_SIZE = re.compile(r"(s|u|ps|zuf|zf)\d+|\w*numel\w*")
_NO_DATA = re.compile(r"\w*stream\w*|(workspace|semaphores)\w*|reinterpret_tensor|math|torch|int|float|min|max")
# Inductor hands a buffer's memory on with a line such as `buf1 = buf0; del buf0  # reuse`.
_RENAME = re.compile(r"\s*(?P<new>\w+) = (?:reinterpret_tensor\()?(?P<old>\w+)\b.*# (?P<how>reuse|alias)")


class _Unreadable(Exception):
    """The generated code is written in a way that cannot be followed."""


@dataclass(frozen=True)
class OutputGroup:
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
    code_hash: int
    # The call is compiled, so that the kernel can be launched again.
    call: CodeType
    # These are the arguments that hold sizes.
    sizes: tuple[str, ...]
    groups: tuple[OutputGroup, ...]


@dataclass
class GeneratedCode:
    """The lines of a graph's generated code that matter to the recorder, by line number."""

    launches: dict[int, Launch] = field(default_factory=dict)
    # These lines call ops through the dispatcher.
    sources: dict[int, UserOp] = field(default_factory=dict)
    # These lines take a number from a tensor, for the graph's own use.
    item_lines: set[int] = field(default_factory=set)
    # From each of these lines on, the named buffer is written piece by piece, through aliases.
    aliased_buffers: dict[int, str] = field(default_factory=dict)
    # These are the variables of those aliases.
    aliases: set[str] = field(default_factory=set)


def parse_generated_code(code: str) -> GeneratedCode | None:
    """Return None unless every generated kernel is accounted for.

    If a kernel wrote a buffer unseen, the next op to read that buffer would be blamed.
    """
    if PREFIX not in code:
        return None
    try:
        return _Parser(code).parse()
    except (_Unreadable, SyntaxError):
        return None


class _Parser:
    def __init__(self, code: str) -> None:
        tree = ast.parse(code)
        self._lines = code.split("\n")
        self._kernel_hashes = _kernel_hashes(tree)
        # The key is the line number.
        self._kernel_calls: dict[int, ast.Call] = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and _called_name(node) in self._kernel_hashes:
                self._kernel_calls[node.lineno] = node
        # This maps a buffer's name to the new name under which its memory is reused.
        self._renamed: dict[str, str] = {}
        self._parsed = GeneratedCode()

    def parse(self) -> GeneratedCode:
        parsed = self._parsed
        # These annotations wait for the call of their kernel.
        pending: dict[str, Annotation] = {}
        source = None
        for number, line in enumerate(self._lines, 1):
            if annotation := annotation_in(line):
                source = annotation.source
                if annotation.kernel:
                    pending[annotation.kernel] = annotation
            elif call := self._kernel_calls.get(number):
                parsed.launches[number] = self._launch(call, pending.pop(_called_name(call), None))
            elif rename := _RENAME.match(line):
                if rename["how"] == "reuse":
                    self._renamed[rename["old"]] = rename["new"]
                else:
                    self._add_alias(number, rename["new"], rename["old"])
            elif ".item()" in line:
                parsed.item_lines.add(number)
            elif source:
                parsed.sources[number] = source
        # A kernel without a launch is called from C++, or by another kernel.
        if len(parsed.launches) < len(self._kernel_hashes):
            raise _Unreadable
        # A kernel whose annotation is left over is defined in a way that is not known here.
        if pending:
            raise _Unreadable
        return parsed

    def _add_alias(self, number: int, alias: str, buffer: str) -> None:
        parsed = self._parsed
        is_known = buffer in parsed.aliases or buffer in parsed.aliased_buffers.values()
        if not is_known:
            parsed.aliased_buffers[number] = buffer
        parsed.aliases.add(alias)

    def _launch(self, call: ast.Call, annotation: Annotation | None) -> Launch:
        if annotation is None or not annotation.writes or call.lineno != call.end_lineno:
            raise _Unreadable
        kernel = annotation.kernel
        names = {node.id for node in ast.walk(call) if isinstance(node, ast.Name)}
        arguments = sorted(names - {kernel})
        groups = self._output_groups(annotation.writes, arguments)
        tensors: set[str] = set()
        for group in groups:
            tensors.update(group.reads, group.writes)
        others = [name for name in arguments if name not in tensors]
        if not all(_SIZE.fullmatch(name) or _NO_DATA.fullmatch(name) for name in others):
            raise _Unreadable
        return Launch(
            kernel=kernel,
            code_hash=self._kernel_hashes[kernel],
            call=compile(ast.Expression(call), "<generated>", "eval"),
            sizes=tuple(name for name in others if _SIZE.fullmatch(name)),
            groups=groups,
        )

    def _output_groups(self, writes: tuple[Write, ...], arguments: list[str]) -> tuple[OutputGroup, ...]:
        # If several buffers share one variable's memory, it ends up holding the last of them.
        last_writes: dict[str, Write] = {}
        for write in writes:
            for variable in self._variables([write.buffer], arguments):
                last_writes[variable] = write
        variables_by_source: dict[UserOp | None, list[str]] = defaultdict(list)
        for variable, write in last_writes.items():
            variables_by_source[write.source].append(variable)
        groups = []
        for source, variables in variables_by_source.items():
            buffers_read: list[str] = []
            for variable in variables:
                buffers_read += last_writes[variable].reads
            scatters = any(last_writes[variable].scatters for variable in variables)
            groups.append(OutputGroup(source, self._variables(buffers_read, arguments), tuple(variables), scatters))
        return tuple(groups)

    def _variables(self, buffers: Iterable[str], arguments: list[str]) -> tuple[str, ...]:
        """Return the arguments that hold these buffers. A buffer that lives only inside the kernel has none."""
        names = {self._follow_renames(buffer, arguments) for buffer in buffers}
        return tuple(argument for argument in arguments if argument in names)

    def _follow_renames(self, name: str, arguments: list[str]) -> str:
        """Follow a buffer's memory from name to name, until one is among the arguments or there is no other."""
        seen = set()
        while name not in arguments and name in self._renamed and name not in seen:
            seen.add(name)
            name = self._renamed[name]
        return name


def _called_name(call: ast.Call) -> str:
    """Return `kernel` for `kernel(...)`, and for Triton's `kernel.run(...)`. Any other call gives an empty string."""
    match call.func:
        case ast.Name(id=name) | ast.Attribute(value=ast.Name(id=name)):
            return name
    return ""


def _kernel_hashes(tree: ast.Module) -> dict[str, int]:
    """Return a hash of the definition of each generated kernel, by its name.

    A kernel is a string that is passed to `async_compile`. From torch 2.16 it may be a decorated function.
    """
    definitions: dict[str, ast.AST] = {}
    for node in tree.body:
        match node:
            case ast.Assign(targets=[ast.Name(id=name), *_]) if _is_call_into(node.value, "async_compile"):
                definitions[name] = node.value
            case ast.FunctionDef(decorator_list=decorators):
                if any(_is_call_into(decorator, "triton_heuristics") for decorator in decorators):
                    definitions[node.name] = node
    return {name: xxh3_64_intdigest(ast.dump(definition).encode()) for name, definition in definitions.items()}


def _is_call_into(node: ast.expr, module: str) -> bool:
    """Return whether the expression is a call of a function in `module`, as in `module.function(...)`."""
    function = getattr(node, "func", None)
    owner = getattr(function, "value", None)
    return isinstance(owner, ast.Name) and owner.id == module
