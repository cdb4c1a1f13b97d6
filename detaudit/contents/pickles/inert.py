"""What stands for the classes, functions and objects that a pickle names."""

from dataclasses import dataclass
from typing import Any


class Inert:
    """A subclass stands for a class or a function. An instance notes how the pickle would have built an object."""

    origin = ""  # This is the dotted name that a subclass stands for.
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    state: Any
    elements: list[Any]
    entries: list[tuple[Any, Any]]

    def __new__(cls, /, *args: Any, **keywords: Any) -> "Inert":
        # A pickle often leaves out __init__.
        self = super().__new__(cls)
        self.args = args
        self.keywords = keywords
        self.state = None
        self.elements = []
        self.entries = []
        return self

    def __call__(self, /, *args: Any) -> "Inert":
        return stand_in("call")(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state if self.state is None else (self.state, state)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))

    def append(self, element: Any) -> None:
        self.elements.append(element)

    add = append


def stand_in(origin: str) -> type[Inert]:
    return type("Inert", (Inert,), {"origin": origin})


def origin_of(value: Any) -> str:
    """The dotted name of what would have built this object, or nothing for any other value."""
    return value.origin if isinstance(value, Inert) else ""


@dataclass(eq=False)
class Persistent:
    """A reference to something outside the pickle, such as a tensor's storage."""

    identity: Any
