"""The plugin for files: it records saves, and tests of whether a file exists, which an earlier run may have left."""

import os.path
import pathlib
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import wrap
from detaudit.record.plugins import ProcessPlugin
from detaudit.trace.events import plain_value
from detaudit.trace.plan import Plan
from detaudit.trace.sites import Kind

_EXISTENCE_TESTS = (
    (os.path, "exists"),
    (os.path, "isfile"),
    (os.path, "isdir"),
    (pathlib.Path, "exists"),
    (pathlib.Path, "is_file"),
    (pathlib.Path, "is_dir"),
)


class FilesPlugin(ProcessPlugin):
    @staticmethod
    def is_needed(plan: Plan) -> bool:
        return plan.follows_python

    def install(self, undo: ExitStack) -> None:
        log = self.host.log
        for owner, name in _EXISTENCE_TESTS:
            wrap(undo, owner, name, partial(_record_test, log, name))
        if log.plan.finds_models:
            self.host.saves.install(undo)


def _record_test(log: EventLog, name: str, original: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
    found = original(*args, **kwargs)
    # Frame 1 is the wrapper's.
    caller = sys._getframe(2)
    if log.frames.is_user(caller.f_code.co_filename):
        thread = log.thread()
        site = log.site(Kind.FILE, name, thread.phase, thread, caller)
        log.emit(site, 0, [plain_value(int(found))], [])
    return found
