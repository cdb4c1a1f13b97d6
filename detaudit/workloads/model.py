"""Runs a model in a child process, so that a crash or a hang ends in a message."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from detaudit.errors import DetauditError, RunError
from detaudit.spec.target import split_target
from detaudit.trace.messages import Request
from detaudit.trace.plan import OneProcessRun, Plan, Run, Setup
from detaudit.workloads.children import hash_seed
from detaudit.workloads.footprint import Footprint, uninterrupted
from detaudit.workloads.model_process import ModelProcess
from detaudit.workloads.uploads import Uploads


class ModelWorkload:
    leftover_state = "if a library keeps state from one run to the next, that may be the cause; --fresh rules it out"
    carried: tuple[str, ...] = ()
    carried_caches: tuple[str, ...] = ()

    def __init__(self, spec: Mapping[str, Any], folder: Path, notice: Callable[[str], None], *, fresh: bool) -> None:
        source, _ = split_target(spec["model"])
        self.fresh = fresh
        self.plan = Plan(setup=Setup(user_paths=(source,) if source.endswith(".py") else ()))
        self._spec, self._folder, self._notice = spec, folder, notice
        self._worker: ModelProcess | None = None
        self.uploads = Uploads(folder, allowed=bool(spec.get("allow_uploads")))
        self.footprint = Footprint(folder, Path.cwd(), spec.get("keep_limit"), self.plan.setup.user_paths, notice)

    def run(self, run: Run, meanwhile: Callable[[], None] = lambda: None) -> None:
        stays = isinstance(run.plan.kind, OneProcessRun) and run.number > 0
        if self.fresh and not stays:
            self.close()
        if not self._worker:
            self.footprint.begin(follow_reads=False)
            variables = hash_seed(run.plan) | self.uploads.begin()
            self._worker = ModelProcess(self._folder, variables, self._notice, self.footprint)
        try:
            self._worker.run(Request(spec=self._spec, run=run), meanwhile)
            self.footprint.check()
        except DetauditError as error:
            self.close(patient=False)
            self.footprint.check()
            if isinstance(error, RunError) and (full := self.footprint.full_disk()):
                raise RunError(f"{error}, and {full}", error.details) from None
            raise
        except BaseException:
            self.close(patient=False)
            raise

    def texts(self) -> dict[str, int]:
        return {}

    def is_warm(self) -> bool:
        return False

    def rewind(self) -> None:
        """What a model's runs read is not followed, so there is never a reason to."""

    def close(self, *, patient: bool = True) -> None:
        worker, self._worker = self._worker, None
        if worker is None:
            return
        try:
            if patient:
                deadline = time.monotonic() + (self._spec.get("timeout") or float("inf"))
                self.footprint.let_finish(worker.token, lambda: time.monotonic() < deadline)
        finally:
            with uninterrupted():
                worker.close()
                self.footprint.finish()
