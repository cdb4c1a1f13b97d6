"""What the auditor needs of anything that it runs."""

from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol

from detaudit.trace.plan import Plan, Run
from detaudit.written.record import Written


class FilesOfRun(NamedTuple):
    """What a run has to do with files."""

    created: tuple[str, ...] = ()  # the new paths that are there now, and that the next run could be left
    found: tuple[str, ...] = ()  # those that it read or looked for, as an earlier run had left them
    advanced: tuple[str, ...] = ()  # the found ones that it took further, as a run does that resumes
    steady: tuple[str, ...] = ()  # the found ones that have nothing to do with those
    # An advanced one was saved in training, and the run may have been stopped before its own save.
    is_resumed: bool = False
    # The run has read a file that it was left, and has found none that was saved once training had begun.
    has_loaded_cache: bool = False
    caches: tuple[str, ...] = ()  # the caches of libraries in which it read what an earlier run had put there


class Workload(Protocol):
    """Anything that can be run again from the start."""

    fresh: bool  # each run has an interpreter of its own
    plan: Plan  # what every run of it needs
    leftover_state: str  # a remark for when state from an earlier run may be the cause

    @property
    def restores_files(self) -> bool: ...

    @property
    def files(self) -> FilesOfRun:
        """Those of the latest run."""

    @property
    def written(self) -> Written | None:
        """What the latest run printed and wrote, where that is compared."""

    def rewind(self, keep: Collection[str] = ()) -> None:
        """Put the files back as they were before the audit, but for the created ones in `keep`."""

    def is_warm(self) -> bool:
        """Has the run that is under way been left files of an earlier one?"""

    def run(self, run: Run, meanwhile: Callable[[], None] = ...) -> None:
        """Leave traces in `run.folder`, or raise RunError. Call `meanwhile` often; if that raises, end the run."""
