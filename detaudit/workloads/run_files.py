"""Works out what the latest run did with files: which it wrote, and which files of earlier runs it used."""

import os
from collections.abc import Collection, Iterator

from detaudit.disk.locations import is_bytecode
from detaudit.disk.paths import folders_around
from detaudit.disk.protocol import Watcher
from detaudit.disk.restore.leftovers import GivenFiles, ReadDetector
from detaudit.disk.restore.restoring import is_changed
from detaudit.disk.stamps import ABSENT, FILE, stamp
from detaudit.disk.supervisor import Supervisor
from detaudit.errors import RunError
from detaudit.workloads import file_remarks
from detaudit.workloads.workload import FilesOfRun


class RunFiles:
    """Answers questions about the latest run, from what the supervisor has collected.

    The supervisor must be paused for `run_begins` and `run_ended`.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        # The latest run began at this time, in nanoseconds by the file system's clock.
        self.began = 0
        self._supervisor = supervisor
        self._keeper = supervisor.keeper
        self._paths = supervisor.keeper.paths
        self._scope = supervisor.keeper.scope
        self._cache_reads = ReadDetector(())
        # The latest run that has ended saved these paths after its first step, so they may be checkpoints.
        self._saved_in_training: Collection[str] = ()

    def run_begins(self) -> None:
        """Note what the run is given by earlier runs."""
        supervisor = self._supervisor
        given = self._paths.changed()
        if supervisor.folder_copy:
            given += supervisor.folder_copy.unexplained
        supervisor.begin_run(GivenFiles(given))
        self._cache_reads = ReadDetector(self._cache_samples())
        if supervisor.folder_copy:
            supervisor.folder_copy.run_begins()

    def run_ended(self, *, has_step_limit: bool) -> FilesOfRun:
        """Sum up what the run wrote and read. No process of the run may be left."""
        folder_copy = self._supervisor.folder_copy
        # Reads show in access times, so they are looked at before anything here reads a file.
        self._supervisor.given.run_ended()
        read_caches = self._read_caches()
        self._keeper.read_closes()
        if folder_copy:
            self._fail_if_any_was_read(folder_copy.unexplained)
            folder_copy.run_ended()
        self._keeper.run_ended()
        summary = self._summary(read_caches, has_step_limit=has_step_limit)
        self._saved_in_training = self._supervisor.given.changed_after_first_step
        return summary

    def written(self) -> list[str]:
        """Return the changed paths that are not as the run was given them."""
        given_states = self._supervisor.given.states
        return [path for path in self._paths.changed() if stamp(path) != given_states.get(path)]

    def left(self) -> Iterator[tuple[str, bool, bool]]:
        """Yield each path that the run changed, whether it is new, and whether it holds only that run's work."""
        if self._supervisor.watcher is Watcher.NOBODY:
            # No changes were reported, so modification times have to tell.
            for path in self._scope.files_modified_since(self.began):
                if not self._keeper.other_programs.using(path):
                    yield path, False, True
        given = self._supervisor.given
        for path, entry in list(self._paths.entries.items()):
            if self._scope.is_cached(path) or not is_changed(path, entry):
                continue
            found = stamp(path)
            is_untouched = found in (given.states.get(path), entry.before)
            if is_untouched or not entry.is_ours(found):
                continue
            is_new = entry.is_new and self._keeper.restores
            began_empty = given.states.get(path, ABSENT).size == 0
            yield path, is_new, began_empty or path in given.replaced

    def appended_at(self, path: str) -> int:
        """Return the size that the file had when the run began, if the run only appended to it, or else 0."""
        given = self._supervisor.given
        if path in given.found or path in given.replaced:
            return 0
        earlier_size = given.states.get(path, ABSENT).size
        has_grown = stamp(path).size > earlier_size
        return earlier_size if has_grown else 0

    def unused_creations(self, summary: FilesOfRun) -> list[str]:
        """Return the paths that earlier runs created, and that the run neither wrote nor found."""
        written = [path for path, _, _ in self.left()]
        used = set()
        for path in (*written, *summary.found):
            used.add(path)
            used.update(folders_around(path))
        return [path for path in summary.created if path not in used]

    def made_up_names(self) -> set[str]:
        """Return the process ids and temporary names of the run, as far as they showed in its calls."""
        names = {str(pid) for pid in self._supervisor.callers}
        for path, entry in self._paths.entries.items():
            has_random_name = entry.is_private and entry.is_new and not is_bytecode(path)
            if has_random_name and self._scope.is_temporary(path):
                names.add(os.path.basename(path))
        return names

    def has_filled_cache(self) -> bool:
        """Return whether the run added something to a library's cache."""
        states = (stamp(path) for path in self._cache_samples())
        return any(state.size > 0 and state.modified >= self.began for state in states)

    def _summary(self, read_caches: list[str], *, has_step_limit: bool) -> FilesOfRun:
        given = self._supervisor.given
        created = self._paths.created()
        # A run that `--steps` stops may resume from a checkpoint, and never get as far as the next.
        checkpoints = self._saved_in_training if has_step_limit else ()
        advanced = given.advanced(created, checkpoints)
        return FilesOfRun(
            created=created,
            found=tuple(sorted(given.found)),
            advanced=tuple(sorted(advanced)),
            is_resumed=not advanced.isdisjoint(checkpoints),
            has_loaded_cache=bool(given.read) and given.found.isdisjoint(self._saved_in_training),
            steady=tuple(sorted(given.steady(advanced))),
            caches=tuple(sorted(read_caches)),
        )

    def _cache_samples(self) -> Iterator[str]:
        for paths in self._scope.cache_samples.values():
            yield from paths

    def _read_caches(self) -> list[str]:
        """Return the caches of libraries in which the run read what an earlier run had put there."""
        caches = []
        for cache, paths in self._scope.cache_samples.items():
            if any(self._cache_reads.pop_was_read(path) for path in paths):
                caches.append(cache)
        return caches

    def _fail_if_any_was_read(self, unexplained: Collection[str]) -> None:
        """Fail the audit if the run read a file that appeared during an earlier run, and whose maker is unknown."""
        given = self._supervisor.given
        read = []
        for path in unexplained:
            if path not in given.found:
                continue
            found = stamp(path)
            if found.kind == FILE and found == given.states[path]:
                read.append(path)
        if read:
            self._supervisor.fail(RunError(file_remarks.of_unexplained_read(read)))
