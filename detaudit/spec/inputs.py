"""How a spec describes one input: a generated tensor, a file, a constant, or a container of these."""

import builtins
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, GetJsonSchemaHandler, model_validator
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema

from detaudit.spec import values
from detaudit.spec.values import Dtype, File, NonNegative, Number, Section, Switch, Text, choice

MAX_DIMENSIONS = 16
TENSOR_SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".safetensors")
# This lists each kind of input, with the keys that may go with it.
_KINDS = {
    "shape": ("dtype", "init", "low", "high", "mean", "std", "fill", "requires_grad"),
    "file": ("key", "dtype", "requires_grad"),
    "data": ("dtype", "requires_grad"),
    "value": (),
    "list": (),
    "tuple": (),
    "mapping": (),
}
# This lists each way of filling a tensor, with the settings that it takes.
_INITS = {
    "normal": ("mean", "std"),
    "uniform": ("low", "high"),
    "randint": ("low", "high"),
    "full": ("fill",),
    "zeros": (),
    "ones": (),
    "arange": (),
}
_FILL_SETTINGS = ("low", "high", "mean", "std", "fill")
# These are the values that a generated tensor may have. For int64, the width of the range must itself fit the dtype.
_INTEGER_RANGES = {
    "bool": range(2),
    "uint8": range(2**8),
    "int8": range(-(2**7), 2**7),
    "int16": range(-(2**15), 2**15),
    "int32": range(-(2**31), 2**31),
    "int64": range(-(2**62), 2**62),
}
_Size = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(values.whole)]
_Shape = Annotated[tuple[_Size, ...], Field(max_length=MAX_DIMENSIONS), BeforeValidator(values.shape)]
_Init = Annotated[
    Literal["normal", "uniform", "randint", "full", "zeros", "ones", "arange"],
    choice(*_INITS, randn="normal", gaussian="normal", rand="uniform"),
]


