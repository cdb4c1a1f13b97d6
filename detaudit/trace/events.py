"""Events, and the values that they hold. docs/recordings.md describes the file format."""

import base64
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from detaudit.trace.sites import Site

# A value is a plain sequence, since a step has thousands. These are its fields:
#   FINGERPRINT  a hash of the elements; 0 if they cannot be read, or were not
#   STORAGE      names the memory within one run; negative for a generator
#   FORM         stands for dtype, shape and strides; a `FormLabel` note spells it out
#   OFFSET       where the tensor starts in its storage
#   PARTIAL      present only on an output that covers less than its whole storage
FINGERPRINT, STORAGE, FORM, OFFSET, PARTIAL = range(5)
Value = tuple[int, ...]
NO_STORAGE = 0  # of a value that is no tensor, or has no memory
IS_PARTIAL = (1,)  # appended to a value, as its field PARTIAL


@dataclass(frozen=True, kw_only=True)
class Header:
    """The first line of a trace: which process wrote it."""

    process: str  # a name that is the same in every run
    rank: int | None = None
    pid: int = 0
    launch: str = ""  # how it was started
    revision: int = 1


class Event(NamedTuple):
    """One thing that happened at a site."""

    site: Site
    step: int
    constants: int  # fingerprint of the arguments that are not tensors
    inputs: list[Value]
    outputs: list[Value]

    @property
    def results(self) -> int:
        """How many results a result event holds: one for each value, and one for the container around them."""
        return len(self.inputs) + bool(self.constants)

    def has_inputs_of(self, other: "Event") -> bool:
        """Are the values equal, wherever they are stored?"""
        return _contents(self.inputs) == _contents(other.inputs)


def _contents(values: list[Value]) -> list[tuple[int, int]]:
    return [(value[FINGERPRINT], value[FORM]) for value in values]


def is_partial(value: Value) -> bool:
    return len(value) > PARTIAL


def plain_value(fingerprint: int) -> Value:
    """The value of something that is no tensor."""
    return fingerprint, NO_STORAGE, 0, 0


def unread_value(storage: int) -> Value:
    """The value of memory whose content is not known yet."""
    return 0, storage, 0, 0


def is_unread(value: Value) -> bool:
    return value[STORAGE] != NO_STORAGE and not (value[FINGERPRINT] or value[FORM])


def generator_value(state: int, generator: int) -> Value:
    """The value of one of torch's generators, which differences pass through as they do through a storage."""
    return state, -generator, 0, 0


def packed(fingerprints: Sequence[int]) -> str:
    """Fingerprints as one short text. At the depth of steps, a result's values are these and their forms."""
    return base64.b64encode(struct.pack(f"<{len(fingerprints)}Q", *fingerprints)).decode()


def unpacked(text: str, forms: Sequence[int]) -> list[Value]:
    data = base64.b64decode(text, validate=True)
    if len(data) != 8 * len(forms):
        raise ValueError("the values do not fit their forms")
    fingerprints = struct.unpack(f"<{len(forms)}Q", data)
    return [(fingerprint, NO_STORAGE, form, 0) for fingerprint, form in zip(fingerprints, forms, strict=True)]
