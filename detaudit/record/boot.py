"""Starts recording in each interpreter of an audited program, before the program's first line."""

import atexit
import os
import pickle
from pathlib import Path
from types import ModuleType

from detaudit.record.disk.watch import DiskWatch
from detaudit.record.intervene.plugin import install_holds
from detaudit.record.patching import when_imported
from detaudit.record.process.process import Process
from detaudit.trace.names import PARENT_VARIABLE, PLAN_VARIABLE


def start() -> None:
    """Start following files and the process now, and torch once the program has imported it."""
    DiskWatch()
    process = Process(pickle.loads(Path(os.environ[PLAN_VARIABLE]).read_bytes()))
    # An interpreter that multiprocessing spawns learns its own name only later, so its children go by its parent's.
    os.environ[PARENT_VARIABLE] = process.log.identity.guess_name()
    process.start()
    install_holds(process.undo, process.log, before_torch=True)
    atexit.register(process.undo.close)
    atexit.register(process.finish)

    def record_torch(torch: ModuleType) -> None:
        from detaudit.record.recorder import Recorder

        Recorder(process).install(process.undo)
        # Exit handlers run in reverse order. Registering again makes this run before torch's shut the devices down.
        atexit.register(process.finish)

    when_imported(process.undo, "torch", record_torch)
