"""The spec's scalar types, and the validators that read them in the spellings that people use."""

import difflib
import math
import os
import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationInfo,
    WithJsonSchema,
)

ITEM_BYTES = {
    "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "complex64": 8, "complex128": 16,
    "int8": 1, "uint8": 1, "int16": 2, "int32": 4, "int64": 8, "bool": 1,
}  # fmt: skip
_DTYPE_ALIASES = {
    "half": "float16", "fp16": "float16", "f16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32",
    "f32": "float32", "double": "float64", "fp64": "float64", "f64": "float64", "cfloat": "complex64",
    "cdouble": "complex128", "short": "int16", "int": "int32", "i32": "int32", "long": "int64", "i64": "int64",
    "u8": "uint8", "boolean": "bool",
}  # fmt: skip
_DECIMAL = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_FRACTION = re.compile(rf"\s*({_DECIMAL})\s*(?:/\s*({_DECIMAL})\s*)?")
_TIMES = "[xX*,\N{MULTIPLICATION SIGN}]"


class Section(BaseModel):
    """A mapping of the spec."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, ser_json_inf_nan="constants")


@dataclass(frozen=True)
class PathContext:
    """The validation context: the folder that paths start from, and whether their files must exist."""

    folder: Path
    must_exist: bool = True

    @staticmethod
    def of(info: ValidationInfo) -> "PathContext":
        if isinstance(info.context, PathContext):
            return info.context
        return PathContext(Path.cwd())


def shown(value: object) -> str:
    """Format a value for a message, as it would be written in YAML, cut short."""
    if isinstance(value, dict):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    if value is None:
        return "`null`"
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    text = "".join(map(_printable, str(value)[:60]))
    return f"`{text}`" if text else "empty text"


def _printable(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()


def suggest(word: str, known: Iterable[str]) -> str:
    """Return the end of a message that proposes the nearest known word, or "" if none is near."""
    by_lower = {name.lower(): name for name in known}
    spelling = word[:100].strip().lower().replace("-", "_")
    close = difflib.get_close_matches(spelling, by_lower, n=1, cutoff=0.65)
    if not close:
        return ""
    return f"; did you mean `{by_lower[close[0]]}`?"


def suggest_or_list(word: str, known: Collection[str]) -> str:
    """As `suggest`, but list the known words if none is near."""
    return suggest(word, known) or f"; use {', '.join(known)}"


def number(value: object) -> float:
    """Read `0.5`, `1e-3` or `8/255`."""
    try:
        result = _as_float(value)
    except ArithmeticError:
        result = math.inf
    if not math.isfinite(result):
        raise ValueError(f"expected a finite number, got {shown(value)}")
    return result


def _as_float(value: object) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value)
    fraction = _FRACTION.fullmatch(value) if isinstance(value, str) else None
    if fraction:
        numerator, denominator = fraction.groups(default="1")
        return float(numerator) / float(denominator)
    message = f"expected a number such as 0.5, 1e-3 or 8/255, got {shown(value)}"
    if re.match(r"[-\d.]+,\d", str(value)):
        message += "; write it with a decimal point and no commas"
    raise ValueError(message)


def whole(value: object) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?[0-9]{1,30}\s*", value):
        return int(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    raise ValueError(f"expected a whole number, got {shown(value)}")


def size(value: object) -> int:
    """Read `500MB`, `2 GiB` or a number of bytes."""
    # pydantic reads only as far as it understands, so `1,5GB` would be one byte.
    if re.fullmatch(r"\s*[0-9]{1,30}(\.[0-9]+)?\s*(b|[kmgt]i?b)?\s*", str(value), re.IGNORECASE):
        return int(TypeAdapter(ByteSize).validate_python(str(value)))
    raise ValueError(f"expected a size such as 500MB or 20GB, got {shown(value)}")


def switch(value: object) -> bool:
    if isinstance(value, str) and value.strip().lower() in ("true", "false"):
        return value.strip().lower() == "true"
    if not isinstance(value, bool):
        raise ValueError(f"expected `true` or `false`, got {shown(value)}")
    return value


def choice(*known: str, **aliases: str) -> BeforeValidator:
    """Return a validator that accepts one of the `known` words or their aliases, in upper or lower case."""

    def read(value: object) -> str:
        word = ""
        if isinstance(value, str | int | float):
            word = str(value).strip().lower().replace("-", "_")
        word = aliases.get(word, word)
        if word not in known:
            raise ValueError(f"expected one of {', '.join(known)}, got {shown(value)}{suggest(word, known)}")
        return word

    return BeforeValidator(read)


def dtype(value: object) -> str:
    word = re.sub(r"^(torch|numpy|np)\.", "", str(value).strip().lower())
    word = _DTYPE_ALIASES.get(word, word)
    if word not in ITEM_BYTES:
        raise ValueError(f"unknown dtype {shown(value)}{suggest_or_list(word, ITEM_BYTES)}")
    return word


def shape(value: object) -> object:
    """Split `1x3x8x8`, `1,3,8,8` or `(1, 3, 8, 8)`; a list is left to be checked item by item."""
    if isinstance(value, list | tuple):
        return value
    text = str(value).strip().strip("()[]").strip().removesuffix(",")
    sizes = re.split(rf"\s*{_TIMES}\s*|\s+", text)
    if not all(re.fullmatch("[0-9]{1,30}", size) for size in sizes):
        raise ValueError(f"expected a shape such as 1x3x224x224, got {shown(value)}")
    return [int(size) for size in sizes]


def looks_like_shape(text: str) -> bool:
    return re.match(rf"\s*[(\[]?[0-9]+\s*({_TIMES}\s*[0-9]|:[A-Za-z])", text) is not None


def path(value: object, info: ValidationInfo) -> Path:
    """Make a path absolute. One typed with Windows' backslashes or macOS's Unicode form is found too."""
    text = str(value) if isinstance(value, str | Path) else ""
    if not text.strip() or "\0" in text:
        raise ValueError(f"expected a path, got {shown(value)}")
    chosen = _existing_spelling(os.path.expanduser(text), PathContext.of(info).folder)
    try:
        # The path must be encodable both for the file system and as UTF-8.
        os.fsencode(chosen)
        chosen.encode()
    except UnicodeEncodeError:
        raise ValueError(f"the path {chosen!a} needs UTF-8 file names and locale; try LC_ALL=C.UTF-8") from None
    return Path(chosen)


def _existing_spelling(text: str, folder: Path) -> str:
    """Return the absolute path in the spelling that exists, or else with forward slashes."""
    slashed = text.replace("\\", "/")
    for spelling in (text, slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)):
        candidate = os.path.abspath(folder / spelling)
        if os.path.exists(candidate):
            return candidate
    return os.path.abspath(folder / slashed)


def existing_file(value: object, info: ValidationInfo) -> Path:
    file = path(value, info)
    if not PathContext.of(info).must_exist:
        return file
    if os.path.isdir(file):
        raise ValueError(f"{file} is a folder, not a file")
    if not os.path.exists(file):
        try:
            neighbours = [name for name in os.listdir(file.parent) if name.isprintable()]
        except OSError:
            neighbours = []
        raise ValueError(f"no such file: {file}{suggest(file.name, neighbours)}")
    if not os.access(file, os.R_OK):
        raise ValueError(f"no permission to read {file}")
    return file


_NUMBER_SCHEMA = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": f"^{_FRACTION.pattern}$"}]}
Number = Annotated[float, BeforeValidator(number), WithJsonSchema(_NUMBER_SCHEMA)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(number), WithJsonSchema({**_NUMBER_SCHEMA, "minimum": 0})]
Positive = Annotated[
    float, Field(gt=0), BeforeValidator(number), WithJsonSchema({**_NUMBER_SCHEMA, "exclusiveMinimum": 0})
]
Share = Annotated[
    float, Field(ge=0, le=1), BeforeValidator(number), WithJsonSchema({**_NUMBER_SCHEMA, "minimum": 0, "maximum": 1})
]
Count = Annotated[int, Field(ge=1, le=10**9), BeforeValidator(whole)]
ByteCount = Annotated[int, BeforeValidator(size), WithJsonSchema({"type": ["integer", "string"], "minimum": 0})]
Switch = Annotated[bool, BeforeValidator(switch)]
Text = Annotated[str, Field(min_length=1, strict=True)]
File = Annotated[Path, BeforeValidator(existing_file)]
Dtype = Annotated[str, BeforeValidator(dtype), WithJsonSchema({"type": "string", "examples": list(ITEM_BYTES)})]
HalfDtype = Annotated[Literal["float16", "bfloat16"], choice("float16", "bfloat16"), BeforeValidator(dtype)]
