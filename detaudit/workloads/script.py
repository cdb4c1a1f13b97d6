"""Runs a whole program, unmodified, in a fresh interpreter each time."""

import importlib.machinery
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from detaudit.disk.keeping.originals import DEFAULT_LIMIT
from detaudit.errors import RunError, UsageError
from detaudit.interrupts import uninterrupted
from detaudit.record.heritage import with_startup
from detaudit.space import FULL
from detaudit.spec.model import Spec
from detaudit.trace.names import FOLDER_VARIABLE, PARENT_VARIABLE, PLAN_VARIABLE
from detaudit.trace.plan import AllowedOutput, CompareRun, Depth, Plan, Run, Setup, WorkloadKind
from detaudit.trace.reader import open_run, was_stopped
from detaudit.workloads.children import Child, hash_seed, how_it_ended
from detaudit.workloads.failures import from_log
from detaudit.workloads.footprint import FilePolicy, Footprint
from detaudit.workloads.standard_input import StandardInput
from detaudit.workloads.unrecorded import Lookout
from detaudit.workloads.uploads import Uploads
from detaudit.workloads.workload import FilesOfRun
from detaudit.written.files import FirstFiles, as_it_lies
from detaudit.written.lines import read_output
from detaudit.written.record import Written

# This is hardly longer than Python takes to start.
POLL_S = 0.03


