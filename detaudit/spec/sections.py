"""The spec's nested mappings: weights, loss, optimizer, attack, backend flags and allow entries."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, GetJsonSchemaHandler, WithJsonSchema, model_validator
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema

from detaudit.causes.table import Cause
from detaudit.spec import values
from detaudit.spec.values import File, NonNegative, Positive, Section, Share, Switch, Text, choice


class _Abbreviated(Section):
    """A mapping that may be written as the value of its main key alone."""

    main_key: ClassVar[str]

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, given: object) -> object:
        if isinstance(given, str | Path):
            return {cls.main_key: given}
        return given

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        result = handler(schema)
        handler.resolve_ref_schema(result)["type"] = ["object", "string"]
        return result


class Weights(_Abbreviated):
    """A state dict to load into the model."""

    main_key = "file"
    file: File = Field(description="A .safetensors file, or one written by torch.save.")
    key: Text | None = Field(None, description="The checkpoint's entry that holds the state dict.")
    strict: Switch = Field(True, description="With false, missing and unexpected names are only remarked on.")


_LossName = Annotated[
    Literal["mse", "l1", "smooth_l1", "cross_entropy", "nll", "bce", "bce_with_logits", "model"],
    choice("mse", "l1", "smooth_l1", "cross_entropy", "nll", "bce", "bce_with_logits", "model", ce="cross_entropy"),
]


class Loss(_Abbreviated):
    """What is differentiated."""

    main_key = "name"
    name: _LossName | None = Field(None, description="A built-in loss, or `model` if the model returns its own.")
    function: Text | None = Field(None, description="A function of the model file, called with output and targets.")
    output: Text | None = Field(None, description="The part of the output to use, such as `logits` or `0`.")

    @model_validator(mode="after")
    def _check(self) -> "Loss":
        if self.name and self.function:
            raise ValueError("give `name` or `function`, not both")
        return self


class Optimizer(_Abbreviated):
    """The optimizer of the `train` loop."""

    main_key = "name"
    name: Annotated[Literal["sgd", "adam", "adamw", "rmsprop"], choice("sgd", "adam", "adamw", "rmsprop")] = "sgd"
    lr: Positive | None = Field(None, description="Default 0.01 for sgd, else 0.001.")
    momentum: NonNegative | None = None
    betas: tuple[Share, Share] | None = None
    eps: Positive | None = None
    weight_decay: NonNegative | None = None
    foreach: Switch | None = None
    fused: Switch | None = None


def _clamp(value: object) -> object:
    if value is None or value is False:
        return "none"
    if value in ("auto", "none"):
        return value
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError(f"expected [low, high], `auto` or `none`, got {values.shown(value)}")
    low, high = map(values.number, value)
    if low >= high:
        raise ValueError("the first bound must be below the second")
    return low, high


_Clamp = Annotated[
    tuple[float, float] | Literal["auto", "none"],
    BeforeValidator(_clamp),
    WithJsonSchema({"anyOf": [{"type": "array", "minItems": 2, "maxItems": 2}, {"enum": ["auto", "none"]}]}),
]


class AttackSettings(_Abbreviated):
    """The settings of the `attack` loop."""

    main_key = "method"
    method: Annotated[Literal["fgsm", "bim", "pgd", "mim"], choice("fgsm", "bim", "pgd", "mim")] = "pgd"
    norm: Annotated[Literal["linf", "l2"], choice("linf", "l2", inf="linf", l_inf="linf", **{"2": "l2"})] = "linf"
    eps: Positive = Field(8 / 255, description="How far each sample may move, in the norm.")
    step_size: Positive | None = Field(None, description="Default eps for fgsm, else eps / 4.")
    clamp: _Clamp = Field("auto", description="The valid range; `auto` is [0, 1] for an input that lies within it.")
    random_start: Switch | None = Field(None, description="Default true for pgd, else false.")
    decay: NonNegative | None = Field(None, description="The momentum factor of mim; default 1.")
    targeted: Switch = Field(False, description="Lower the loss against `targets` instead of raising it.")
    perturb: Annotated[tuple[Text, ...], Field(min_length=1)] | None = Field(
        None, description="The arguments of forward to perturb; default all that are floating-point."
    )


_Attention = Annotated[
    Literal["math", "flash", "efficient", "cudnn"],
    choice("math", "flash", "efficient", "cudnn", mem_efficient="efficient"),
]


class Flags(Section):
    """Backend settings to audit under. One left out stays as PyTorch or the model file set it."""

    cudnn_enabled: Switch | None = None
    cudnn_deterministic: Switch | None = None
    cudnn_benchmark: Switch | None = None
    mkldnn_enabled: Switch | None = None
    tf32: Switch | None = Field(None, description="TF32 in CUDA matrix products and in cuDNN.")
    deterministic_algorithms: Switch | None = Field(None, description="torch.use_deterministic_algorithms.")
    warn_only: Switch | None = Field(None, description="Its `warn_only` argument.")
    threads: Annotated[int, Field(ge=1, le=1024), BeforeValidator(values.whole)] | None = None
    attention: _Attention | None = Field(None, description="The only backend of scaled_dot_product_attention.")


def _cause(value: Any) -> str:
    word = str(value).strip().lower().replace("_", "-")
    if word not in list(Cause):
        known = [cause.value for cause in Cause]
        raise ValueError(f"unknown cause {values.shown(value)}{values.suggest_or_list(word, known)}")
    return word


class Allow(Section):
    """Accepts the findings that match every key given."""

    module: Annotated[str, Field(strict=True)] | None = Field(None, description='A glob; "" is the model itself.')
    op: Text | None = None
    cause: Annotated[Cause, BeforeValidator(_cause)] | None = None
    file: Text | None = Field(None, description="A glob.")
    output: Text | None = Field(None, description="A glob over the files that a script leaves.")
    text: Text | None = Field(None, description="A regular expression over the lines that it prints or writes.")
    reason: Annotated[str, Field(strict=True)] = Field(description="Why these findings are accepted.")

    @property
    def is_for_output(self) -> bool:
        return self.output is not None or self.text is not None

    @model_validator(mode="after")
    def _check(self) -> "Allow":
        is_for_findings = any(key is not None for key in (self.module, self.op, self.cause, self.file))
        if not is_for_findings and not self.is_for_output:
            raise ValueError("an entry needs at least one of `module`, `op`, `cause`, `file`, `output` and `text`")
        if is_for_findings and self.is_for_output:
            raise ValueError("`output` and `text` do not go with `module`, `op`, `cause` or `file`; make two entries")
        try:
            re.compile(self.text or "")
        except re.error as error:
            raise ValueError(f"`text` is no regular expression: {error}") from None
        if not self.reason.strip():
            raise ValueError("`reason` is empty; say why these findings are accepted")
        return self
