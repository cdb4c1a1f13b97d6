"""Manages the files of an audit's runs: gives each run the files that it should find, and puts them back after."""

import errno
import json
import os
import subprocess
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from detaudit import processes
from detaudit.disk import saves
from detaudit.disk.changes import Act, FileChange
from detaudit.disk.keeping.copies import FolderCopy, changed_since
from detaudit.disk.keeping.journal import JournalEntry
from detaudit.disk.keeping.keeper import FileKeeper
from detaudit.disk.keeping.leftovers import GivenFiles, ReadMarks
from detaudit.disk.keeping.originals import Originals
from detaudit.disk.keeping.outputs import KeptOutputs
from detaudit.disk.keeping.recovery import recover
from detaudit.disk.keeping.restoring import is_changed, restore
from detaudit.disk.keeping.scope import FileScope
from detaudit.disk.keeping.turns import take_turn
from detaudit.disk.line import SETTINGS_VARIABLE, Hearing, RunSettings
from detaudit.disk.paths import is_within
from detaudit.disk.places import is_bytecode
from detaudit.disk.stamps import ABSENT, FILE, FOLDER, stamp
from detaudit.disk.supervisor import SECCOMP_VARIABLE, FilterInTheWay, Supervisor
from detaudit.errors import RunError
from detaudit.files import shown_path
from detaudit.interrupts import uninterrupted
from detaudit.space import full_disk, is_full
from detaudit.trace import alarm
from detaudit.trace.plan import CompareRun, Plan
from detaudit.trace.sides import SideRun
from detaudit.workloads import file_remarks
from detaudit.workloads.children import Child, Following
from detaudit.workloads.workload import FilesOfRun


@dataclass(frozen=True, kw_only=True)
class FilePolicy:
    restores: bool = True
    is_recording: bool = False  # The one run is the user's own, and no audit.
    has_turn: bool = False  # This serves one run of an audit that has already locked the folder.
    keeps_originals: bool = True
    limit: int | None = None
    outputs: Path | None = None
    no_kernel: str = ""  # If set, this says why the kernel's filter must not be used.


