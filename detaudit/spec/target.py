"""Tells what it can about a target, such as `file.py:NAME`, without running it or importing torch."""

import ast
from collections.abc import Collection


def split_target(target: str) -> tuple[str, str | None]:
    """Split `file.py:NAME` or `package.module:NAME` at the colon. A path may contain colons of its own."""
    source, colon, name = target.rpartition(":")
    ends_in_name = not target.endswith(".py") and all(part.isidentifier() for part in name.split("."))
    if colon and ends_in_name:
        return source, name
    return target, None


def join_target(source: str, name: str | None) -> str:
    if name:
        return f"{source}:{name}"
    return source


def outermost(tree: ast.Module, classes: Collection[str]) -> list[str]:
    """Return those of `classes` that no other one uses, directly or through the file's functions."""
    mentions = {node.name: _names_in(node) for node in definitions(tree)}
    used: set[str] = set()
    for name in classes:
        used |= _reached_from(name, mentions)
    return [name for name in classes if name not in used]


def _names_in(definition: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}


def _reached_from(start: str, mentions: dict[str, set[str]]) -> set[str]:
    """Return the other names that the definition of `start` leads to. `mentions` has the names in each definition."""
    reached = {start}
    waiting = [start]
    while waiting:
        new = mentions.get(waiting.pop(), set()) - reached
        reached |= new
        waiting += new
    return reached - {start}


def definitions(node: ast.AST) -> list[ast.ClassDef | ast.FunctionDef]:
    """Return the classes and functions directly inside `node`, including those under `if` or `try`."""
    found: list[ast.ClassDef | ast.FunctionDef] = []
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            found.append(child)
        elif not isinstance(child, ast.expr):
            found += definitions(child)
    return found
