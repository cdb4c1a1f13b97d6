"""Records the program's tests of whether a file exists, since an earlier run may have left it."""

import os.path
import pathlib
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import wrap
from detaudit.trace.events import plain_value
from detaudit.trace.sites import Kind

_EXISTENCE_TESTS = (
    (os.path, "exists"),
    (os.path, "isfile"),
    (os.path, "isdir"),
    (pathlib.Path, "exists"),
    (pathlib.Path, "is_file"),
    (pathlib.Path, "is_dir"),
)


def watch_files(undo: ExitStack, log: EventLog) -> None:
    for owner, name in _EXISTENCE_TESTS:
        wrap(undo, owner, name, partial(_record_test, log, name))


def _record_test(log: EventLog, name: str, original: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
    found = original(*args, **kwargs)
    # Frame 1 is the wrapper's.
    caller = sys._getframe(2)
    if log.frames.is_user(caller.f_code.co_filename):
        thread = log.thread()
        site = log.site(Kind.FILE, name, thread.phase, thread, caller)
        log.emit(site, 0, [plain_value(int(found))], [])
    return found
