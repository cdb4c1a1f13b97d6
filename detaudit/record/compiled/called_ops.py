"""Reads from a graph's generated code which ops it calls, so that they are judged as they would be in eager code.

These are the ops that Inductor calls through the dispatcher, as opposed to the kernels that it generates. Some have
scratch tensors, which `scratch.py` explains.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from detaudit.ops.scratch import SCRATCH_INPUTS
from detaudit.record.signatures import Signature, signature

_OP_PREFIXES = ("torch.ops.", "aten.")
# A graph calls torch's ops in these namespaces only to compute, so they can be repeated.
_PURE_NAMESPACES = ("aten.", "prims.", "inductor.", "mkl.", "mkldnn.", "onednn.")
# Functions with these prefixes take a tensor without computing anything from its values.
_CHECK_PREFIXES = ("assert_", "copy_if_misaligned")


@dataclass(frozen=True)
class CalledOps:
    """What the ops that one graph calls may do."""

    draws: bool = False
    # The graph calls a backward op that is known to race on CUDA.
    may_race: bool = False
    # A custom op may do anything, and so must not run twice.
    has_custom_op: bool = False
    # These are the positions of scratch tensors among the graph's inputs and outputs.
    scratch_inputs: frozenset[int] = frozenset()
    scratch_outputs: frozenset[int] = frozenset()


def find_called_ops(code: str) -> CalledOps:
    try:
        tree = ast.parse(code)
    except SyntaxError:
        return CalledOps()
    calls = {node: _op_of(node) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    ops = {call: op for call, op in calls.items() if op}
    inputs, outputs = _inputs_and_outputs(tree)
    is_on_cuda = "torch.cuda." in code
    return CalledOps(
        draws=any(op.draws(*_arguments(call)) for call, op in ops.items()),
        may_race=is_on_cuda and any(map(_is_racing_backward, ops.values())),
        has_custom_op=any(map(_is_custom, ops.values())),
        scratch_inputs=_positions(inputs, _taken_as_scratch(calls)),
        scratch_outputs=_positions(outputs, _made_as_scratch(tree, ops)),
    )


def _is_racing_backward(op: Signature) -> bool:
    return op.watched and op.name.endswith("_backward")


def _is_custom(op: Signature) -> bool:
    return not op.watched and not op.name.startswith(_PURE_NAMESPACES)


def _positions(expressions: list[ast.expr], variables: set[str]) -> frozenset[int]:
    """Return the positions of the expressions that are one of these variables."""
    return frozenset(position for position, node in enumerate(expressions) if ast.unparse(node) in variables)


def _op_of(call: ast.Call) -> Signature | None:
    path = ast.unparse(call.func)
    if not path.startswith(_OP_PREFIXES):
        return None
    try:
        op: Any = torch.ops
        for name in path.removeprefix("torch.ops.").split("."):
            op = getattr(op, name)
        is_overload = hasattr(op, "overloadpacket")
        if not is_overload:
            op = op.default
        return signature(op)
    except (AttributeError, RuntimeError):
        return None


def _arguments(call: ast.Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments of a call. Each is its value if it is a literal, and otherwise its syntax node."""
    args = tuple(_literal_or_node(node) for node in call.args)
    kwargs = {keyword.arg or "": _literal_or_node(keyword.value) for keyword in call.keywords}
    return args, kwargs


def _literal_or_node(node: ast.expr) -> Any:
    return node.value if isinstance(node, ast.Constant) else node


def _inputs_and_outputs(tree: ast.Module) -> tuple[list[ast.expr], list[ast.expr]]:
    """Return the variables that hold the graph's inputs, and the expressions of its outputs.

    The graph is the function `call`, which unpacks its parameter `args` and returns a tuple.
    """
    inputs: list[ast.expr] = []
    outputs: list[ast.expr] = []
    for node in ast.walk(tree):
        if not (isinstance(node, ast.FunctionDef) and node.name == "call"):
            continue
        for statement in node.body:
            match statement:
                case ast.Assign(targets=[ast.Tuple(elts=variables)], value=ast.Name(id="args")):
                    inputs = variables
                case ast.Return(value=ast.Tuple(elts=expressions)):
                    outputs = expressions
    return inputs, outputs


def _made_as_scratch(tree: ast.Module, ops: dict[ast.Call, Signature]) -> set[str]:
    """Return the variables that hold scratch outputs of ops.

    The generated code has `buf0 = op(...)`, and then a line such as `buf1 = buf0[1]` for each output.
    """
    assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
    scratch_subscripts = set()
    for assignment in assignments:
        if isinstance(assignment.value, ast.Call) and assignment.value in ops:
            variable = ast.unparse(assignment.targets[0])
            for position in ops[assignment.value].scratch:
                scratch_subscripts.add(f"{variable}[{position}]")
    variables = set()
    for assignment in assignments:
        if isinstance(assignment.value, ast.Subscript) and ast.unparse(assignment.value) in scratch_subscripts:
            variables.add(ast.unparse(assignment.targets[0]))
    return variables


def _taken_as_scratch(calls: dict[ast.Call, Signature | None]) -> set[str]:
    """Return the variables that ops take as scratch memory, and that nothing else computes with."""
    scratch: set[str] = set()
    computed_with: set[str] = set()
    for call, op in calls.items():
        if ast.unparse(call.func).startswith(_CHECK_PREFIXES):
            continue
        args, kwargs = _arguments(call)
        if op is None:
            for argument in (*args, *kwargs.values()):
                computed_with.update(_variables_in(argument))
            continue
        for parameter, argument in op.named(args, kwargs):
            if parameter in SCRATCH_INPUTS.get(op.name, ()):
                scratch.update(_variables_in(argument))
            else:
                computed_with.update(_variables_in(argument))
    return scratch - computed_with


def _variables_in(argument: object) -> Iterator[str]:
    if isinstance(argument, ast.AST):
        for node in ast.walk(argument):
            if isinstance(node, ast.Name):
                yield node.id
