"""Tells what it can about a target, such as `file.py:NAME`, without running it or importing torch."""

import ast
from collections.abc import Collection


def split_target(target: str) -> tuple[str, str | None]:
    """Split `file.py:NAME` or `package.module:NAME` at the colon. A path may contain colons of its own."""
    source, colon, name = target.rpartition(":")
    if colon and not target.endswith(".py") and all(part.isidentifier() for part in name.split(".")):
        return source, name
    return target, None


def outermost(tree: ast.Module, classes: Collection[str]) -> list[str]:
    """Return those of `classes` that no other one uses, directly or through the file's functions."""
    mentions = {
        node.name: {name.id for name in ast.walk(node) if isinstance(name, ast.Name)} for node in definitions(tree)
    }
    used: set[str] = set()
    for user in classes:
        reached, waiting = {user}, [user]
        while waiting:
            new = mentions.get(waiting.pop(), set()) - reached
            reached |= new
            waiting += new
        used |= reached - {user}
    return [name for name in classes if name not in used]


def definitions(node: ast.AST) -> list[ast.ClassDef | ast.FunctionDef]:
    """Return the classes and functions directly inside `node`, including those under `if` or `try`."""
    found: list[ast.ClassDef | ast.FunctionDef] = []
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            found.append(child)
        elif not isinstance(child, ast.expr):
            found += definitions(child)
    return found
