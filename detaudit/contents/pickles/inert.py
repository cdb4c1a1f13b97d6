"""The stand-ins for the classes, functions and objects that a pickle names."""

from dataclasses import dataclass
from typing import Any


class Inert:
    """A stand-in that records what a pickle does to it, and does nothing else.

    A subclass stands for a class or a function. An instance notes how the pickle would have built an object: its
    arguments, its state, and the elements and entries that were added to it.
    """

    # This names the class or function that a subclass stands for, as in `collections.OrderedDict`.
    dotted_name = ""
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    state: Any
    elements: list[Any]
    entries: list[tuple[Any, Any]]

    def __new__(cls, /, *args: Any, **keywords: Any) -> "Inert":
        # The fields are set here because unpickling often skips __init__.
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
        if self.state is not None:
            # A pickle may set an object's state more than once, and none of it may be lost.
            state = (self.state, state)
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))

    def append(self, element: Any) -> None:
        self.elements.append(element)

    add = append


def stand_in(dotted_name: str) -> type[Inert]:
    """Return a stand-in for the class or function of this name."""
    return type("Inert", (Inert,), {"dotted_name": dotted_name})


def builder_of(value: Any) -> str:
    """Return the dotted name of what would have built this object, or "" if it is no stand-in."""
    if isinstance(value, Inert):
        return value.dotted_name
    return ""


@dataclass(eq=False)
class Persistent:
    """A reference to something outside the pickle, such as a tensor's storage."""

    identity: Any
