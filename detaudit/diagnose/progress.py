"""Defines how an audit reports its progress while it runs."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, kw_only=True)
class Position:
    """How far a round has come."""

    purpose: str
    # Runs are numbered from 1 here.
    number: int
    runs: int
    # The run has reached `step`. It will make `steps` in all, if that is known.
    step: int = 0
    steps: int | None = None
    # The time left in the round is estimated from the runs so far.
    seconds_left: float | None = None
    budget_left: float | None = None


class Progress(Protocol):
    def show(self, position: Position) -> None: ...

    def notice(self, text: str) -> None:
        """Say something that the user must know."""

    def found(self, text: str) -> None:
        """Announce a difference or an origin, ahead of the report."""


class Silent:
    def show(self, position: Position) -> None: ...

    def notice(self, text: str) -> None: ...

    def found(self, text: str) -> None: ...
