"""One audit's settings. The field names are the YAML keys."""

import json
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, InstanceOf, ValidationInfo, WithJsonSchema
from pydantic.json_schema import SkipJsonSchema

from detaudit.causes.table import Cause
from detaudit.migrations.formats import SPEC
from detaudit.ops.gpus import FORECASTS
from detaudit.spec import values
from detaudit.spec.inputs import Input
from detaudit.spec.sections import Allow, AttackSettings, Flags, Loss, Optimizer, Weights
from detaudit.spec.target import join_target, split_target
from detaudit.spec.values import Count, HalfDtype, NonNegative, Positive, Section, Share, Switch, Text, choice, whole
from detaudit.trace.sides import Variant


def _version(value: object) -> int:
    if whole(value) != SPEC.version:
        raise ValueError(f"this spec has version {value}, and this detaudit reads version {SPEC.version}")
    return SPEC.version


def _target(value: object, info: ValidationInfo) -> str:
    """Validate the `model` key, and make its path absolute."""
    text = str(value).strip() if isinstance(value, str | Path) else ""
    source, name = split_target(text)
    if source.endswith(".py"):
        return join_target(str(values.existing_file(source, info)), name)
    if name and all(part.isidentifier() for part in source.split(".")):
        return join_target(source, name)
    hint = ""
    if source.endswith((".pt", ".pth", ".ckpt", ".bin", ".safetensors")):
        hint = "; name the file that builds the model, and put this one under `weights` in a spec"
    elif source.endswith((".yaml", ".yml")):
        hint = "; a spec goes after --config"
    raise ValueError(f"expected file.py, file.py:NAME or package.module:NAME, got {values.shown(value)}{hint}")


def _command(value: object, info: ValidationInfo) -> object:
    """Validate the `script` key, and split it into words."""
    words: list[Any] = []
    if isinstance(value, list | tuple):
        words = list(value)
    elif isinstance(value, str):
        try:
            words = shlex.split(value)
        except ValueError as error:
            raise ValueError(f"cannot split the command into words: {str(error).lower()}") from None
    if words in ([], ["-m"]):
        raise ValueError("expected a program and its arguments, such as `train.py --epochs 1`")
    if isinstance(words[0], str) and words[0].endswith(".py"):
        values.existing_file(words[0], info)
    return words


def _device(value: object) -> str:
    word = value.strip().lower() if isinstance(value, str) else ""
    if word == "gpu" or not re.fullmatch(r"[a-z_]+(:[0-9]{1,3})?", word):
        raise ValueError(f"expected a device such as auto, cpu, cuda or cuda:1, got {values.shown(value)}")
    return word


def _positional(value: object) -> object:
    """Prepare the `inputs` key, refusing a list of numbers that was probably meant as a shape."""
    if isinstance(value, dict):
        raise ValueError("expected a list with a `-` before each input; named ones go under `keyword_inputs`")
    if isinstance(value, str) and values.looks_like_shape(value):
        return [value]
    if isinstance(value, list):
        is_nested_list = len(value) == 1 and isinstance(value[0], list)
        sizes = value[0] if is_nested_list else value
        if len(sizes) > 1 and all(type(size) is int for size in sizes):
            raise ValueError(f"these are constants: write `- shape: {sizes}` for a tensor, or `- value:` before each")
    return value


def _changes(value: object) -> object:
    """Turn the `vary` key into a list of texts, in which `autocast: bfloat16` becomes `autocast=bfloat16`."""
    items = value if isinstance(value, list | tuple) else [value]
    changes: list[object] = []
    for item in items:
        if isinstance(item, dict) and item:
            changes += [_change_as_text(key, given) for key, given in item.items()]
        else:
            changes.append(item)
    return changes


def _change_as_text(key: object, value: object) -> str:
    if isinstance(value, str):
        return f"{key}={value}"
    return f"{key}={json.dumps(value)}"


def _causes(value: object) -> object:
    """Expand each bare cause in the `allow` key into an entry for all of its findings."""
    if isinstance(value, str):
        return [_allow_entry(value)]
    if isinstance(value, list | tuple):
        return [_allow_entry(item) for item in value]
    return value


def _allow_entry(item: object) -> object:
    if isinstance(item, str):
        return {"cause": item, "reason": "this cause is allowed"}
    return item


_Allowed = Annotated[tuple[Allow, ...], BeforeValidator(_causes, json_schema_input_type=Cause | list[Allow | Cause])]
_VARY_SCHEMA = {"type": ["string", "array", "object"], "items": {"type": ["string", "object"]}}
_Command = Annotated[
    tuple[Annotated[str, Field(strict=True)], ...],
    BeforeValidator(_command),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": ["string", "number", "boolean"]}, "minItems": 1}),
]
_Loop = Annotated[
    Literal["forward", "backward", "train", "attack", "step"], choice("forward", "backward", "train", "attack", "step")
]
_StepOn = Annotated[Literal["optimizer", "backward", "forward"], choice("optimizer", "backward", "forward")]
_Forecast = Annotated[str, choice(*FORECASTS), WithJsonSchema({"type": "string", "enum": list(FORECASTS)})]


