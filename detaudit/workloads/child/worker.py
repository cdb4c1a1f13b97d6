"""The child process that runs a model. It takes one plan after another, a line of JSON each."""

import faulthandler
import gc
import json
import os
import signal
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from detaudit.errors import DetauditError, RunError, UsageError
from detaudit.record import internals
from detaudit.record.disk.watch import Watch
from detaudit.record.process.process import Process
from detaudit.record.recorder import Recorder
from detaudit.trace.plan import Plan
from detaudit.workloads.child.execution import CannotReload
from detaudit.workloads.child.job import perform
from detaudit.workloads.failures import from_exception


def record(plan: Plan, work: Callable[[Recorder], None], on_loaded: Callable[[], None] = lambda: None) -> None:
    """Record one run in this process, and leave nothing of the recorder behind."""
    process = Process(plan, on_loaded)
    process.log.frames.root = sys._getframe()
    process.undo.callback(setattr, process.log.frames, "root", None)
    # TorchScript optimises a function after its first calls, so the first run would round differently from the rest.
    with process.undo, internals.unoptimised_scripts():
        process.start()
        recorder = Recorder(process)
        recorder.install()
        work(recorder)
        process.finish()


def serve(requests: int, replies: int, stacks: str) -> None:
    for descriptor in (requests, replies):
        os.set_inheritable(descriptor, False)
    faulthandler.enable()
    if Watch.current:
        Watch.current.native.follow_torch(torch)
    with open(requests) as inbox, open(replies, "w", buffering=1) as outbox, open(stacks, "w") as dump:
        # Works even while the code is stuck outside Python.
        faulthandler.register(signal.SIGUSR1, dump, all_threads=False)
        worker = os.getpid()

        def reply(event: str, **fields: str) -> None:
            if os.getpid() != worker:  # the user's code forked, and the child came back here
                os._exit(0)
            if Watch.current and event == "done":
                Watch.current.run_ended()
            sys.stdout.flush()
            print(json.dumps({"event": event, **fields}), file=outbox)

        gc.freeze()  # so that the collection after each run does not walk all of torch
        reply("ready")
        for line in inbox:
            request = json.loads(line)
            _run(request["spec"], Plan.loads(request["plan"]), reply)
            gc.collect()  # the last model must be gone before the next is built


def _run(spec: Mapping[str, Any], plan: Plan, reply: Callable[..., None]) -> None:
    try:
        record(plan, lambda recorder: perform(spec, recorder, reload=plan.reload), lambda: reply("loaded"))
    except BaseException as raised:
        error: DetauditError = from_exception(raised)
        event = "reload" if isinstance(error, CannotReload) else "usage" if isinstance(error, UsageError) else "failed"
        reply(event, message=str(error), details=error.details if isinstance(error, RunError) else "")
    else:
        reply("done")


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