class Input(Section):
    """One value given to the model."""

    shape: _Shape | None = Field(None, description="Generate a tensor of this shape, batch included.")
    dtype: Dtype | None = Field(None, description="Default float32, or int64 for `randint` and `arange`.")
    init: _Init | None = Field(None, description="How the tensor is filled.")
    low: Number | None = Field(None, description="Lowest value, for `uniform` and `randint`.")
    high: Number | None = Field(None, description="Upper bound, itself excluded, for `uniform` and `randint`.")
    mean: Number | None = None
    std: NonNegative | None = None
    fill: Number | None = Field(None, description="The value of every element.")
    requires_grad: Switch | None = Field(None, description="Whether gradients are taken for this input.")
    file: File | None = Field(None, description="Read a tensor from a .npy, .npz, .pt or .safetensors file.")
    key: Text | None = Field(None, description="The entry to take, where the file holds several.")
    data: Any = Field(None, description="A tensor written out as numbers in nested lists.")
    value: Any = Field(None, description="A constant, passed as it is.")
    list: "builtins.tuple[Input, ...] | None" = None
    tuple: "builtins.tuple[Input, ...] | None" = None
    mapping: "dict[str, Input] | None" = None

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, given: object) -> object:
        """Expand the short forms of an input: a list, a shape as text, or a constant."""
        if isinstance(given, dict | Input):
            return given
        if isinstance(given, list | tuple):
            return {"list": given}
        if isinstance(given, str) and values.looks_like_shape(given):
            return shorthand(given)
        return {"value": given}

    @model_validator(mode="after")
    def _check(self) -> "Input":
        given = [name for name, value in self if value is not None]
        kind = self._kind(given)
        for name in given:
            if name != kind and name not in _KINDS[kind]:
                raise ValueError(f"`{name}` does not go with `{kind}`")
        if self.file and self.file.suffix.lower() not in TENSOR_SUFFIXES:
            raise ValueError(f"cannot read tensors from {self.file.name}; use {', '.join(TENSOR_SUFFIXES)}")
        if self.data is not None:
            _data_shape(self.data)
        if self.requires_grad and self.is_integer:
            raise ValueError("only floating-point tensors have gradients")
        if self.shape is not None:
            self._check_distribution([name for name in given if name in _FILL_SETTINGS])
        return self

    def _kind(self, given: builtins.list[str]) -> str:
        """Return the one of the given keys that says what kind of input this is, or raise ValueError."""
        kinds = [name for name in given if name in _KINDS]
        if not kinds and "value" in self.model_fields_set:
            # `value: null` is an input too, and passes None.
            return "value"
        if len(kinds) != 1:
            choices = ", ".join(f"`{kind}`" for kind in _KINDS)
            raise ValueError(f"an input takes exactly one of {choices}")
        return kinds[0]

    def _check_distribution(self, settings: builtins.list[str]) -> None:
        """Raise ValueError unless the given settings fit each other, `init` and the dtype."""
        fitting_inits = [init for init, taken in _INITS.items() if set(settings) <= set(taken)]
        named = " and ".join(f"`{name}`" for name in settings)
        if self.init and self.init not in fitting_inits:
            raise ValueError(f"`init: {self.init}` does not take {named}")
        if not fitting_inits:
            raise ValueError(f"{named} do not combine")
        if self.init == "full" and self.fill is None:
            raise ValueError("`init: full` needs `fill`")
        is_normal = self.init == "normal" or "mean" in settings or "std" in settings
        if self.is_integer and is_normal:
            raise ValueError(f"{self.dtype} values cannot be normally distributed; give `low` and `high`")
        if self.low is not None and self.high is None:
            raise ValueError("`low` needs `high`")
        if self.high is not None and (self.low or 0) >= self.high:
            raise ValueError(f"`high` ({self.high:g}) is excluded, so it must be above `low` ({self.low or 0:g})")
        if self.is_integer or self.init == "randint":
            self._check_integer_bounds(settings)

    def _check_integer_bounds(self, settings: builtins.list[str]) -> None:
        dtype = self.dtype if self.dtype and self.is_integer else "int64"
        allowed = _INTEGER_RANGES[dtype]
        for name in settings:
            setting = getattr(self, name)
            # `high` is itself excluded, so it may be one past the largest value.
            extreme = setting - 1 if name == "high" else setting
            if not setting.is_integer() or not allowed.start <= extreme < allowed.stop:
                raise ValueError(f"`{name}: {setting:g}` does not fit {dtype}")

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        """Widen the JSON schema to the short forms."""
        result = handler(schema)
        own = handler.resolve_ref_schema(result)
        own["type"] = ["object", "array", "string", "number", "boolean", "null"]
        own["properties"]["shape"]["anyOf"][1:] = [{"type": ["string", "integer", "null"]}]
        return result

    @property
    def is_integer(self) -> bool:
        if self.dtype:
            return self.dtype in _INTEGER_RANGES
        return self.init in ("randint", "arange")

    def generated(self) -> Iterator["Input"]:
        """Yield every tensor in this input that is made from a shape."""
        if self.shape is not None:
            yield self
        children = self.list or self.tuple or ()
        if self.mapping:
            children = builtins.tuple(self.mapping.values())
        for child in children:
            yield from child.generated()

    @property
    def size_in_bytes(self) -> int:
        total = 0
        for tensor in self.generated():
            default_dtype = "int64" if tensor.is_integer else "float32"
            total += math.prod(tensor.shape or ()) * values.ITEM_BYTES[tensor.dtype or default_dtype]
        return total


def shorthand(text: str) -> dict[str, object]:
    """Expand `SHAPE[:DTYPE][:LOW..HIGH]` into the keys of an input."""
    shape, *rest = text.split(":")
    keys: dict[str, object] = {"shape": shape}
    if rest and ".." in rest[-1]:
        keys["low"], keys["high"] = rest.pop().split("..", 1)
    if rest:
        keys["dtype"] = ":".join(rest)
    return keys


def memory_limit() -> int | None:
    """Return the bytes of memory that this machine or its container has, or None if that is unknown."""
    try:
        limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return None
    try:
        return min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (ValueError, OSError):
        return limit


def _data_shape(data: object) -> tuple[int, ...]:
    """Return the shape of nested lists of numbers. Raise ValueError if they are ragged or hold anything else."""
    if isinstance(data, int | float):
        return ()
    if not isinstance(data, list | tuple):
        raise ValueError(f"`data` holds numbers in nested lists, not {values.shown(data)}")
    row_shapes = {_data_shape(row) for row in data}
    if len(row_shapes) > 1:
        raise ValueError("the rows of `data` differ in length")
    row_shape = row_shapes.pop() if row_shapes else ()
    return (len(data), *row_shape)