class Spec(Section):
    """What to audit, and how."""

    version: Annotated[Literal[1], BeforeValidator(_version)] = Field(1, description="The version of this format.")
    name: Text | None = Field(None, description="The audit's name in reports.")

    model: Annotated[str, BeforeValidator(_target)] | None = Field(
        None, description="file.py, file.py:NAME or package.module:NAME."
    )
    script: _Command | None = Field(None, description="A program and its arguments, `-m package`, or a command.")
    # The loader sets this, and it is not a key. It is the config's folder, if that named a script or a module.
    folder: Path | None = None

    runs: Annotated[int, Field(ge=2, le=10**6), BeforeValidator(whole)] | None = Field(
        None, description="Repeats; default 5 for a model, 3 for a script, and 2 of each side with `vary`."
    )
    steps: Count | None = Field(None, description="Loop length, or the step after which a script is stopped.")
    step_on: _StepOn | None = Field(None, description="What ends a step of a script.")
    restore_files: Switch = Field(True, description="Start every run from the files as they were, and leave them so.")
    keep_outputs: Annotated[Path, BeforeValidator(values.path)] | None = Field(
        None, description="A folder for what the first run wrote, and for each file of a later run that differs."
    )
    keep_limit: values.ByteCount | None = Field(
        None, description="The most bytes of originals to keep, as in 20GB. Default 5GB."
    )
    allow_uploads: Switch = Field(False, description="Let every run log to W&B, MLflow or Comet, and push to the Hub.")
    loop: _Loop | None = Field(None, description="Default `step` if the model file defines it, else `backward`.")
    device: Annotated[str, BeforeValidator(_device)] = Field("auto", description="auto, cpu, cuda, cuda:1, ...")
    fresh: Switch = Field(
        False, description="Start a new interpreter for each run, not only for the first and the last."
    )
    timeout: Positive | None = Field(None, description="Seconds allowed for loading, and for each run.")
    seed: Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(whole)] = Field(0, description="The seed of each run.")

    init_args: tuple[Any, ...] | None = Field(None, description="Positional arguments of the class or factory.")
    init_kwargs: dict[str, Any] | None = Field(None, description="Keyword arguments of the class or factory.")
    # The loader sets this, and it is not a key. It is true if the file gives neither `init_args` nor `init_kwargs`.
    # Those from flags then amend what get_init_inputs() returns, instead of replacing it.
    keeps_init_inputs: SkipJsonSchema[bool] = False
    weights: Weights | None = None
    mode: Annotated[Literal["train", "eval"], choice("train", "eval")] | None = Field(
        None, description="Default: as the model file left it."
    )
    inputs: Annotated[tuple[Input, ...], BeforeValidator(_positional)] | None = Field(
        None, description="Positional inputs; they replace get_inputs()."
    )
    keyword_inputs: dict[str, Input] | None = Field(None, description="Keyword inputs; they replace get_inputs().")
    targets: Input | None = Field(None, description="What the loss compares the output with.")
    loss: Loss | None = None
    optimizer: Optimizer | None = None
    autocast: HalfDtype | None = Field(None, description="Run forward and the loss under torch.autocast.")
    attack: AttackSettings | None = None
    flags: Flags | None = None

    vary: Annotated[tuple[Text, ...], BeforeValidator(_changes), WithJsonSchema(_VARY_SCHEMA)] | None = Field(
        None,
        description="Compare with a variant, such as `batch` or `device=cpu`. A list makes an audit of each.",
    )
    # The loader sets this, and it is not a key. It is the one change in `vary` that this audit is about.
    variant: Annotated[InstanceOf[Variant] | None, SkipJsonSchema()] = Field(None, exclude=True)

    atol: NonNegative | None = Field(None, description="Absolute tolerance.")
    rtol: NonNegative | None = Field(None, description="Tolerance relative to the first run's value.")
    max_fraction: Share | None = Field(None, description="The share of a tensor's elements that may exceed them.")
    allow: _Allowed = Field((), description="Findings that do not fail the audit.")
    baseline: Annotated[Path, BeforeValidator(values.path)] | None = Field(
        None, description="A file of accepted findings."
    )

    forecast: _Forecast | None = Field(
        None, description="Also list what is expected to diverge on CUDA, or on the GPU that is named."
    )
    fix: Switch = Field(False, description="Try remedies, and report those that made the runs identical.")
    max_rounds: Annotated[int, Field(ge=0, le=1000), BeforeValidator(whole)] = Field(
        10, description="The most rounds of holding origins fixed."
    )
    depth: Annotated[Literal["auto", "steps", "layers", "ops"], choice("auto", "steps", "layers", "ops")] = Field(
        "auto", description="What is recorded; `auto` goes into depth in the first steps, and where runs part."
    )
    quick: Switch = Field(False, description="Stop at the first difference and name it, with no proof or sizes.")
    budget: Positive | None = Field(None, description="Seconds after which to report what is known so far.")


# These are the fields that a user may give.
KEYS = tuple(name for name in Spec.model_fields if name not in ("folder", "variant", "keeps_init_inputs"))
