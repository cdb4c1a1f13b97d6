"""Records the program's tests of whether a file exists, since an earlier run may have left it."""

import os.path
import pathlib
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from detaudit.record.journal import Journal
from detaudit.record.patching import wrap
from detaudit.trace.events import Kind

_TESTS = (
    (os.path, "exists"),
    (os.path, "isfile"),
    (os.path, "isdir"),
    (pathlib.Path, "exists"),
    (pathlib.Path, "is_file"),
)


def watch_files(undo: ExitStack, journal: Journal) -> None:
    for owner, name in _TESTS:
        wrap(undo, owner, name, partial(_test, journal, name))


def _test(journal: Journal, name: str, original: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
    found = original(*args, **kwargs)
    caller = sys._getframe(2)  # past the wrapper
    if journal.frames.is_user(caller.f_code.co_filename):
        lane = journal.lane()
        journal.emit(journal.mark(Kind.FILE, name, lane.phase, lane, caller), 0, [(int(found), 0, 0, 0)], [])
    return found
