"""Starts recording in each interpreter of an audited program, before the program's first line."""

import atexit
import os
from pathlib import Path
from types import ModuleType

from detaudit.record.disk.watch import Watch
from detaudit.record.log.event_log import PARENT_VARIABLE
from detaudit.record.patching import when_imported
from detaudit.record.process.process import Process
from detaudit.trace.plan import PLAN_VARIABLE, Plan


def start() -> None:
    watch = Watch()
    process = Process(Plan.loads(Path(os.environ[PLAN_VARIABLE]).read_text()))
    # An interpreter that multiprocessing spawns learns its own name only later, so its children go by its parent's.
    os.environ[PARENT_VARIABLE] = process.log.guess_name()
    process.start()
    atexit.register(process.undo.close)
    atexit.register(process.finish)

    def record_torch(torch: ModuleType) -> None:
        from detaudit.record.recorder import Recorder

        watch.native.follow_torch(torch)
        Recorder(process).install()
        # Registered again, to run before torch's own handlers shut the devices down.
        atexit.register(process.finish)

    when_imported(process.undo, "torch", record_torch)
