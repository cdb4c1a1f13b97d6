"""Runs a model in a child process, so that a crash or a hang ends in a message."""

import contextlib
import json
import os
import re
import select
import signal
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from detaudit.errors import DetauditError, RunError, UsageError
from detaudit.record.frames import Frames
from detaudit.spec.target import split_target
from detaudit.trace.plan import Plan
from detaudit.workloads.children import Child, hash_seed, how_it_ended
from detaudit.workloads.failures import from_log
from detaudit.workloads.footprint import Footprint, uninterrupted

SLOW_LOAD_S = 30.0
POLL_S = 0.2
_SCRIPT_HINT = "If the file is a training program, use `detaudit script --steps K`"


class NeedsFresh(DetauditError):
    """The model cannot start afresh within one process."""


class ModelWorkload:
    leftover_state = "if a library keeps state from one run to the next, that may be the cause; --fresh rules it out"
    carried: tuple[str, ...] = ()
    carried_caches: tuple[str, ...] = ()

    def __init__(self, spec: Mapping[str, Any], folder: Path, notice: Callable[[str], None], *, fresh: bool) -> None:
        source, _ = split_target(spec["model"])
        self.fresh = fresh
        self.plan = Plan(user_paths=(source,) if source.endswith(".py") else ())
        self._spec, self._folder, self._notice = spec, folder, notice
        self._worker: _Worker | None = None
        self.footprint = Footprint(folder, Path.cwd(), spec.get("keep_limit"), self.plan.user_paths, notice)

    def run(self, plan: Plan) -> None:
        if self.fresh and not (plan.one_process and plan.run):
            self.close()
        if not self._worker:
            self.footprint.begin(follow_reads=False)
            self._worker = _Worker(self._folder, hash_seed(plan), self._notice, self.footprint)
        try:
            self._worker.run(self._spec, plan)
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


class _Worker:
    def __init__(
        self, folder: Path, variables: Mapping[str, str], notice: Callable[[str], None], footprint: Footprint
    ) -> None:
        self._stacks, self._notice, self._footprint = folder / "stack.txt", notice, footprint
        (their_inbox, self._requests), (self._replies, their_outbox) = os.pipe(), os.pipe()
        # -P keeps a torch.py in the working folder from standing in for torch.
        start = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r})"
        # Files are followed first, before any library takes its own reference to a function that writes.
        watch = "from detaudit.record.disk.watch import Watch; Watch()"
        serve = "import detaudit.workloads.child.worker as w"
        serve += f"; w.serve({their_inbox}, {their_outbox}, {str(self._stacks)!r})"
        command = [sys.executable, "-P", "-c", f"{start}; {watch}; {serve}"]
        variables = {**variables, **footprint.variables}
        self._child = Child(command, folder / "output.log", variables, descriptors=(their_inbox, their_outbox))
        self.token = self._child.token
        os.close(their_inbox)
        os.close(their_outbox)
        self._received = b""
        self._ready = False

    def run(self, spec: Mapping[str, Any], plan: Plan) -> None:
        self._ready = self._ready or bool(self._await("starting torch", None))
        with contextlib.suppress(BrokenPipeError), open(self._requests, "w", closefd=False) as requests:
            print(json.dumps({"spec": spec, "plan": plan.dumps()}), file=requests)
        self._await("loading", spec.get("timeout"))
        self._await(f"run {plan.run + 1}", spec.get("timeout"))

    def close(self) -> None:
        self._child.end()
        os.close(self._requests)
        os.close(self._replies)

    def _await(self, activity: str, timeout: float | None) -> dict[str, str]:
        started, slow = time.monotonic(), activity == "loading"
        while b"\n" not in self._received:
            self._footprint.tell()
            self._footprint.check()
            waited = time.monotonic() - started
            if timeout is not None and waited > timeout:
                hint = f". {_SCRIPT_HINT}" if activity == "loading" else ""
                raise RunError(f"{activity} took over {timeout:g} s{self._whereabouts()}{hint}", self._child.tail())
            if slow and waited > SLOW_LOAD_S:
                slow = False
                self._notice(f"still loading after {SLOW_LOAD_S:g} s{self._whereabouts()}. {_SCRIPT_HINT}")
            data = os.read(self._replies, 1 << 16) if select.select([self._replies], [], [], POLL_S)[0] else None
            # The pipe may stay open after a crash, in a process that the model forked.
            if data == b"" or (data is None and self._child.process.poll() is not None):
                ending = how_it_ended(self._child.process.wait())
                raise from_log(f"the model's process {ending} during {activity}", self._child.tail())
            self._received += data or b""
        line, _, self._received = self._received.partition(b"\n")
        reply: dict[str, str] = json.loads(line)
        if reply["event"] == "failed":
            raise RunError(reply["message"], reply["details"])
        if failure := {"usage": UsageError, "reload": NeedsFresh}.get(reply["event"]):
            raise failure(reply["message"])
        return reply

    def _whereabouts(self) -> str:
        """Ask the worker for its stack, and name the user's innermost line."""
        before = self._stacks.stat().st_size
        self._child.process.send_signal(signal.SIGUSR1)
        time.sleep(POLL_S)
        text = self._stacks.read_bytes()[before:].decode("unicode_escape")
        frames = Frames()
        lines = [(file, line) for file, line in re.findall(r'File "(.*)", line (\d+)', text) if frames.is_user(file)]
        return f", at {lines[0][0]}:{lines[0][1]}" if lines else ""
