"""What an audit tells while it runs."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, kw_only=True)
class Position:
    """How far a round has come."""

    purpose: str
    number: int  # of the run, from 1
    runs: int
    step: int = 0  # that it has reached
    steps: int | None = None  # that it will make, if that is known
    seconds_left: float | None = None  # in the round, by the runs so far
    budget_left: float | None = None


class Progress(Protocol):
    def show(self, position: Position) -> None: ...

    def notice(self, text: str) -> None:
        """Say something that the user must know."""

    def found(self, text: str) -> None:
        """Tell of a difference or an origin, ahead of the report."""


class Silent:
    def show(self, position: Position) -> None: ...

    def notice(self, text: str) -> None: ...

    def found(self, text: str) -> None: ...