class Footprint:
    """All that an audit does to files. Each run goes through `start` and `finish`; `rewind` and `close` restore."""

    def __init__(
        self,
        scratch: Path,
        working_folder: Path,
        policy: FilePolicy,
        user_paths: Sequence[str],
        notice: Callable[[str], None],
    ) -> None:
        self.policy = policy
        self.latest = FilesOfRun()
        self._scratch = scratch
        self._folder = os.path.realpath(working_folder)
        self._user_paths = list(user_paths)
        self._notice = notice
        self._told: set[str] = set()
        self._remarks: list[str] = []
        self._child: Child | None = None
        self._cache_marks = ReadMarks(())
        self._saved_in_training: Collection[str] = ()  # The latest run saved these after its first step.
        self._is_closed = False
        self._began = 0  # This is when the latest run began, by the file system's clock.
        self._address = str(scratch / "line")
        self._settings_file = scratch / "files.json"
        self._alarm = scratch / "alarm"
        alarm.prepare(self._alarm)
        self._outputs = KeptOutputs(policy.outputs, scratch / "outputs", self._folder) if policy.outputs else None
        needs_turn = not (policy.is_recording or policy.has_turn)
        self._turn = take_turn(self._folder, self._tell_of_waiting) if needs_turn else None
        with uninterrupted():
            for recovered in recover(self._folder):
                self._tell_and_remark(file_remarks.of_recovery(recovered))
        self._originals = Originals(policy.limit)
        self._scope = FileScope(self._folder)
        self._keeper = FileKeeper(self._scope, self._originals, self._is_ours, restores=policy.restores)
        self._supervisor = Supervisor(self._keeper, self._address)
        self._refusal = self._supervisor.listen(policy.no_kernel) if policy.keeps_originals else ""
        if self._refusal and policy.restores:
            self._supervisor.copy = FolderCopy(self._keeper)

    def start(
        self,
        command: Sequence[str],
        log: Path,
        variables: Mapping[str, str],
        *,
        own: Sequence[str] = (),
        folder: Path | None = None,
        descriptors: Sequence[int] = (),
        stdin: int = subprocess.DEVNULL,
    ) -> Child:
        """Start the first process of a run. `own` are further folders of detaudit's, whose files are not followed."""
        self.check()
        supervisor = self._supervisor
        self._scope.own = [os.path.realpath(each) for each in (str(self._scratch), *own) if each]
        with supervisor.paused():
            unclaimed = list(supervisor.copy.unclaimed) if supervisor.copy else []
            supervisor.leftovers = GivenFiles([*self._changed(), *unclaimed])
            supervisor.callers.clear()
            self._cache_marks = ReadMarks(path for paths in self._scope.cached.values() for path in paths)
            if supervisor.copy:
                supervisor.copy.run_begins()
        if self._refusal and self._child is None:
            self._tell_and_remark([file_remarks.of_fallback(self._refusal, supervisor.copy)])
        settings = RunSettings(
            socket=self._address,
            auditor=os.getpid(),
            hearing=supervisor.hearing,
            watches_setuid=supervisor.watches_setuid,
            own=self._scope.own,
            working_folder=self._folder,
            user_paths=self._user_paths,
            left=list(supervisor.leftovers.given),
        )
        self._settings_file.write_text(json.dumps(settings._asdict()))
        self._began = stamp(str(self._settings_file)).modified
        variables = {**variables, SETTINGS_VARIABLE: str(self._settings_file), alarm.ALARM_VARIABLE: str(self._alarm)}
        watch = Following(supervisor.start, self._keeper.journal.path, self._turn)
        self._child = Child(command, log, variables, folder, descriptors, watch, stdin)
        return self._child

    def tell(self) -> None:
        """Say at once where originals are kept, in case detaudit is killed. Also reap the run's ended orphans."""
        if self._originals.used or os.path.isdir(f"{self._originals.folder}/1"):
            self._tell_once(f"keeping the originals of files that the runs change in {self._originals.folder}")
        if self._child:
            self._child.collect_orphans()

    def let_finish(self, in_time: Callable[[], bool]) -> None:
        """Wait for the processes of a run that is over, and that may still be saving."""
        assert self._child
        token, started = self._child.token, time.monotonic()

        def unfinished() -> list[str]:
            paths = saves.likely_saves(processes.members(token), self._scope.own)
            if paths and time.monotonic() - started > 2 * saves.QUIET_S:
                self._tell_once(f"waiting for the program to finish writing {shown_path(paths[0])}")
            return paths

        cut = saves.await_saves(unfinished, lambda: in_time() and not self.is_stopped())
        self._supervisor.cut |= dict.fromkeys(cut)

    def finish(self, plan: Plan) -> None:
        """Sum up what a run wrote and read, after its last process has gone."""
        supervisor, leftovers = self._supervisor, self._supervisor.leftovers
        with supervisor.paused():
            leftovers.run_ended()
            caches = [cache for cache, paths in self._scope.cached.items() if any(map(self._cache_marks.take, paths))]
            self._keeper.hear_closes()
            if supervisor.copy:
                self._stop_for_unclaimed(supervisor.copy)
                supervisor.copy.run_ended()
            self._keeper.run_ended()
            self._note_other_writers()
            created = self._created()
            # A run that `--steps` stops may resume from a checkpoint, and never get as far as the next.
            advanced = leftovers.advanced(created, self._saved_in_training if plan.setup.steps else ())
            is_resumed = bool(plan.setup.steps) and not advanced.isdisjoint(self._saved_in_training)
            has_loaded_cache = bool(leftovers.read) and leftovers.found.isdisjoint(self._saved_in_training)
            self._saved_in_training = leftovers.changed_in_training
            written = [path for path in self._changed() if stamp(path) != leftovers.given.get(path)]
            self.latest = FilesOfRun(
                created=created,
                found=tuple(sorted(leftovers.found)),
                advanced=tuple(sorted(advanced)),
                is_resumed=is_resumed,
                has_loaded_cache=has_loaded_cache,
                steady=tuple(sorted(leftovers.steady(advanced))),
                caches=tuple(sorted(caches)),
            )
            if self._outputs and _is_as_written(plan, self._outputs.runs):
                self._outputs.add_run(written)

    def left_by_run(self) -> Iterator[tuple[str, bool, bool]]:
        """Yield each path that the latest run changed, whether it is new, and whether it holds only that run's work."""
        leftovers = self._supervisor.leftovers
        if not self.policy.keeps_originals:  # No changes were reported, so go by modification times.
            changed = changed_since(self._began, self._scope)
            yield from ((path, False, True) for path in changed if not self._keeper.others.holding(path))
        for path, entry in list(self._keeper.entries.items()):
            if is_bytecode(path) or self._scope.cache_around(path) or not is_changed(path, entry):
                continue
            is_untouched = stamp(path) in (leftovers.given.get(path), entry.before)
            if entry.is_ours(stamp(path)) and not is_untouched:
                is_whole = not leftovers.given.get(path, ABSENT).size or path in leftovers.renewed
                yield path, entry.is_new and self.policy.restores, is_whole

    def appended_at(self, path: str) -> int:
        """Return the size that the file had when the latest run began, if that run only appended to it, or else 0."""
        leftovers = self._supervisor.leftovers
        given = leftovers.given.get(path, ABSENT)
        is_unseen = path not in leftovers.found and path not in leftovers.renewed
        return given.size if is_unseen and given.size < stamp(path).size else 0

    def files_in_folder(self) -> Iterator[str]:
        return changed_since(0, self._scope)

    def unused_creations(self) -> list[str]:
        """Return the paths that earlier runs created, and that the latest one neither wrote nor found."""
        used = {*(path for path, _, _ in self.left_by_run()), *self.latest.found}
        used |= {str(folder) for path in used for folder in Path(path).parents}
        return [path for path in self.latest.created if path not in used]

    def set_aside(self, paths: Collection[str]) -> None:
        """Remove these paths as a run would, so that they are put back."""
        with self._supervisor.paused():
            for path in sorted(paths, reverse=True):
                self._keeper.before(FileChange(Act.REMOVE, path, os.getpid()))
                with suppress(OSError):  # A folder may hold someone else's files.
                    (os.rmdir if stamp(path).kind == FOLDER else os.unlink)(path)

    def made_up_names(self) -> set[str]:
        """Return the process ids and temporary names of the latest run, as far as they showed in its calls."""
        private = (path for path, entry in self._keeper.entries.items() if entry.is_private and entry.is_new)
        temporary = (path for path in private if not is_bytecode(path) and self._scope.is_temporary(path))
        return {*map(str, self._supervisor.callers), *map(os.path.basename, temporary)}

    def has_filled_cache(self) -> bool:
        """Return whether the latest run added something to a library's cache."""
        cached = (stamp(path) for paths in self._scope.cached.values() for path in paths)
        return any(found.size and found.modified >= self._began for found in cached)

    def is_warm(self) -> bool:
        """Return whether the current run was given files of an earlier one."""
        return bool(self._supervisor.leftovers.given)

    def has_changes(self) -> bool:
        """Return whether there is any change that the next run should not find."""
        with self._supervisor.paused():
            return self.policy.restores and bool(self._changed())

    def is_stopped(self) -> bool:
        return bool(self._supervisor.failure or alarm.heard(self._alarm))

    def check(self) -> None:
        """Raise if following the files has failed, or if a process of the run has sounded the alarm."""
        failure = self._supervisor.failure
        if isinstance(failure, FilterInTheWay) and not self.policy.restores:  # The audit cannot simply begin again.
            raise RunError(f"{failure}; set {SECCOMP_VARIABLE}=0, so that files are followed without the kernel")
        if failure:
            raise failure
        if message := alarm.heard(self._alarm):
            raise RunError(message)

    def check_failed(self, output: str) -> None:
        """After a run has failed with this output, raise if following its files may be what made it fail."""
        if os.strerror(errno.EINTR) in output and self._supervisor.hearing is Hearing.KERNEL:
            reason = "a signal interrupted a call of the program's that the kernel was holding up"
            self._supervisor.failure = self._supervisor.failure or FilterInTheWay(reason)
        self.check()

    def full_disk(self, *others: str) -> str:
        """Name a full disk, if there is one. It may have left a failed run no room to say why it failed."""
        written = sorted({os.path.dirname(path) for path in list(self._keeper.entries)})
        return next((full_disk(each) for each in (str(self._scratch), *others, *written) if is_full(each)), "")

    def rewind(self, keep: Collection[str] = ()) -> None:
        """Put back all but the created paths in `keep`. No process of a run may be left."""
        if self.policy.restores:
            # Compiling the user's modules anew for each run would only cost time.
            self._restore([*keep, *filter(is_bytecode, self._keeper.entries)], is_last=False)
            self.latest = self.latest._replace(created=tuple(keep))

    def close(self) -> None:
        """Leave the files as they were before the audit."""
        if self._is_closed:
            return
        self._is_closed = True
        with uninterrupted():
            try:
                if self.policy.restores:
                    self._restore((), is_last=True)
                else:
                    self._originals.tidy(self._kept_of_changed().values(), keeps_copies=False)
                self._deliver_outputs()
            finally:
                self._supervisor.close()
                self._keeper.claims.release()
                if self._turn is not None:
                    os.close(self._turn)

    def remarks(self) -> list[str]:
        supervisor = self._supervisor
        remarks = [*self._remarks, *file_remarks.of_stayed(self._keeper.stayed), *list(supervisor.gaps)[:3]]
        if supervisor.copy:
            remarks += file_remarks.of_copy(supervisor.copy, self._originals.folder)
        if not self.policy.restores:
            remarks += file_remarks.of_lasting(list(supervisor.cut), self._kept_of_changed(), self._originals.folder)
        return remarks

    def _restore(self, keep: Collection[str], *, is_last: bool) -> None:
        keeper, copy = self._keeper, self._supervisor.copy
        with uninterrupted(), self._supervisor.paused():
            kept = {*keep, *(str(folder) for path in keep for folder in Path(path).parents)}
            paths = [path for path, entry in keeper.entries.items() if not (path in kept and entry.is_new)]
            stayed = restore(keeper.entries, paths, lambda path: keeper.journal.write([path]))
            for path in paths:
                entry = keeper.entries.pop(path)
                if path in stayed and not entry.is_private and not self._holds_cache(path):
                    keeper.note_stayed(path, stayed[path])
            keeper.forget_restored()
            keeper.journal.compact()
            if copy and is_last:
                copy.audit_ended()
            needed = [each.original for each in keeper.stayed.values()]
            needed += (version for versions in copy.set_aside.values() for version in versions) if copy else ()
            self._originals.tidy(needed, keeps_copies=not is_last)

    def _changed(self) -> list[str]:
        """Return the paths that are not as they were, and that a later run could come across."""
        entries = self._keeper.entries.items()
        return [path for path, entry in entries if not entry.is_private and is_changed(path, entry)]

    def _created(self) -> tuple[str, ...]:
        """Return the new paths that can stay while all else is put back. A moved original is not among them."""
        entries = self._keeper.entries
        originals = {entry.before for entry in entries.values() if entry.before.kind == FILE}
        inodes = {entry.before.inode for entry in entries.values() if entry.link}

        def is_created(path: str, entry: JournalEntry) -> bool:
            found = stamp(path)
            is_moved = found in originals or (found.kind == FILE and found.inode in inodes)
            around = [entries[folder] for folder in map(str, Path(path).parents) if folder in entries]
            has_room = all(folder.before == ABSENT or folder.before.kind == FOLDER for folder in around)
            return entry.is_new and entry.is_ours(found) and not is_moved and has_room

        return tuple(path for path in self._changed() if is_created(path, entries[path]))

    def _note_other_writers(self) -> None:
        """Mark changed files as shared if another program has them open for writing, since no close shows that yet."""
        for path in self._changed() if self.policy.restores else ():
            if any(descriptor.can_write() for descriptor in self._keeper.others.holding(path)):
                self._keeper.entries[path].is_shared = True

    def _stop_for_unclaimed(self, copy: FolderCopy) -> None:
        """Fail the audit if the run read a file that appeared during an earlier run, and whose maker is unknown."""
        leftovers = self._supervisor.leftovers
        read = [path for path in copy.unclaimed if path in leftovers.found and stamp(path) == leftovers.given[path]]
        if read := [path for path in read if stamp(path).kind == FILE and path not in copy.awaited]:
            self._supervisor.failure = self._supervisor.failure or RunError(file_remarks.of_unclaimed_read(read))

    def _kept_of_changed(self) -> dict[str, str]:
        entries = self._keeper.entries
        kept = {path: each.original for path, each in self._keeper.stayed.items() if each.original}
        return {path: entries[path].kept for path in self._changed() if entries[path].kept} | kept

    def _holds_cache(self, folder: str) -> bool:
        return any(is_within(cache, folder) for cache in self._scope.cached)

    def _deliver_outputs(self) -> None:
        if self._outputs:
            self._outputs.deliver()
            self._remarks.append(file_remarks.of_outputs(self._outputs))

    def _is_ours(self, pid: int) -> bool:
        """Return whether the process is part of the run: it has the run's marker variable, or its calls were heard."""
        if self._child and processes.is_member(pid, self._child.token):
            return True
        with suppress(OSError):
            return not self._supervisor.callers.isdisjoint(map(int, os.listdir(f"/proc/{pid}/task")))
        return True  # The process has gone.

    def _tell_of_waiting(self) -> None:
        self._notice(f"another audit is working in {self._folder}; waiting for it to end")

    def _tell_and_remark(self, texts: Sequence[str]) -> None:
        self._remarks += texts
        for text in texts:
            self._notice(text)

    def _tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._notice(text)


def _is_as_written(plan: Plan, earlier_runs: int) -> bool:
    """Return whether the program ran as its user would run it, and not with values put into it by the search."""
    is_first_of_its_side = isinstance(plan.kind, SideRun) and earlier_runs < 2
    return is_first_of_its_side or (isinstance(plan.kind, CompareRun) and not plan.holds and not plan.setup.forced)
