"""Reads the arguments of a class or factory from the command line."""

import ast
import json
from collections.abc import Iterable
from typing import Any

from detaudit.errors import UsageError
from detaudit.spec.values import shown

# As Python, YAML and JSON spell them. Taken for text, `false` would count as true.
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_OPENING = tuple("[({'\"\u2018\u201c")


def init_keys(texts: Iterable[str]) -> dict[str, Any]:
    """`init_args` and `init_kwargs`, from the values of `--init-arg`."""
    args, kwargs = [], {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (equals and name.isidentifier()):
            args.append(_constant(text.strip()))
        elif name in kwargs:
            raise UsageError(f"--init-arg: `{name}` is given twice")
        else:
            kwargs[name] = _constant(value)
    return {key: given for key, given in (("init_args", args), ("init_kwargs", kwargs)) if given}


def _constant(text: str) -> object:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return _plain(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError):
        if text.startswith(_OPENING) or not text:
            hint = "write a number, text, or a list or dict of those, as in `depths=[2,2]` or `name='\"50\"'`"
            raise UsageError(f"--init-arg: cannot read {shown(text)}; {hint}") from None
        return text


def _plain(node: ast.expr) -> object:
    """Only what a spec can hold too, so that nothing changes on its way to the model."""
    if isinstance(node, ast.List | ast.Tuple):
        return [_constant(item.id) if isinstance(item, ast.Name) else _plain(item) for item in node.elts]
    value = ast.literal_eval(node)
    if json.loads(json.dumps(value, allow_nan=False)) != value:
        raise ValueError
    return value
