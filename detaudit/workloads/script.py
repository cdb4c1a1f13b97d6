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

from detaudit.disk.restore.originals import DEFAULT_LIMIT
from detaudit.errors import RunError, UsageError
from detaudit.interrupts import uninterrupted
from detaudit.record.child_environment import with_startup
from detaudit.space import FULL
from detaudit.spec.model import Spec
from detaudit.trace.names import FOLDER_VARIABLE, PARENT_VARIABLE, PLAN_VARIABLE
from detaudit.trace.plan import AllowedOutput, CompareRun, Depth, Plan, Run, Setup, WorkloadKind
from detaudit.trace.reader import open_run, was_stopped
from detaudit.trace.sides import Variant
from detaudit.workloads.audit_files import AuditFiles, FilePolicy
from detaudit.workloads.children import Child, hash_seed, how_it_ended
from detaudit.workloads.failures import from_log
from detaudit.workloads.standard_input import StandardInput
from detaudit.workloads.unrecorded import UnrecordedFinder
from detaudit.workloads.uploads import Uploads
from detaudit.workloads.workload import FilesOfRun
from detaudit.written.appends import EarlierEnds
from detaudit.written.files import FirstFiles, as_it_lies
from detaudit.written.lines import read_output
from detaudit.written.record import LeftFile, Written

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
        self._folder = folder
        self._cwd = spec.folder
        self._timeout = spec.timeout
        self._node = node or ""
        working_folder = spec.folder or Path.cwd()
        self._command, user_paths = _command(list(spec.script or ()), working_folder)
        self._variant_command, variant_paths = _variant_command(spec.variant, self._command, working_folder)
        user_paths += variant_paths
        allowed_output = [AllowedOutput(entry.output, entry.text) for entry in spec.allow if entry.is_for_output]
        setup = Setup(
            workload=WorkloadKind.SCRIPT,
            user_paths=user_paths,
            steps=spec.steps,
            step_on=spec.step_on,
            allowed_output=tuple(allowed_output),
        )
        self.plan = Plan(setup=setup, depth=Depth.OPS, provoke=True)
        self.uploads = Uploads(folder, allowed=spec.allow_uploads)
        # This holds the output of the latest run.
        self.log = folder / "output.log"
        self.restores_files = policy.restores
        self.written: Written | None = None
        limit = DEFAULT_LIMIT if policy.limit is None else policy.limit
        self._first_files = FirstFiles(limit)
        # A run has added to each of these files, after an earlier run had begun it.
        self._appended_files: set[str] = set()
        # These are the failing exit statuses that the program has chosen itself, after a first run that ended with 0.
        self._statuses: set[int] = set()
        self._stdin = StandardInput()
        self._audit_files_in = partial(AuditFiles, working_folder=working_folder, user_paths=user_paths, notice=notice)
        self._lasting_files = self._audit_files_in(folder, policy=policy)
        self.audit_files = self._lasting_files

    @property
    def files(self) -> FilesOfRun:
        return self.audit_files.latest

    def rewind(self, keep: Collection[str] = ()) -> None:
        self._end_replay()
        self._first_files.part_from(keep)
        self.audit_files.rewind(keep)

    def is_warm(self) -> bool:
        return self.audit_files.is_warm()

    def run(self, run: Run, meanwhile: Callable[[], None] = lambda: None) -> None:
        policy = self.audit_files.policy
        if run.clock_from and not policy.restores and not policy.is_recording:
            self._begin_replay()
        with self._stdin.for_run() as stdin:
            self._run(run, meanwhile, stdin)

    def _begin_replay(self) -> None:
        """Switch to temporary `AuditFiles` that restore files, for a run that is given an earlier run's clock.

        Such a run picks the same dated folder as the earlier one. So its files are put back even where others stay.
        """
        lasting = self._lasting_files
        policy = replace(lasting.policy, restores=True, has_turn=True, outputs=None)
        self.audit_files = self._audit_files_in(Path(tempfile.mkdtemp(dir=self._folder)), policy=policy)
        self.audit_files.remove_for_now(lasting.unused_creations())

    @property
    def _is_in_replay(self) -> bool:
        return self.audit_files is not self._lasting_files

    def _end_replay(self) -> None:
        if self._is_in_replay:
            self.audit_files.close()
            self.audit_files = self._lasting_files

    def _run(self, run: Run, meanwhile: Callable[[], None], stdin: int) -> None:
        began = time.time()
        left_before = self.written.files.keys() if self.written else ()
        earlier_ends = EarlierEnds(self._appended_files.union(left_before))
        if self.written:
            # The last run's lines may be millions, and need not be held beside this run's.
            self.written = replace(self.written, lines=[])
        child = self._start(run, stdin)
        full_disk = ""
        try:
            status = self._wait(child, run, meanwhile) or 0
        finally:
            with uninterrupted():
                child.end()
                self.audit_files.finish(run.plan)
                if child.process.returncode:
                    full_disk = self.audit_files.full_disk(run.folder)
        self.audit_files.check()
        # What a program does once it has been stopped is not its own fault.
        if was_stopped(Path(run.folder)):
            status = 0
        if status:
            self._raise_unless_result(status, run, child.tail(), full_disk)
        if not open_run(Path(run.folder)) and "Error in sitecustomize" in child.tail():
            raise RunError("the recorder could not start; the program needs Python 3.10+ and xxhash", child.tail())
        written = self._printed_by(run, child, status, began)
        written.files = self._files_left_by(run, earlier_ends)
        self.written = written

    def _start(self, run: Run, stdin: int) -> Child:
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
        }
        chosen = run.plan.chosen_seed
        # Only Python can hide the variable. A shell script would see it, and might then not set a seed of its own.
        if chosen is None or chosen.is_inherited or os.path.realpath(command[0]) == os.path.realpath(sys.executable):
            variables |= hash_seed(run.plan)
        own_folders = [run.folder, run.store, str(self._folder)]
        try:
            return self.audit_files.start(command, self.log, variables, own=own_folders, folder=self._cwd, stdin=stdin)
        except OSError as error:
            if error.errno in FULL:
                raise
            raise UsageError(f"cannot start {command[0]}: {error.strerror}") from None

    def _raise_unless_result(self, status: int, run: Run, output: str, full_disk: str) -> None:
        """Raise RunError for an exit status other than 0, unless it is a result to compare.

        A status without a traceback or a full disk is taken as the program's own choice. It is a result once a plain
        repeat of the first run has ended with it.
        """
        is_chosen = status > 0 and not full_disk and "Traceback" not in output
        if is_chosen and self._is_plain_repeat(run):
            self._statuses.add(status)
        if is_chosen and status in self._statuses:
            return
        self.audit_files.check_failed(output)
        ending = f"the program {how_it_ended(status)} in run {run.number + 1}"
        if full_disk:
            raise RunError(f"{ending}, and {full_disk}", output)
        raise from_log(ending, output)

    def _is_plain_repeat(self, run: Run) -> bool:
        if not run.number or not isinstance(run.plan.kind, CompareRun):
            return False
        return not (run.plan.holds or run.clock_from or self.is_warm())

    def _printed_by(self, run: Run, child: Child, status: int, began: float) -> Written:
        """Collect what the run printed and how it ended, with the ids and names that differ in each run."""
        written = Written(status=status, spans=[(began, time.time())], filled_cache=self.audit_files.has_filled_cache())
        written.labels = {str(child.process.pid), child.token, run.folder, *self.audit_files.made_up_names()}
        written.labels |= {str(trace.header.pid) for trace in open_run(Path(run.folder)).values()}
        # Experiment trackers are sent to this folder, and print its name.
        written.labels.add(f"{self._folder}/")
        read_output(self.log, written)
        return written

    def _files_left_by(self, run: Run, earlier_ends: EarlierEnds) -> dict[str, LeftFile]:
        """Describe the files that the run has changed. Those of a round's first run are kept in its store."""
        is_kept = bool(run.clock_to) and not self.audit_files.policy.is_recording
        if is_kept:
            self._first_files.run_begins(Path(run.store, "files"))
        files = {}
        for number, (path, is_new, is_whole) in enumerate(self.audit_files.left_by_run()):
            left = as_it_lies(path)
            if left is None:
                continue
            if left.content and is_kept:
                left = self._first_files.keep(path, str(number), is_new=is_new)
            files[path] = self._with_earlier_part(path, left._replace(is_whole=is_whole), earlier_ends)
        self._appended_files.update(path for path, left in files.items() if not left.is_whole)
        return files

    def _with_earlier_part(self, path: str, left: LeftFile, earlier_ends: EarlierEnds) -> LeftFile:
        """Add to a file's description how much of it an earlier run has written."""
        if not left.is_whole:
            return left._replace(
                appended_at=self.audit_files.appended_at(path), earlier_size=earlier_ends.appended_at(path)
            )
        # The temporary `AuditFiles` of a replay know of no earlier run, and so take every file for whole.
        if not self._is_in_replay or path not in self._appended_files:
            return left
        earlier_size = earlier_ends.appended_at(path)
        if not earlier_size:
            return left
        appended_at = 0 if path in self._lasting_files.latest.found else earlier_size
        return left._replace(is_whole=False, appended_at=appended_at, earlier_size=earlier_size)

    def _wait(self, child: Child, run: Run, meanwhile: Callable[[], None]) -> int | None:
        """Return the exit status, or None if one of its processes has stopped the audit."""
        deadline = time.monotonic() + (self._timeout or float("inf"))
        finder = UnrecordedFinder(child.process.pid, run.folder)
        while child.process.returncode is None and not self.audit_files.is_stopped():
            if time.monotonic() > deadline:
                hint = "" if run.plan.setup.steps else "; `--steps K` stops a long program after K steps"
                raise RunError(f"run {run.number + 1} took over {self._timeout:g} s{hint}", child.tail())
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(POLL_S)
            finder.look()
            if child.process.returncode is None:
                meanwhile()
            self.audit_files.poll()
        status = child.process.returncode
        self.audit_files.wait_for_late_saves(lambda: time.monotonic() < deadline)
        return status

    def close(self) -> None:
        self._end_replay()
        self.audit_files.close()


