"""Parses the changes that `vary` lists. Each gives a variant, which is a second setup to compare with the first."""

import os
import shlex
import shutil

import yaml
from pydantic import BaseModel, ValidationError

from detaudit.spec import messages
from detaudit.spec.model import Spec
from detaudit.spec.values import Validating, shown, suggest, whole
from detaudit.trace.sides import Variant

# These two tables give the keys that can be varied, each with an example of its form.
_OF_SCRIPTS = {
    "args": "args=TEXT",
    "env": "env.NAME=VALUE",
    "python": "python=PATH",
    "script": "script=COMMAND",
}
_OF_MODELS = {
    "batch": "batch",
    "compile": "compile",
    "model": "model=TARGET",
    "device": "device=cpu",
    "autocast": "autocast=bfloat16",
    "flags": "flags.threads=1",
    "mode": "mode=eval",
    "weights": "weights=FILE",
    "init_kwargs": "init_kwargs.NAME=VALUE",
    "optimizer": "optimizer.foreach=true",
    "loss": "loss.name=l1",
    "attack": "attack.norm=l2",
}
_LOOP_OF = {"optimizer": "train", "attack": "attack"}


def read_variant(text: str, spec: Spec, context: Validating) -> Variant:
    """Parse one change, such as `device=cpu`. Raise ValueError unless this audit's workload can be given it."""
    name, equals, value = (word.strip() for word in text.partition("="))
    key, _, inner = name.partition(".")
    forms, others = (_OF_SCRIPTS, _OF_MODELS) if spec.script else (_OF_MODELS, _OF_SCRIPTS)
    if key not in forms:
        kind, hint = "a script" if spec.script else "a model", suggest(key, forms)
        problem = f"{shown(key)} does not apply to {kind}" if key in others else f"unknown change {shown(text)}"
        raise ValueError(problem + (hint if hint and key not in others else f"; use {', '.join(forms.values())}"))
    dotted = "." in forms[key].partition("=")[0]
    if key in ("batch", "compile"):
        if inner or (equals and key == "compile"):
            raise ValueError(f"expected `{key}`, got {shown(text)}")
        axis = whole(value) if equals else 0
        if axis < 0:
            raise ValueError(f"the batch axis is counted from 0, got {shown(value)}")
        return Variant(text=text, key=key, value=axis)
    if not equals or dotted != bool(inner) or not (value or key == "env"):
        raise ValueError(f"expected a change such as `{forms[key]}`, got {shown(text)}")
    if key in _LOOP_OF and spec.loop != _LOOP_OF[key]:
        raise ValueError(f"`{key}` is used only by `loop: {_LOOP_OF[key]}`")
    return Variant(text=text, key=key, value=_value(key, inner, value, spec, context))


def _value(key: str, inner: str, text: str, spec: Spec, context: Validating) -> object:
    """Return the validated value of `key` in the variant. For `key.inner`, the key's other settings are kept."""
    if key == "env":
        return {inner: text}
    if key == "args":
        return shlex.split(text)
    if key == "python":
        if not (spec.script and (spec.script[0] == "-m" or spec.script[0].endswith(".py"))):
            raise ValueError("`python=` needs a program given as train.py or `-m package`; else use `script=`")
        path = os.path.join(context.folder, os.path.expanduser(text)) if os.sep in text else text
        if (found := shutil.which(path)) is None:
            raise ValueError(f"no interpreter at {shown(text)}")
        return os.path.abspath(found)
    try:
        given = text if key in ("model", "script", "weights") else yaml.safe_load(text)
    except yaml.YAMLError:
        given = text
    if key == "autocast" and given in (None, False, "none", "float32"):
        return None
    try:
        value = getattr(Spec.model_validate({key: {inner: given} if inner else given}, context=context), key)
    except ValidationError as failure:
        error = failure.errors(include_url=False)[0]
        unknown = error["type"] == "extra_forbidden"
        raise ValueError(messages.unknown_key(error["loc"]) if unknown else messages.describe(error)) from None
    if key == "script" and value[0].endswith(".py"):
        return [os.path.abspath(context.folder / value[0]), *value[1:]]
    if not inner:
        return value.model_dump(mode="json") if isinstance(value, BaseModel) else value
    before = spec.model_dump(mode="json", include={key})[key] or {}
    return before | (value.model_dump(mode="json", include={inner}) if isinstance(value, BaseModel) else value)
