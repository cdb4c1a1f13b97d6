"""The text of `detaudit explain OP`."""

import difflib
import re
import textwrap
from collections import defaultdict

from detaudit.ops.known import KnownOp, Seen, SteadyOp
from detaudit.ops.rows_steady import STEADY
from detaudit.ops.seen import MACHINES
from detaudit.ops.table import DESCRIBED, ROWS

_PREFIX = re.compile(r"^(?:(?:torch|ops|aten|linalg|nn|functional|F|Tensor|torchvision|flash_attn|backends)\.)+")
_SUFFIX = re.compile(r"(?:_backward(?:_data)?|_forward|Backward\d*)$")
_RANK = re.compile(r"[123]d")
_OVERLOAD = re.compile(r"\.(?:default|out|grad_input|src|value|reduce|two|dim|vec|Tensor|input|data)$")


def _bare(name: str) -> str:
    """Strip the namespace, the overload and any `()` from a name."""
    name = name.strip().replace("::", ".").removesuffix("()")
    return _OVERLOAD.sub("", _PREFIX.sub("", name))


def _key(name: str) -> str:
    """Give one key to `AdaptiveAvgPool2d`, `F.adaptive_avg_pool2d` and `aten._adaptive_avg_pool2d_backward`."""
    return _SUFFIX.sub("", _bare(name)).replace("_", "").lower()


def _names(row: KnownOp | SteadyOp) -> list[str]:
    return [*map(_bare, row.ops), *re.findall(r"`(\w\w+)[`(]", row.api), *row.names]


def _index() -> dict[str, list[KnownOp | SteadyOp]]:
    """Map each key to its rows. A row is also listed without its rank, so that `Conv` finds `Conv2d`."""
    index: dict[str, list[KnownOp | SteadyOp]] = defaultdict(list)
    for row in _ALL:
        keys = {_key(name) for name in _names(row)}
        for key in keys | {_RANK.sub("", key) for key in keys}:
            index[key].append(row)
    return dict(index)


_ALL: tuple[KnownOp | SteadyOp, ...] = (*ROWS, *STEADY)
_INDEX = _index()


def explain_op(name: str) -> str | None:
    """Return all that the table says of an op, a function or a layer, or None if it has nothing."""
    key = _key(name)
    rows = _INDEX.get(key) or _INDEX.get(_RANK.sub("", key))
    return "\n\n".join([*map(_describe, rows), f"This describes eager mode in {DESCRIBED}."]) if rows else None


def suggestions(name: str) -> list[str]:
    """Return up to five known names that are close to `name`, closest first."""
    spellings = {_key(known): known for row in _ALL for known in _names(row)}
    key = _key(name)
    close = difflib.get_close_matches(key, spellings, n=5, cutoff=0.7)
    containing = sorted((known for known in spellings if len(key) > 2 and key in known), key=lambda k: (len(k), k))
    return [spellings[known] for known in dict.fromkeys(close + containing)][:5]


def _describe(row: KnownOp | SteadyOp) -> str:
    if isinstance(row, SteadyOp):
        title = f"Steady on CUDA in eager mode: {row.api}"
        fields = {"why": row.why, "seen": _seen(row, "cuda")}
    else:
        place = "CUDA" if row.device == "cuda" else "the CPU"
        title = f"Can vary on {place}: {row.api}"
        fields = {
            "ops": ", ".join(row.ops),
            "phase": "forward and backward" if row.phase == "both" else row.phase,
            "when": row.when,
            "why": row.why,
            "flag": row.flag_note,
            "help": row.advice,
            "seen": _seen(row, row.device),
        }
    lines = [_wrap(title, "", "    ")]
    lines += [_wrap(text, f"  {label:<7}", " " * 9) for label, text in fields.items()]
    return "\n".join(lines)


def _seen(row: KnownOp | SteadyOp, device: str) -> str:
    if row.seen is Seen.NOT_RUN:
        return "not checked against the real kernel"
    return f"{row.seen} on {MACHINES[device]}"


def _wrap(text: str, first: str, rest: str) -> str:
    return textwrap.fill(
        text, 80, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )
