"""Parses the changes that `vary` lists. Each gives a variant, which is a second setup to compare with the first."""

import os
import shlex
import shutil
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from detaudit.spec import messages
from detaudit.spec.model import Spec
from detaudit.spec.values import PathContext, shown, suggest, whole
from detaudit.trace.sides import Variant

# These two tables give the keys that can be varied, each with an example of its form.
_SCRIPT_FORMS = {
    "args": "args=TEXT",
    "env": "env.NAME=VALUE",
    "python": "python=PATH",
    "script": "script=COMMAND",
}
_MODEL_FORMS = {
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
# These keys can be varied only in the loop that uses them.
_LOOP_OF = {"optimizer": "train", "attack": "attack"}


def read_variant(text: str, spec: Spec, context: PathContext) -> Variant:
    """Parse one change, such as `device=cpu`. Raise ValueError unless this audit's workload can be given it."""
    name, equals, value = (word.strip() for word in text.partition("="))
    key, _, setting = name.partition(".")
    form = _form_of(key, text, spec)
    if key in ("batch", "compile"):
        if setting or (equals and key == "compile"):
            raise ValueError(f"expected `{key}`, got {shown(text)}")
        axis = whole(value) if equals else 0
        if axis < 0:
            raise ValueError(f"the batch axis is counted from 0, got {shown(value)}")
        return Variant(text=text, key=key, value=axis)
    needs_setting = "." in form.partition("=")[0]
    # Only an environment variable may be set to nothing.
    has_value = bool(equals) if key == "env" else bool(value)
    if not has_value or needs_setting != bool(setting):
        raise ValueError(f"expected a change such as `{form}`, got {shown(text)}")
    if key in _LOOP_OF and spec.loop != _LOOP_OF[key]:
        raise ValueError(f"`{key}` is used only by `loop: {_LOOP_OF[key]}`")
    return Variant(text=text, key=key, value=_variant_value(key, setting, value, spec, context))


def _form_of(key: str, text: str, spec: Spec) -> str:
    """Return the example of a change to `key`. Raise ValueError if this audit's workload has no such change."""
    forms = _SCRIPT_FORMS if spec.script else _MODEL_FORMS
    if key in forms:
        return forms[key]
    choices = f"; use {', '.join(forms.values())}"
    if key in _SCRIPT_FORMS or key in _MODEL_FORMS:
        workload = "a script" if spec.script else "a model"
        raise ValueError(f"{shown(key)} does not apply to {workload}{choices}")
    raise ValueError(f"unknown change {shown(text)}{suggest(key, forms) or choices}")


def _variant_value(key: str, setting: str, text: str, spec: Spec, context: PathContext) -> object:
    """Return the validated value of `key` in the variant. For `key.setting`, the key's other settings are kept."""
    if key == "env":
        return {setting: text}
    if key == "args":
        return shlex.split(text)
    if key == "python":
        return _interpreter(text, spec, context)
    given = text if key in ("model", "script", "weights") else _parse_as_yaml(text)
    if key == "autocast" and given in (None, False, "none", "float32"):
        return None
    if setting:
        changed = _validate(key, {setting: given}, context)
        if isinstance(changed, BaseModel):
            changed = changed.model_dump(mode="json", include={setting})
        before = spec.model_dump(mode="json", include={key})[key] or {}
        return before | changed
    value = _validate(key, given, context)
    if key == "script" and value[0].endswith(".py"):
        return [os.path.abspath(context.folder / value[0]), *value[1:]]
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    return value


def _interpreter(text: str, spec: Spec, context: PathContext) -> str:
    """Return the absolute path of the interpreter that `python=` names."""
    program = spec.script[0] if spec.script else ""
    if program != "-m" and not program.endswith(".py"):
        raise ValueError("`python=` needs a program given as train.py or `-m package`; else use `script=`")
    command = text
    if os.sep in text:
        command = os.path.join(context.folder, os.path.expanduser(text))
    found = shutil.which(command)
    if found is None:
        raise ValueError(f"no interpreter at {shown(text)}")
    return os.path.abspath(found)


def _parse_as_yaml(text: str) -> object:
    """Return the value that the text has in YAML, or the text itself if it has none."""
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        return text


def _validate(key: str, given: object, context: PathContext) -> Any:
    """Return a key's value as the spec converts it. Raise ValueError with the first mistake."""
    try:
        return getattr(Spec.model_validate({key: given}, context=context), key)
    except ValidationError as failure:
        error = failure.errors(include_url=False)[0]
        raise ValueError(messages.describe(error)) from None
