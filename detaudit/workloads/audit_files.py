"""Starts the runs of an audit with their files followed, and has the files put back after.

Workloads use `detaudit.disk` through this module. `run_files.py` works out what a run did with files, and
`file_remarks.py` has the sentences for the user.
"""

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
from detaudit.disk.changes import Action, FileChange
from detaudit.disk.protocol import SETTINGS_VARIABLE, RunSettings, Watcher
from detaudit.disk.restore.keeper import FileKeeper
from detaudit.disk.restore.locks import lock_folder
from detaudit.disk.restore.originals import Originals
from detaudit.disk.restore.outputs import KeptOutputs
from detaudit.disk.restore.recovery import recover
from detaudit.disk.restore.rollback import roll_back_for_good, roll_back_for_next_run
from detaudit.disk.restore.scope import FileScope
from detaudit.disk.stamps import FOLDER, stamp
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
from detaudit.workloads.run_files import RunFiles
from detaudit.workloads.workload import FilesOfRun


@dataclass(frozen=True, kw_only=True)
class FilePolicy:
    """Says what is to become of the files that the runs change."""

    restores: bool = True
    # A recording has one run, which is the user's own, so it does not lock the working folder.
    is_recording: bool = False
    # The audit has already locked the working folder, and this policy serves one of its runs.
    has_turn: bool = False
    # Without originals to keep, changes are not followed at all.
    keeps_originals: bool = True
    # These two are the values of `--keep-limit` and `--keep-outputs`.
    limit: int | None = None
    outputs: Path | None = None
    # If this is not empty, it says why the kernel's filter must not be used.
    why_no_filter: str = ""


