"""Reads from a graph's generated code which ops it calls, so that they are judged as they would be in eager code.

Inductor calls such an op an "extern", as opposed to a kernel that it generates. "Scratch" tensors are the workspaces
that `ops/scratch.py` lists. They may differ between runs without harm, and are not compared.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

from detaudit.ops.scratch import SCRATCH_INPUTS
from detaudit.record.signatures import Signature, signature

_OP_PREFIXES = ("torch.ops.", "aten.")
# A graph calls torch's ops in these namespaces only to compute, so they can be repeated.
_PURE = ("aten.", "prims.", "inductor.", "mkl.", "mkldnn.", "onednn.")
# Functions with these prefixes take a tensor without computing anything from its values.
_CHECKS = ("assert_", "copy_if_misaligned")


@dataclass(frozen=True)
class Externs:
    draws: bool = False
    # The graph calls a backward op that is known to race on CUDA.
    may_race: bool = False
    # The graph calls a custom op. That may do anything, and so must not run twice.
    calls_foreign_op: bool = False
    # These are the positions of scratch tensors among the graph's inputs and outputs.
    scratch_inputs: frozenset[int] = frozenset()
    scratch_outputs: frozenset[int] = frozenset()


def externs_of(code: str) -> Externs:
    try:
        tree = ast.parse(code)
    except SyntaxError:
        return Externs()
    calls = {node: _op_of(node) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    ops = {call: op for call, op in calls.items() if op}
    inputs, outputs = _edges(tree)
    taken, made = _taken_as_scratch(calls), _made_as_scratch(tree, ops)
    on_cuda = "torch.cuda." in code
    return Externs(
        draws=any(op.draws(*_arguments(call)) for call, op in ops.items()),
        may_race=on_cuda and any(op.watched and op.name.endswith("_backward") for op in ops.values()),
        calls_foreign_op=any(not (op.watched or op.name.startswith(_PURE)) for op in ops.values()),
        scratch_inputs=frozenset(place for place, name in enumerate(inputs) if name in taken),
        scratch_outputs=frozenset(place for place, name in enumerate(outputs) if name in made),
    )


def _op_of(call: ast.Call) -> Signature | None:
    path = ast.unparse(call.func)
    if not path.startswith(_OP_PREFIXES):
        return None
    try:
        op: Any = reduce(getattr, path.removeprefix("torch.ops.").split("."), torch.ops)
        return signature(op if hasattr(op, "overloadpacket") else op.default)
    except (AttributeError, RuntimeError):
        return None


def _arguments(call: ast.Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments of a call. Each is its value if it is a literal, and otherwise its syntax node."""

    def value(node: ast.expr) -> Any:
        return node.value if isinstance(node, ast.Constant) else node

    return tuple(map(value, call.args)), {each.arg or "": value(each.value) for each in call.keywords}


def _edges(tree: ast.Module) -> tuple[list[str], list[str]]:
    """Return the variables that hold the graph's inputs, and the expressions of its outputs."""
    inputs: list[ast.expr] = []
    outputs: list[ast.expr] = []
    entries = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == "call")
    for statement in (statement for entry in entries for statement in entry.body):
        match statement:
            case ast.Assign(targets=[ast.Tuple(elts=variables)], value=ast.Name(id="args")):
                inputs = variables
            case ast.Return(value=ast.Tuple(elts=expressions)):
                outputs = expressions
    return list(map(ast.unparse, inputs)), list(map(ast.unparse, outputs))


def _made_as_scratch(tree: ast.Module, ops: dict[ast.Call, Signature]) -> set[str]:
    """Return the variables that hold scratch outputs of ops.

    The generated code has `buf0 = op(...)`, and then a line such as `buf1 = buf0[1]` for each output.
    """
    assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
    returns = {
        f"{ast.unparse(each.targets[0])}[{place}]"
        for each in assignments
        if isinstance(each.value, ast.Call) and each.value in ops
        for place in ops[each.value].scratch
    }
    picks = (each for each in assignments if isinstance(each.value, ast.Subscript))
    return {ast.unparse(each.targets[0]) for each in picks if ast.unparse(each.value) in returns}


def _taken_as_scratch(calls: dict[ast.Call, Signature | None]) -> set[str]:
    """Return the variables that ops take as scratch memory, and that nothing else computes with."""
    scratch: set[str] = set()
    others: set[str] = set()
    for call, op in calls.items():
        if not ast.unparse(call.func).startswith(_CHECKS):
            for variable, is_scratch in _variables(call, op):
                (scratch if is_scratch else others).add(variable)
    return scratch - others


def _variables(call: ast.Call, op: Signature | None) -> Iterator[tuple[str, bool]]:
    """Yield each variable among a call's arguments, and whether the op takes it as scratch memory."""
    args, kwargs = _arguments(call)
    named = op.named(args, kwargs) if op else [("", value) for value in (*args, *kwargs.values())]
    unread = SCRATCH_INPUTS.get(op.name, ()) if op else ()
    for parameter, value in named:
        nodes = ast.walk(value) if isinstance(value, ast.AST) else ()
        yield from ((node.id, parameter in unread) for node in nodes if isinstance(node, ast.Name))