def _variant_command(variant: Variant | None, command: list[str], cwd: Path) -> tuple[list[str], tuple[str, ...]]:
    """Return the command of the variant's runs, and any further paths that count as the user's code."""
    if variant is None:
        return command, ()
    if variant.key == "script":
        return _command(list(variant.value), cwd)
    if variant.key == "python":
        return [variant.value, *command[1:]], ()
    if variant.key == "args":
        return [*command, *variant.value], ()
    return command, ()


def _command(words: list[str], cwd: Path) -> tuple[list[str], tuple[str, ...]]:
    """Return the command to run, and the paths that count as the user's code even if they are installed."""
    program = words[0]
    if program == "-m":
        return [sys.executable, *words], _paths_of_module(words[1], cwd)
    path = cwd / program
    is_executable = path.is_file() and os.access(path, os.X_OK)
    if program.endswith(".py") or (path.exists() and not is_executable):
        if not os.access(path, os.R_OK):
            raise UsageError(f"cannot read {program}: no such file, or no permission")
        return [sys.executable, *words], (str(path.absolute()),)
    # A console script of this environment is found even if the environment is not activated.
    beside_python = os.pathsep.join([os.environ.get("PATH", ""), os.path.dirname(sys.executable)])
    found = str(path) if path.is_file() else shutil.which(program, path=beside_python)
    if found is None:
        raise UsageError(f"`{program}` is neither a file nor a command; give train.py, `-m package`, or `-- COMMAND`")
    return [found, *words[1:]], ()


def _paths_of_module(module: str, cwd: Path) -> tuple[str, ...]:
    """Return the paths of the package that `-m` names. Torch's launchers are not the user's code."""
    name = module.partition(".")[0]
    package = importlib.machinery.PathFinder.find_spec(name, [str(cwd), *sys.path])
    if package is None and not _is_importable(name):
        raise UsageError(f"no module named `{module}` in {cwd} or among the installed packages")
    if package is None or module.startswith("torch."):
        return ()
    if package.submodule_search_locations:
        return tuple(f"{folder}{os.sep}" for folder in package.submodule_search_locations)
    return (package.origin,) if package.origin else ()


def _is_importable(name: str) -> bool:
    """Return whether any finder knows the module. Editable installs have finders of their own."""
    return name in sys.modules or any(finder.find_spec(name, None) for finder in sys.meta_path)
