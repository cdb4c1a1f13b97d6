"""Runs a model in a child process, so that a crash or a hang ends in a message."""

import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from detaudit.errors import DetauditError, RunError
from detaudit.interrupts import uninterrupted
from detaudit.spec.target import split_target
from detaudit.trace.messages import Request
from detaudit.trace.plan import OneProcessRun, Plan, Run, Setup
from detaudit.workloads.audit_files import AuditFiles, FilePolicy
from detaudit.workloads.children import hash_seed
from detaudit.workloads.model_process import ModelProcess
from detaudit.workloads.uploads import Uploads
from detaudit.workloads.workload import FilesOfRun


class ModelWorkload:
    """A model from a file. Its runs share a child process, unless their plan asks for a new one.

    Once a run changes a file, each gets its own process. A file cannot be put back under code that may still count on
    it.
    """

    written = None
    # No remark is needed, since suspected leftover state is tested in new interpreters.
    leftover_state = ""

    def __init__(
        self, spec: Mapping[str, Any], folder: Path, policy: FilePolicy, notice: Callable[[str], None], *, fresh: bool
    ) -> None:
        source, _ = split_target(spec["model"])
        self.fresh = fresh
        user_paths = (source,) if source.endswith(".py") else ()
        self.plan = Plan(setup=Setup(user_paths=user_paths))
        self._spec = spec
        self._folder = folder
        self._notice = notice
        self._worker: ModelProcess | None = None
        self.uploads = Uploads(folder, allowed=bool(spec.get("allow_uploads")))
        self.restores_files = policy.restores
        self._latest_plan = self.plan
        self.audit_files = AuditFiles(folder, Path.cwd(), policy, user_paths, notice)

    @property
    def files(self) -> FilesOfRun:
        return FilesOfRun() if self._worker else self.audit_files.latest

    def run(self, run: Run, meanwhile: Callable[[], None] = lambda: None) -> None:
        if self._worker and self._needs_new_process(run):
            self._end_worker()
            self.audit_files.rewind()
        self._latest_plan = run.plan
        if not self._worker:
            variables = hash_seed(run.plan) | self.uploads.begin()
            self._worker = ModelProcess(self._folder, variables, self._notice, self.audit_files)
        try:
            self._worker.run(Request(spec=self._spec, run=run), meanwhile)
            self.audit_files.check()
            must_start_anew = self.audit_files.has_changes() and not isinstance(run.plan.kind, OneProcessRun)
            if must_start_anew:
                self.fresh = True
                self._end_worker()
        except DetauditError as error:
            self._end_worker(patient=False)
            self.audit_files.check_failed(f"{error} {getattr(error, 'details', '')}")
            if not isinstance(error, RunError):
                raise
            if full_disk := self.audit_files.full_disk():
                raise RunError(f"{error}, and {full_disk}", error.details) from None
            raise
        except BaseException:
            self._end_worker(patient=False)
            raise

    def _needs_new_process(self, run: Run) -> bool:
        if isinstance(run.plan.kind, OneProcessRun) and run.number > 0:
            return False
        return self.fresh or run.plan.fresh or self.audit_files.has_changes()

    def is_warm(self) -> bool:
        return self.audit_files.is_warm()

    def rewind(self, keep: Collection[str] = ()) -> None:
        if not self._worker:
            self.audit_files.rewind(keep)

    def close(self) -> None:
        try:
            self._end_worker()
        finally:
            self.audit_files.close()

    def _end_worker(self, *, patient: bool = True) -> None:
        """End the child process. If `patient` and its files will be kept, let it finish its saves first."""
        worker = self._worker
        if worker is None:
            return
        self._worker = None
        policy = self.audit_files.policy
        files_are_wanted = not policy.restores or policy.outputs
        try:
            if patient and files_are_wanted:
                deadline = time.monotonic() + (self._spec.get("timeout") or float("inf"))
                self.audit_files.wait_for_late_saves(lambda: time.monotonic() < deadline)
        finally:
            with uninterrupted():
                worker.close()
                self.audit_files.finish(self._latest_plan)
