"""Chooses which files of an earlier run a later run is given.

Runs start *cold*, from the files as they were before the audit. That alone would miss a cache that changes the results.
So the last run of a round is given the files that the run before it created, and is *warm* if it finds any.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from detaudit.compare.comparison import Comparison
from detaudit.compare.round import Round
from detaudit.disk.paths import is_within
from detaudit.errors import RunError
from detaudit.files import shown_path
from detaudit.findings.gaps import failed_check
from detaudit.report.model import Failure
from detaudit.report.phrases import listing
from detaudit.trace.plan import HoldKind
from detaudit.workloads.failures import with_last_line
from detaudit.workloads.workload import Workload


class WarmRuns:
    """Learns, over a whole audit, which files are worth giving to a later run."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        # Only these paths are worth giving. None means all, until more is known.
        self._wanted: Sequence[str] | None = None
        # Runs have found these paths. The dicts serve as ordered sets.
        self._found: dict[str, None] = {}
        # These paths are work in progress, such as checkpoints.
        self._advanced: dict[str, None] = {}
        # Runs change these paths, but they have turned out to be only a cache.
        self._written_caches: set[str] = set()
        # This remark is about a warm run that failed.
        self._failure = ""
        # In these caches of libraries, a run has read what an earlier one put there.
        self.caches: dict[str, None] = {}

    def files_for(self, round: Round) -> list[str]:
        """Return the files to give to a run of the round, or none if the round needs no such run."""
        if not self._workload.restores_files or round.plan.has_hold(HoldKind.FILES):
            return []
        if round.tried_warm or round.is_cut:
            return []
        do_cold_runs_differ = any(comparison.differs and not comparison.warm for comparison in round.comparisons)
        if do_cold_runs_differ and round.plan.tolerance is None:
            # The files' effect cannot be judged until the runs agree without them.
            return []
        created = self._workload.files.created
        if self._wanted is None:
            return list(created)
        wanted = set(self._wanted)
        return [path for path in created if path in wanted or any(is_within(path, folder) for folder in wanted)]

    def after_run(self) -> None:
        self._found |= dict.fromkeys(self._workload.files.found)
        self.caches |= dict.fromkeys(self._workload.files.caches)

    def counts(self, comparison: Comparison, once_more: Callable[[Sequence[str]], Comparison]) -> bool:
        """Return whether a run that was given files should be compared with the first.

        It should not if it differs and went on from where the earlier run ended, as after a checkpoint or in a queue.
        What else it found may still be a cache that changes the results, so the next such run is given only that.
        `once_more` makes another run that is given the files passed to it.
        """
        files = self._workload.files
        if not files.found:
            self._wanted = ()
        if not comparison.differs or self._written_caches.issuperset(files.advanced):
            return True
        # A cache may count its hits. Unlike work in progress, it then gives the next run the same results again.
        if not files.is_resumed and not self._advanced:
            # A queue of jobs may have run out.
            with suppress(RunError):
                if _is_alike(once_more(files.created), comparison):
                    self._written_caches.update(files.advanced)
                    return True
        self._advanced |= dict.fromkeys(files.advanced)
        is_fewer = self._wanted is None or set(files.steady) < set(self._wanted)
        self._wanted = files.steady if is_fewer else ()
        return False

    def failed(self, left: Sequence[str], error: RunError) -> Failure | None:
        """Handle a failed run that was given these files. Return the failure if it blocks a pass.

        It does if the run crashed after it had loaded a cache, since that cache is then unchecked. A program may well
        refuse to write over its earlier output, or have nothing left to do after its last checkpoint.
        """
        self._wanted = ()
        files = self._workload.files
        has_crashed = "Traceback" in error.details
        if has_crashed and files.has_loaded_cache and not files.advanced:
            return failed_check(f"the run that read what an earlier one left ({_names(files.found)})", error)
        reason = with_last_line(str(error), error.details)
        self._failure = f"a run that was left an earlier one's files ({_names(left)}) was not compared: {reason}"
        return None

    def remarks(self) -> list[str]:
        remarks = [self._failure] if self._failure else []
        if self._advanced:
            remarks.append(
                f"a run that found {_names(list(self._advanced))} changed that and gave other results. It was not "
                "compared, since it may have gone on from there"
            )
        found = [path for path in self._found if path not in self._advanced]
        if found and not self._workload.restores_files:
            remarks.append(f"later runs read what earlier ones wrote ({_names(found)}), since files were not put back")
        elif found and not self._advanced:
            remarks.append(f"one run was left the files that an earlier one created, and read {_names(found)}")
        return remarks


def _is_alike(again: Comparison, comparison: Comparison) -> bool:
    """Return whether two runs differ from the first in the same way.

    A cache's count of hits may be among what is saved, so the models' results decide if any of them differ.
    """
    if comparison.differences.model_signature:
        return again.differences.model_signature == comparison.differences.model_signature
    return again.differs and again.differences.signature == comparison.differences.signature


def _names(paths: Sequence[str]) -> str:
    return listing([shown_path(path) for path in paths], 3)
