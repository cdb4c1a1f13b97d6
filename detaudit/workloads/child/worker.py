"""The process that runs a model. It takes one request after another from the auditor."""

import faulthandler
import functools
import gc
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from detaudit.errors import CannotReload, RunError, UsageError
from detaudit.record import internals
from detaudit.record.pace.stops import LoopEnded
from detaudit.record.patching import guarded
from detaudit.record.process.process import Process
from detaudit.record.recorder import Recorder
from detaudit.trace.messages import Reply, Request, Stage
from detaudit.trace.plan import OneProcessRun, Run
from detaudit.trace.sides import SideRun
from detaudit.workloads.child.job import perform
from detaudit.workloads.child.sides import perform_side
from detaudit.workloads.failures import from_exception


def record(run: Run, work: Callable[[Recorder], None], on_loaded: Callable[[], None] = lambda: None) -> None:
    """Record one run in this process, and leave nothing of the recorder behind."""
    same_clock = run.plan.setup.same_clock
    if same_clock and run.number > 0:
        run = replace(run, clock_from=os.path.join(run.store, "clock"), reseeded=same_clock.reseeded)
    process = Process(run, on_loaded)
    process.log.frames.root = sys._getframe()
    process.undo.callback(setattr, process.log.frames, "root", None)
    # TorchScript optimises a function after its first calls, so the first run would round differently from the rest.
    with process.undo, internals.unoptimised_scripts():
        process.start()
        recorder = guarded(Recorder)(process)
        guarded(recorder.install)(process.undo)
        with suppress(LoopEnded):
            guarded(work)(recorder)
        process.finish()


def serve(descriptor: int, stacks: str) -> None:
    """Answer requests until the auditor ends this process. On SIGUSR1, write the main thread's stack to `stacks`."""
    os.set_inheritable(descriptor, False)
    faulthandler.enable()
    with Connection(descriptor) as auditor, open(stacks, "w") as dump:
        # This works even while the code is stuck outside Python.
        faulthandler.register(signal.SIGUSR1, dump, all_threads=False)
        worker_id = os.getpid()

        def reply(message: Reply) -> None:
            # The user's code may have forked, and the child process has then come back here.
            if os.getpid() != worker_id:
                os._exit(0)
            sys.stdout.flush()
            auditor.send(message)

        # This keeps the collection after each run from walking all of torch's objects.
        gc.freeze()
        reply(Stage.READY)
        while True:
            reply(_answer(auditor.recv(), lambda: reply(Stage.LOADED)))
            # The last model must be gone before the next is built.
            gc.collect()


def _answer(request: Request, on_loaded: Callable[[], None]) -> Reply:
    plan = request.run.plan
    # The auditor is told only once, however often this is called.
    loaded = functools.cache(on_loaded)

    def work(recorder: Recorder) -> None:
        if plan.setup.variant or isinstance(plan.kind, SideRun):
            perform_side(request.spec, plan, recorder, loaded)
        else:
            perform(request.spec, recorder, reload=not isinstance(plan.kind, OneProcessRun))

    try:
        record(request.run, work, loaded)
    except BaseException as raised:
        error = from_exception(raised)
        if isinstance(error, UsageError | RunError | CannotReload):
            return error
        return RunError(str(error))
    return Stage.DONE
