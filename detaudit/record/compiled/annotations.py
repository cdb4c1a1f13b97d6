"""Defines annotations: comments in a graph's generated code that say which op of the user's each call comes from.

Since they are part of the code, Inductor caches them with it.
"""

import base64
import json
from dataclasses import asdict, dataclass
from typing import Any

# The prefix is also part of the cache key. Change it whenever the format changes, as by renaming a field below.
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
    # The buffer is computed from these buffers, which existed before the kernel.
    reads: tuple[str, ...]
    # This is the one op on the way whose result can depend on the order of work. It is None if there are none or
    # several.
    source: UserOp | None
    scatters: bool


@dataclass(frozen=True)
class Annotation:
    """Describes the next call of `kernel`. With no kernel, it says that the ops up to the next one are `source`."""

    kernel: str = ""
    writes: tuple[Write, ...] = ()
    source: UserOp | None = None

    def encode(self) -> str:
        # The data is written in hex, since a quote or a path in the generated code could end a string or pass for code.
        data = json.dumps(asdict(self)).encode()
        return PREFIX + base64.b16encode(data).decode()


def annotation_in(line: str) -> Annotation | None:
    comment, prefix, data = line.strip().partition(PREFIX)
    if not prefix or not comment.startswith("#"):
        return None
    fields = json.loads(base64.b16decode(data))
    writes = tuple(_decode_write(write) for write in fields["writes"])
    return Annotation(fields["kernel"], writes, _decode_user_op(fields["source"]))


def _decode_write(fields: dict[str, Any]) -> Write:
    return Write(fields["buffer"], tuple(fields["reads"]), _decode_user_op(fields["source"]), fields["scatters"])


def _decode_user_op(fields: dict[str, Any] | None) -> UserOp | None:
    if fields is None:
        return None
    frames = tuple(tuple(frame) for frame in fields["frames"])
    module = fields["module"]
    if module is not None:
        module = tuple(module)
    return UserOp(fields["op"], frames, module)
