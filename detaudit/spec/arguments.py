"""Parses the values of `--init-arg`, which are the arguments of the model's class or factory."""

import ast
import json
import re
from collections.abc import Iterable
from typing import Any

from detaudit.errors import UsageError
from detaudit.spec.values import number, shown

# These words are constants as Python, YAML and JSON spell them. Taken for text, `false` would count as true.
_WORDS = {"true": True, "false": False, "none": None, "null": None}
# A value that starts with a bracket or a quote must be a literal.
_OPENING = tuple("[({'\"\u2018\u201c")
# Such a value is more likely a slip than text: a switch, two arguments in one, an invalid name before `=`, or a stray
# comma or comment.
_DOUBTFUL = re.compile(r"^(yes|no|on|off|.*:\s*(true|false))$|[=#]|,$", re.IGNORECASE)


def init_keys(texts: Iterable[str]) -> dict[str, Any]:
    """Return the spec's `init_args` and `init_kwargs` for the values of `--init-arg`."""
    args = []
    kwargs = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not equals or not name.isidentifier():
            args.append(_constant(text.strip()))
        elif name in kwargs:
            raise UsageError(f"--init-arg: `{name}` is given twice")
        else:
            kwargs[name] = _constant(value)
    keys = {"init_args": args, "init_kwargs": kwargs}
    return {key: given for key, given in keys.items() if given}


def _constant(text: str) -> object:
    """Read one value as a literal or a fraction, or else as plain text."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if not text.startswith(_OPENING) and _DOUBTFUL.search(text):
        hint = f"give one `name=value` for each flag, with true or false for a switch, or quote text: '\"{text}\"'"
        raise UsageError(f"--init-arg: {shown(text)} is ambiguous; {hint}")
    try:
        if re.fullmatch(r"[-\d.]+/[\d.]+", text):
            return number(text)
        return _literal(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError):
        if text.startswith(_OPENING) or not text:
            hint = "write a number, text, or a list or dict of those, as in `depths=[2,2]` or `name='\"50\"'`"
            raise UsageError(f"--init-arg: cannot read {shown(text)}; {hint}") from None
        return text


def _literal(node: ast.expr) -> object:
    """Evaluate a literal. It must survive JSON, as a spec's values do, so that it reaches the model unchanged."""
    value: object
    if isinstance(node, ast.List | ast.Tuple):
        value = list(map(_item, node.elts))
    elif isinstance(node, ast.Dict):
        value = _mapping(node)
    else:
        value = ast.literal_eval(node)
    if json.loads(json.dumps(value, allow_nan=False)) != value:
        raise ValueError
    return value


def _mapping(node: ast.Dict) -> dict[object, object]:
    mapping: dict[object, object] = {}
    for key_node, value_node in zip(node.keys, node.values, strict=True):
        # An entry such as `**other` has no key. It gets None, which does not survive JSON and so is refused.
        key = None if key_node is None else _item(key_node)
        mapping[key] = _item(value_node)
    return mapping


def _item(node: ast.expr) -> object:
    """Evaluate a part of a list or dict, where a bare word needs no quotes."""
    if isinstance(node, ast.Name):
        return _constant(node.id)
    return _literal(node)
