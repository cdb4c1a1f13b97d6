"""Defines marks: comments in a graph's generated code that say which op of the user's each call comes from.

Since they are part of the code, Inductor caches them with it.
"""

import base64
import json
from dataclasses import asdict, dataclass
from typing import Any

# The prefix is also part of the cache key, so change it whenever the format of marks changes.
PREFIX = "detaudit-1:"


@dataclass(frozen=True)
class UserOp:
    """The op of the user's program that a piece of generated code came from."""

    op: str
    # Each frame is a file, a line and a function. The outermost comes first.
    frames: tuple[tuple[str, int, str], ...]
    # This is the innermost module, as Dynamo's expression for it and the name of its class.
    module: tuple[str, str] | None


@dataclass(frozen=True)
class Write:
    """A buffer that a generated kernel writes."""

    buffer: str
    # It is computed from these buffers, which existed before the kernel.
    reads: tuple[str, ...]
    # This is the one op on the way whose result can depend on the order of work. It is None if there are none or
    # several.
    source: UserOp | None
    scatters: bool


@dataclass(frozen=True)
class Mark:
    """Describes the next call of `kernel`. With no kernel, it says that the ops up to the next mark are `source`."""

    kernel: str = ""
    writes: tuple[Write, ...] = ()
    source: UserOp | None = None

    def encode(self) -> str:
        # The data is written in hex, since a quote or a path in the generated code could end a string or pass for code.
        return PREFIX + base64.b16encode(json.dumps(asdict(self)).encode()).decode()


def mark_in(line: str) -> Mark | None:
    comment, found, data = line.strip().partition(PREFIX)
    if not found or not comment.startswith("#"):
        return None
    fields = json.loads(base64.b16decode(data))
    writes = (Write(w["buffer"], tuple(w["reads"]), _source(w["source"]), w["scatters"]) for w in fields["writes"])
    return Mark(fields["kernel"], tuple(writes), _source(fields["source"]))


def _source(fields: dict[str, Any] | None) -> UserOp | None:
    if fields is None:
        return None
    module = fields["module"]
    return UserOp(fields["op"], tuple(map(tuple, fields["frames"])), module and tuple(module))
