"""What the auditor needs of anything that it runs."""

from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol

from detaudit.trace.plan import Plan, Run
from detaudit.written.record import Written


class FilesOfRun(NamedTuple):
    """What a run created on disk, and which files of earlier runs it used."""

    # These new paths exist now, and could be left for the next run.
    created: tuple[str, ...] = ()
    # The run read or looked for these paths, which were as an earlier run had left them.
    found: tuple[str, ...] = ()
    # It took these found paths further, as a run does that resumes from a checkpoint.
    advanced: tuple[str, ...] = ()
    # These found paths have nothing to do with the advanced ones.
    steady: tuple[str, ...] = ()
    # An advanced path was saved during training, and the run may have been stopped before its own save.
    is_resumed: bool = False
    # The run read a file that it was left, and found none that was saved once training had begun.
    has_loaded_cache: bool = False
    # In these caches of libraries, it read what an earlier run had put there.
    caches: tuple[str, ...] = ()


class Workload(Protocol):
    """Anything that can be run again from the start."""

    # This is the plan that all of its runs are derived from.
    plan: Plan
    # This is a remark for the report, for when state from an earlier run may be the cause.
    leftover_state: str

    @property
    def fresh(self) -> bool:
        """Whether each run has an interpreter of its own."""

    @property
    def restores_files(self) -> bool:
        """Whether `rewind` puts the files back."""

    @property
    def files(self) -> FilesOfRun:
        """What the latest run did with files."""

    @property
    def written(self) -> Written | None:
        """What the latest run printed and wrote, where that is compared."""

    def rewind(self, keep: Collection[str] = ()) -> None:
        """Put the files back as they were before the audit, except for the created ones in `keep`."""

    def is_warm(self) -> bool:
        """Return whether the current run was given files of an earlier one."""

    def run(self, run: Run, meanwhile: Callable[[], None] = ...) -> None:
        """Leave traces in `run.folder`, or raise RunError. Call `meanwhile` often; if that raises, end the run."""


class IgnoresFiles:
    """The part of the `Workload` interface that is about files, for a workload whose files are not followed."""

    restores_files = False
    files = FilesOfRun()
    written = None

    def rewind(self, keep: Collection[str] = ()) -> None:
        """Do nothing, since no change to a file is known."""

    def is_warm(self) -> bool:
        return False
