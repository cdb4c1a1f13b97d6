"""What the auditor needs of anything that it runs."""

from collections.abc import Callable
from typing import Protocol

from detaudit.trace.plan import Plan, Run


class Workload(Protocol):
    """Anything that can be run again from the start."""

    fresh: bool  # each run has an interpreter of its own
    plan: Plan  # what every run of it needs
    leftover_state: str  # a remark for when state from an earlier run may be the cause

    @property
    def carried(self) -> tuple[str, ...]:
        """The paths that the latest run read or looked for, as an earlier run had left them."""

    @property
    def carried_caches(self) -> tuple[str, ...]:
        """The folders where libraries keep their caches, in which it did so."""

    def texts(self) -> dict[str, int]:
        """A fingerprint of each text file that the latest run wrote."""

    def rewind(self) -> None:
        """Put the files that the runs have written back as they were before the audit."""

    def is_warm(self) -> bool:
        """Has the run that is under way read a file that an earlier one wrote?"""

    def run(self, run: Run, meanwhile: Callable[[], None] = ...) -> None:
        """Leave traces in `run.folder`, or raise RunError. Call `meanwhile` often; if that raises, end the run."""
