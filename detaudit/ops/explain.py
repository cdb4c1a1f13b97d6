"""The text of `detaudit explain OP`."""

import difflib
import re
import textwrap

from detaudit.ops.known import KnownOp, OpRow, Seen
from detaudit.ops.rows_steady import STEADY
from detaudit.ops.seen import MACHINES
from detaudit.ops.table import DESCRIBED_TORCH, ROWS

_PREFIX = re.compile(r"^(?:(?:torch|ops|aten|linalg|nn|functional|F|Tensor|torchvision|flash_attn|backends)\.)+")
_SUFFIX = re.compile(r"(?:_backward(?:_data)?|_forward|Backward\d*)$")
_RANK = re.compile(r"[123]d")
_OVERLOAD = re.compile(r"\.(?:default|out|grad_input|src|value|reduce|two|dim|vec|Tensor|input|data)$")
# This finds the functions and layers that a row's `api` quotes.
_QUOTED_NAME = re.compile(r"`(\w\w+)[`(]")

_ALL_ROWS: tuple[OpRow, ...] = (*ROWS, *STEADY)
_MOST_SUGGESTIONS = 5
_WIDTH = 80
_DEVICE_WORDS = {"cuda": "CUDA", "cpu": "the CPU"}
_PHASE_WORDS = {"forward": "forward", "backward": "backward", "both": "forward and backward"}


def explain_op(name: str) -> str | None:
    """Return all that the table says of an op, a function or a layer, or None if it has nothing."""
    key = _key(name)
    rows = _rows_under(key) or _rows_under(_without_rank(key))
    if not rows:
        return None
    paragraphs = [_describe(row) for row in rows]
    paragraphs.append(f"This describes eager mode in {DESCRIBED_TORCH}.")
    return "\n\n".join(paragraphs)


def suggestions(name: str) -> list[str]:
    """Return up to five known names that are close to `name`, closest first."""
    spellings = {}
    for row in _ALL_ROWS:
        for spelling in _names(row):
            spellings[_key(spelling)] = spelling
    key = _key(name)
    matches = difflib.get_close_matches(key, spellings, n=_MOST_SUGGESTIONS, cutoff=0.7)
    # A key of one or two letters is part of too many others.
    if len(key) > 2:
        containing = [known for known in spellings if key in known and known not in matches]
        matches += sorted(containing, key=lambda known: (len(known), known))
    return [spellings[known] for known in matches[:_MOST_SUGGESTIONS]]


def _rows_under(key: str) -> list[OpRow]:
    """Return the rows with a name that has this key. The key may lack the rank, so that `Conv` finds `Conv2d`."""
    rows = []
    for row in _ALL_ROWS:
        keys = {_key(name) for name in _names(row)}
        if key in keys or key in map(_without_rank, keys):
            rows.append(row)
    return rows


def _names(row: OpRow) -> list[str]:
    """Return every name under which a user may look for a row."""
    return [*map(_bare, row.ops), *_QUOTED_NAME.findall(row.api), *row.names]


def _bare(name: str) -> str:
    """Strip the namespace, the overload and any `()` from a name."""
    name = name.strip().replace("::", ".").removesuffix("()")
    return _OVERLOAD.sub("", _PREFIX.sub("", name))


def _key(name: str) -> str:
    """Give one key to `AdaptiveAvgPool2d`, `F.adaptive_avg_pool2d` and `aten._adaptive_avg_pool2d_backward`."""
    return _SUFFIX.sub("", _bare(name)).replace("_", "").lower()


def _without_rank(key: str) -> str:
    return _RANK.sub("", key)


def _describe(row: OpRow) -> str:
    if isinstance(row, KnownOp):
        title = f"Can vary on {_DEVICE_WORDS[row.device]}: {row.api}"
        fields = {
            "ops": ", ".join(row.ops),
            "phase": _PHASE_WORDS[row.phase],
            "when": row.when,
            "why": row.why,
            "flag": row.flag_note,
            "help": row.advice,
            "seen": _seen_words(row, row.device),
        }
    else:
        title = f"Steady on CUDA in eager mode: {row.api}"
        fields = {"why": row.why, "seen": _seen_words(row, "cuda")}
    lines = [_wrap(title, heading="", indent=4)]
    for label, text in fields.items():
        heading = f"  {label:<7}"
        lines.append(_wrap(text, heading, indent=len(heading)))
    return "\n".join(lines)


def _seen_words(row: OpRow, device: str) -> str:
    if row.seen is Seen.NOT_RUN:
        return "not checked against the real kernel"
    return f"{row.seen} on {MACHINES[device]}"


def _wrap(text: str, heading: str, indent: int) -> str:
    """Wrap a text, with `heading` before its first line and `indent` spaces before the others."""
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=heading,
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
