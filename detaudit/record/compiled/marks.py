"""What each call in a graph's generated code stands for. It is kept there as a comment, and so is cached with it."""

import base64
import json
from dataclasses import asdict, dataclass
from typing import Any

PREFIX = "detaudit-1:"  # also part of the cache key, so change it whenever the marks change


@dataclass(frozen=True)
class UserOp:
    """The op of the user's program that a piece of generated code came from."""

    op: str
    frames: tuple[tuple[str, int, str], ...]  # file, line and function, outermost first
    module: tuple[str, str] | None  # the innermost: Dynamo's expression for it, and its class


@dataclass(frozen=True)
class Write:
    """A buffer that a generated kernel writes."""

    buffer: str
    reads: tuple[str, ...]  # the buffers from before the kernel that it is computed from
    source: UserOp | None  # the only op on the way whose result can depend on the order of work
    scatters: bool


@dataclass(frozen=True)
class Mark:
    """Describes the next call of `kernel`. With no kernel, the ops up to the next mark are those of `source`."""

    kernel: str = ""
    writes: tuple[Write, ...] = ()
    source: UserOp | None = None

    def encode(self) -> str:
        # No quote or path may reach the generated code, where it could end a string or pass for code.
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