class AuditFiles:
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
        self._working_folder = os.path.realpath(working_folder)
        self._user_paths = list(user_paths)
        self._notices = file_remarks.Notices(notice)
        self._child: Child | None = None
        self._is_closed = False
        self._alarm = scratch / "alarm"
        alarm.prepare(self._alarm)
        self._outputs: KeptOutputs | None = None
        if policy.outputs:
            self._outputs = KeptOutputs(policy.outputs, scratch / "outputs", self._working_folder)

        self._folder_lock = self._lock_working_folder()
        self._recover_from_killed_audits()

        self._originals = Originals(policy.limit)
        self._scope = FileScope(self._working_folder)
        self._keeper = FileKeeper(self._scope, self._originals, self._is_part_of_run, restores=policy.restores)
        self._supervisor = Supervisor(self._keeper, str(scratch / "socket"))
        self._run_files = RunFiles(self._supervisor)
        self._why_no_filter = ""
        if policy.keeps_originals:
            self._why_no_filter = self._supervisor.begin_watching(policy.why_no_filter)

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
        self._scope.own_folders = [os.path.realpath(path) for path in (str(self._scratch), *own) if path]
        with self._supervisor.paused():
            self._run_files.run_begins()
        is_first_run = self._child is None
        if is_first_run and self._why_no_filter:
            self._notices.tell_and_remark(file_remarks.of_fallback(self._why_no_filter, self._supervisor.folder_copy))
        settings_file = self._write_settings()
        self._run_files.began = stamp(settings_file).modified
        variables = {**variables, SETTINGS_VARIABLE: settings_file, alarm.ALARM_VARIABLE: str(self._alarm)}
        following = Following(self._supervisor.launch_watched, self._keeper.paths.journal.path, self._folder_lock)
        self._child = Child(command, log, variables, folder, descriptors, following, stdin)
        return self._child

    def poll(self) -> None:
        """Say at once where originals are kept, in case detaudit is killed. Also reap the run's ended orphans."""
        if self._originals.has_any():
            self._notices.tell_once(f"keeping the originals of files that the runs change in {self._originals.folder}")
        if self._child:
            self._child.collect_orphans()

    def wait_for_late_saves(self, in_time: Callable[[], bool]) -> None:
        """Wait for the processes of a run that is over, and that may still be saving."""
        assert self._child
        token = self._child.token
        started = time.monotonic()

        def list_saves() -> list[str]:
            paths = saves.likely_saves(processes.members(token), self._scope.own_folders)
            is_long_wait = time.monotonic() - started > 2 * saves.QUIET_S
            if paths and is_long_wait:
                self._notices.tell_once(f"waiting for the program to finish writing {shown_path(paths[0])}")
            return paths

        unfinished = saves.wait_for_saves(list_saves, may_wait=lambda: in_time() and not self.is_stopped())
        self._supervisor.unfinished_files |= dict.fromkeys(unfinished)

    def finish(self, plan: Plan) -> None:
        """Sum up what a run wrote and read, after its last process has gone."""
        with self._supervisor.paused():
            self.latest = self._run_files.run_ended(has_step_limit=bool(plan.setup.steps))
            if self._outputs and _is_unaltered_run(plan, self._outputs.run_count):
                self._outputs.add_run(self._run_files.written())

    def rewind(self, keep: Collection[str] = ()) -> None:
        """Put back all but the created paths in `keep`. No process of a run may be left."""
        if not self.policy.restores:
            return
        with uninterrupted(), self._supervisor.paused():
            roll_back_for_next_run(self._keeper, self._supervisor.folder_copy, keep)
        self.latest = self.latest._replace(created=tuple(keep))

    def remove_for_now(self, paths: Collection[str]) -> None:
        """Remove these paths as a run would, so that they are put back."""
        with self._supervisor.paused():
            for path in sorted(paths, reverse=True):
                self._keeper.before(FileChange(Action.REMOVE, path, os.getpid()))
                remove = os.rmdir if stamp(path).kind == FOLDER else os.unlink
                # A folder may hold someone else's files.
                with suppress(OSError):
                    remove(path)

    def close(self) -> None:
        """Leave the files as they were before the audit, or keep their originals if the policy says not to restore."""
        if self._is_closed:
            return
        self._is_closed = True
        with uninterrupted():
            try:
                if self.policy.restores:
                    with self._supervisor.paused():
                        roll_back_for_good(self._keeper, self._supervisor.folder_copy)
                else:
                    self._originals.tidy(self._keeper.paths.kept_originals().values(), keeps_copies=False)
                if self._outputs:
                    self._outputs.deliver()
                    self._notices.remarks.append(file_remarks.of_outputs(self._outputs))
            finally:
                self._supervisor.close()
                self._keeper.paths.locks.release_all()
                if self._folder_lock is not None:
                    os.close(self._folder_lock)

    def remarks(self) -> list[str]:
        """Return what the report should say about files."""
        return [*self._notices.remarks, *file_remarks.of_audit(self._supervisor)]

    # `RunFiles` describes the next five methods.

    def left_by_run(self) -> Iterator[tuple[str, bool, bool]]:
        return self._run_files.left()

    def appended_at(self, path: str) -> int:
        return self._run_files.appended_at(path)

    def unused_creations(self) -> list[str]:
        return self._run_files.unused_creations(self.latest)

    def made_up_names(self) -> set[str]:
        return self._run_files.made_up_names()

    def has_filled_cache(self) -> bool:
        return self._run_files.has_filled_cache()

    def files_in_folder(self) -> Iterator[str]:
        return self._scope.files_modified_since(0)

    def is_warm(self) -> bool:
        """Return whether the current run was given files of an earlier one."""
        return bool(self._supervisor.given.states)

    def has_changes(self) -> bool:
        """Return whether there is any change that the next run should not find."""
        with self._supervisor.paused():
            return self.policy.restores and bool(self._keeper.paths.changed())

    def is_stopped(self) -> bool:
        """Return whether `check` would raise."""
        return bool(self._supervisor.failure or alarm.heard(self._alarm))

    def check(self) -> None:
        """Raise if following the files has failed, or if a process of the run has sounded the alarm."""
        failure = self._supervisor.failure
        # If files are not put back, the audit cannot simply begin again without the filter.
        if isinstance(failure, FilterInTheWay) and not self.policy.restores:
            raise RunError(f"{failure}; set {SECCOMP_VARIABLE}=0, so that files are followed without the kernel")
        if failure:
            raise failure
        if message := alarm.heard(self._alarm):
            raise RunError(message)

    def check_failed(self, output: str) -> None:
        """After a run has failed with this output, raise if following its files may be what made it fail."""
        if os.strerror(errno.EINTR) in output and self._supervisor.watcher is Watcher.KERNEL:
            reason = "a signal interrupted a call of the program's that the kernel was holding up"
            self._supervisor.fail(FilterInTheWay(reason))
        self.check()

    def full_disk(self, *other_folders: str) -> str:
        """Name a full disk, if there is one. It may have left a failed run no room to say why it failed."""
        written_folders = {os.path.dirname(path) for path in list(self._keeper.paths.entries)}
        for folder in (str(self._scratch), *other_folders, *sorted(written_folders)):
            if is_full(folder):
                return full_disk(folder)
        return ""

    def _lock_working_folder(self) -> int | None:
        if self.policy.is_recording or self.policy.has_turn:
            return None
        waiting = f"another audit is working in {self._working_folder}; waiting for it to end"
        return lock_folder(self._working_folder, on_waiting=lambda: self._notices.tell_once(waiting))

    def _recover_from_killed_audits(self) -> None:
        with uninterrupted():
            for recovered in recover(self._working_folder):
                for remark in file_remarks.of_recovery(recovered):
                    self._notices.tell_and_remark(remark)

    def _write_settings(self) -> str:
        """Write the settings for the processes of the next run, and return the file's path."""
        settings = RunSettings(
            socket=self._supervisor.address,
            auditor_pid=os.getpid(),
            watcher=self._supervisor.watcher,
            watches_setuid=self._supervisor.watches_setuid,
            own_folders=self._scope.own_folders,
            working_folder=self._working_folder,
            user_paths=self._user_paths,
            given_paths=list(self._supervisor.given.states),
        )
        file = self._scratch / "files.json"
        file.write_text(json.dumps(settings._asdict()))
        return str(file)

    def _is_part_of_run(self, pid: int) -> bool:
        """Return whether the process has the run's marker variable, or has made a call that was reported."""
        if self._child and processes.is_member(pid, self._child.token):
            return True
        try:
            thread_ids = [int(name) for name in os.listdir(f"/proc/{pid}/task")]
        except OSError:
            # The process has gone, so it is no other program to look out for.
            return True
        return not self._supervisor.callers.isdisjoint(thread_ids)


def _is_unaltered_run(plan: Plan, earlier_unaltered_runs: int) -> bool:
    """Return whether the program ran as its user would run it, and not with values put into it by the search."""
    if isinstance(plan.kind, SideRun):
        # Under `--vary`, only the first run of each of the two sides counts.
        return earlier_unaltered_runs < 2
    return isinstance(plan.kind, CompareRun) and not plan.holds and not plan.setup.forced