class ScriptWorkload:
    """A program whose Python processes each start the recorder through a `sitecustomize` module on PYTHONPATH."""

    fresh = True
    leftover_state = ""

    def __init__(
        self,
        spec: Spec,
        folder: Path,
        policy: FilePolicy,
        node: str | None = None,
        notice: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._folder, self._cwd, self._timeout, self._node = folder, spec.folder, spec.timeout, node or ""
        self._command, own = _command(list(spec.script or ()), spec.folder or Path.cwd())
        self._variant_command = self._command
        if (variant := spec.variant) and variant.key == "script":
            self._variant_command, more = _command(list(variant.value), spec.folder or Path.cwd())
            own += more
        elif variant and variant.key == "python":
            self._variant_command = [variant.value, *self._command[1:]]
        elif variant and variant.key == "args":
            self._variant_command = [*self._command, *variant.value]
        setup = Setup(
            workload=WorkloadKind.SCRIPT,
            user_paths=own,
            steps=spec.steps,
            step_on=spec.step_on,
            allowed_output=tuple(AllowedOutput(each.output, each.text) for each in spec.allow if each.is_for_output),
        )
        self.plan = Plan(setup=setup, depth=Depth.OPS, provoke=True)
        self.uploads = Uploads(folder, allowed=spec.allow_uploads)
        # This holds the output of the latest run.
        self.log = folder / "output.log"
        self.restores_files = policy.restores
        self.written: Written | None = None
        self._first_files = FirstFiles(DEFAULT_LIMIT if policy.limit is None else policy.limit)
        # These are the failing exit statuses that the program has chosen itself, after a first run that ended with 0.
        self._statuses: set[int] = set()
        self._stdin = StandardInput()
        self._footprint_in = partial(Footprint, working_folder=spec.folder or Path.cwd(), user_paths=own, notice=notice)
        self.footprint = self._lasting_footprint = self._footprint_in(folder, policy=policy)

    @property
    def files(self) -> FilesOfRun:
        return self.footprint.latest

    def rewind(self, keep: Collection[str] = ()) -> None:
        self._end_replay()
        self._first_files.part_from(keep)
        self.footprint.rewind(keep)

    def is_warm(self) -> bool:
        return self.footprint.is_warm()

    def run(self, run: Run, meanwhile: Callable[[], None] = lambda: None) -> None:
        policy = self.footprint.policy
        if run.clock_from and not policy.restores and not policy.is_recording:
            self._begin_replay()
        with self._stdin.for_run() as stdin:
            self._run(run, meanwhile, stdin)

    def _begin_replay(self) -> None:
        """Switch to a temporary footprint that restores files, for a run that is given an earlier run's clock.

        Such a run picks the same dated folder as the earlier one. So its files are put back even where others stay.
        """
        lasting = self._lasting_footprint
        policy = replace(lasting.policy, restores=True, has_turn=True, outputs=None)
        self.footprint = self._footprint_in(Path(tempfile.mkdtemp(dir=self._folder)), policy=policy)
        self.footprint.set_aside(lasting.unused_creations())

    def _end_replay(self) -> None:
        if self.footprint is not self._lasting_footprint:
            self.footprint.close()
            self.footprint = self._lasting_footprint

    def _run(self, run: Run, meanwhile: Callable[[], None], stdin: int) -> None:
        began = time.time()
        plan_file = self._folder / "plan.pickle"
        plan_file.write_bytes(pickle.dumps(run))
        variant = run.plan.setup.variant
        command = self._variant_command if variant else self._command
        changed = variant.value if variant and variant.key == "env" else {}
        search_path = with_startup((os.environ | changed).get("PYTHONPATH", ""))
        variables = {
            **self.uploads.begin(is_variant=bool(variant)),
            **changed,
            PLAN_VARIABLE: str(plan_file),
            FOLDER_VARIABLE: run.folder,
            PARENT_VARIABLE: self._node,
            "PYTHONPATH": search_path,
            **hash_seed(run.plan),
        }
        try:
            own = [run.folder, run.store, str(self._folder)]
            child = self.footprint.start(command, self.log, variables, own=own, folder=self._cwd, stdin=stdin)
        except OSError as error:
            if error.errno in FULL:
                raise
            raise UsageError(f"cannot start {command[0]}: {error.strerror}") from None
        try:
            status = self._wait(child, run, meanwhile)
        finally:
            with uninterrupted():
                child.end()
                self.footprint.finish(run.plan)
                full = self.footprint.full_disk(run.folder) if child.process.returncode else ""
        self.footprint.check()
        # What a program does once it has been stopped is not its own fault.
        status = 0 if was_stopped(Path(run.folder)) else status or 0
        # A status without a traceback or a full disk is taken as the program's own choice. If a plain repeat of the
        # first run ends with one, it is a result to compare, and no failure.
        is_chosen = status > 0 and not full and "Traceback" not in child.tail()
        is_plain_repeat = run.number > 0 and isinstance(run.plan.kind, CompareRun) and not run.plan.holds
        if is_chosen and is_plain_repeat and not run.clock_from and not self.is_warm():
            self._statuses.add(status)
        if status and not (is_chosen and status in self._statuses):
            self.footprint.check_failed(child.tail())
            ending = f"the program {how_it_ended(status)} in run {run.number + 1}"
            raise RunError(f"{ending}, and {full}", child.tail()) if full else from_log(ending, child.tail())
        if not open_run(Path(run.folder)) and "Error in sitecustomize" in child.tail():
            raise RunError("the recorder could not start; the program needs Python 3.10+ and xxhash", child.tail())
        self.written = self._written_by(run, child, status, began)

    def _written_by(self, run: Run, child: Child, status: int, began: float) -> Written:
        """Collect what the run printed and wrote, with the ids and names in it that differ in each run."""
        written = Written(status=status, spans=[(began, time.time())], filled_cache=self.footprint.has_filled_cache())
        written.labels = {str(child.process.pid), child.token, run.folder, *self.footprint.made_up_names()}
        written.labels |= {str(trace.header.pid) for trace in open_run(Path(run.folder)).values()}
        # Experiment trackers are sent to this folder, and print its name.
        written.labels.add(f"{self._folder}/")
        read_output(self.log, written)
        is_kept = bool(run.clock_to) and not self.footprint.policy.is_recording
        if is_kept:
            self._first_files.run_begins()
        for number, (path, is_new, is_whole) in enumerate(self.footprint.left_by_run()):
            left = as_it_lies(path)
            if left and left.content and is_kept:
                left = self._first_files.keep(path, Path(run.store, "files", str(number)), is_new=is_new)
            if left:
                written.files[path] = left._replace(is_whole=is_whole, appended_at=self.footprint.appended_at(path))
        return written

    def _wait(self, child: Child, run: Run, meanwhile: Callable[[], None]) -> int | None:
        """Return the exit status, or None if one of its processes has stopped the audit."""
        deadline = time.monotonic() + (self._timeout or float("inf"))
        lookout = Lookout(child.process.pid, run.folder)
        while child.process.returncode is None and not self.footprint.is_stopped():
            if time.monotonic() > deadline:
                hint = "" if run.plan.setup.steps else "; `--steps K` stops a long program after K steps"
                raise RunError(f"run {run.number + 1} took over {self._timeout:g} s{hint}", child.tail())
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(POLL_S)
            lookout.look()
            if child.process.returncode is None:
                meanwhile()
            self.footprint.tell()
        status = child.process.returncode
        self.footprint.let_finish(lambda: time.monotonic() < deadline)
        return status

    def close(self) -> None:
        self._end_replay()
        self.footprint.close()


def _command(words: list[str], cwd: Path) -> tuple[list[str], tuple[str, ...]]:
    """Return the command to run, and the paths that count as the user's code even if they are installed."""
    program = words[0]
    if program == "-m":
        package = importlib.machinery.PathFinder.find_spec(words[1].partition(".")[0], [str(cwd), *sys.path])
        if package is None and words[1].partition(".")[0] not in sys.modules and not _is_importable(words[1]):
            raise UsageError(f"no module named `{words[1]}` in {cwd} or among the installed packages")
        places = [f"{place}{os.sep}" for place in package.submodule_search_locations or ()] if package else []
        own = places or ([package.origin] if package and package.origin else [])
        return [sys.executable, *words], () if words[1].startswith("torch.") else tuple(own)
    path = cwd / program
    if program.endswith(".py") or (path.exists() and not (path.is_file() and os.access(path, os.X_OK))):
        if not os.access(path, os.R_OK):
            raise UsageError(f"cannot read {program}: no such file, or no permission")
        return [sys.executable, *words], (str(path.absolute()),)
    # A console script of this environment is found even if the environment is not activated.
    beside_python = os.pathsep.join([os.environ.get("PATH", ""), os.path.dirname(sys.executable)])
    found = str(path) if path.is_file() else shutil.which(program, path=beside_python)
    if found is None:
        raise UsageError(f"`{program}` is neither a file nor a command; give train.py, `-m package`, or `-- COMMAND`")
    return [found, *words[1:]], ()


def _is_importable(module: str) -> bool:
    """Return whether any finder knows the module. Editable installs have finders of their own."""
    return any(finder.find_spec(module.partition(".")[0], None) for finder in sys.meta_path)
