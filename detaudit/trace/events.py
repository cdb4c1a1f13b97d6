"""Events, and the values that they hold. docs/reference/recordings.md describes the file format."""

import base64
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from detaudit.trace.sites import Site

# A value describes one tensor. It is a plain tuple of integers, since a step has thousands of them.
# FINGERPRINT is a hash of the elements. It is 0 if they could not be read, or were not.
# STORAGE identifies the tensor's memory within one run. It is negative for a random generator.
# FORM stands for the dtype, shape and strides. A `FormLabel` note spells it out.
# OFFSET is where the tensor starts in its storage.
# PARTIAL is present only on an output that covers less than its whole storage.
FINGERPRINT, STORAGE, FORM, OFFSET, PARTIAL = range(5)
Value = tuple[int, ...]
# This is the STORAGE of a value that is not a tensor, or that has no memory.
NO_STORAGE = 0
# Appending this to a value gives it the field PARTIAL.
IS_PARTIAL = (1,)


@dataclass(frozen=True, kw_only=True)
class Header:
    """The first line of a trace, which says what process wrote it."""

    # Unlike the pid, this name is the same in every run.
    process: str
    rank: int | None = None
    pid: int = 0
    # This says how the process was started.
    launch: str = ""


class Event(NamedTuple):
    """One thing that happened at a site."""

    site: Site
    step: int
    # This is a fingerprint of the arguments that are not tensors.
    constants: int
    inputs: list[Value]
    outputs: list[Value]

    @property
    def results(self) -> int:
        """The number of results in a result event: one for each value, and one for the container around them."""
        containers = 1 if self.constants else 0
        return len(self.inputs) + containers

    def has_inputs_of(self, other: "Event") -> bool:
        """Return whether both events have equal inputs, regardless of where those are stored."""
        return _contents(self.inputs) == _contents(other.inputs)


def _contents(values: list[Value]) -> list[tuple[int, int]]:
    return [(value[FINGERPRINT], value[FORM]) for value in values]


def is_partial(value: Value) -> bool:
    """Return whether this output covers less than its whole storage."""
    return len(value) > PARTIAL


def plain_value(fingerprint: int) -> Value:
    """Return the value that stands for something other than a tensor."""
    return fingerprint, NO_STORAGE, 0, 0


def unread_value(storage: int) -> Value:
    """Return the value that stands for memory whose content is not known yet."""
    return 0, storage, 0, 0


def is_unread(value: Value) -> bool:
    """Return whether the value stands for memory that was not hashed, as those of `unread_value` do."""
    return value[STORAGE] != NO_STORAGE and not (value[FINGERPRINT] or value[FORM])


def generator_value(state: int, generator: int) -> Value:
    """Return the value of one of torch's generators. Differences pass through it as they do through a storage."""
    return state, -generator, 0, 0


def packed(fingerprints: Sequence[int]) -> str:
    """Encode fingerprints as one short string. At the depth of steps, a result has only these and their forms."""
    return base64.b64encode(struct.pack(f"<{len(fingerprints)}Q", *fingerprints)).decode()


def unpacked(text: str, forms: Sequence[int]) -> list[Value]:
    """Rebuild values from the output of `packed`. Raises ValueError if there is not one form for each."""
    data = base64.b64decode(text, validate=True)
    if len(data) != 8 * len(forms):
        raise ValueError("the values do not fit their forms")
    fingerprints = struct.unpack(f"<{len(forms)}Q", data)
    return [(fingerprint, NO_STORAGE, form, 0) for fingerprint, form in zip(fingerprints, forms, strict=True)]
