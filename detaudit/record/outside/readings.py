"""Logs the readings that a run takes of clocks and gauges, or gives it those of an earlier run.

A reading is identified by its function, by the line that takes it, and by how many that line has taken before.
"""

import json
import os

# `posix` still has the original functions after those in `os` are wrapped.
import posix
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from xxhash import xxh3_64_hexdigest

from detaudit.record.frames import arguments_of, is_own, is_stdlib, task_of
from detaudit.record.log.event_log import EventLog
from detaudit.trace.plan import RecordRun

UUID = "uuid"
# A line of the user's has its UUIDs replayed only if it made at most this many in the earlier run.
_MOST_NAMES = 2
# One process logs at most this many readings.
MOST_READINGS = 2_000_000
# These modules read the clock to time their waits, and do not pass it on to the program.
_WAITING = frozenset(
    {"threading", "queue", "selectors", "subprocess", "multiprocessing", "concurrent", "asyncio", "socket", "sched"}
)
_STAND_INS = ("detaudit.record.outside.clock", "detaudit.record.patching")
_OF_TASKS = "tasks"
_PLAIN = (int, float, str, bytes, tuple, Path)


class Readings:
    def __init__(self, log: EventLog, on_first: Callable[[], object]) -> None:
        """`on_first` is called at the first reading that is not part of importing a library."""
        self._log = log
        self._on_first = on_first
        self.on_label: Callable[[str], object] = lambda label: None
        self._lines: dict[tuple[object, ...], str] = {}
        self.forked()

    def forked(self) -> None:
        self._descriptors: dict[str, int] = {}
        self._earlier: dict[str, dict[str, deque[Any]]] = {}
        # This counts the readings that the user's lines take. The keys come from `_users_lines`.
        self.by_user: Counter[str] = Counter()
        self._count = 0
        self._has_told = False

    @staticmethod
    def is_programs(frame: FrameType) -> bool:
        return _caller(frame) is not None

    def is_users(self, frame: FrameType) -> bool:
        caller = _caller(frame)
        return caller is not None and self._log.frames.is_user(caller.f_code.co_filename)

    def take(self, function: str, value: Any, frame: FrameType, *, may_be_secret: bool = False) -> Any:
        """Log a reading, and return the earlier run's value, or None if there is none.

        `value` is the real reading, in a form that JSON can hold. One that `may_be_secret` is kept out of recordings.
        """
        run = self._log.run
        caller = _caller(frame)
        lines = self._users_lines(caller) if caller else ""
        if lines:
            self.by_user[lines] += 1
        if caller is None or not (run.clock_to or run.clock_from):
            return None
        if not self._has_told and not self._log.frames.is_importing(caller):
            self._has_told = True
            self._on_first()
        group, reader = self._reader(caller)
        key = f"{function} {reader} {self._line(caller)}"
        waiting = self._earlier_in(group).get(key) if run.clock_from and lines not in run.unreplayed else None
        if function == UUID and lines:
            self.on_label(value)
            # A run's name is made once. Ids for many rows may give them an order, so they are only noted.
            waiting = None if waiting and len(waiting) > _MOST_NAMES else waiting
        earlier = waiting.popleft() if waiting else None
        is_passed_around = isinstance(run.plan.kind, RecordRun)
        if run.clock_to and self._count < MOST_READINGS and not (may_be_secret and is_passed_around):
            self._count += 1
            self._write(group, key, value if earlier is None else earlier)
        return earlier

    def _users_lines(self, caller: FrameType) -> str:
        """Return the line that reads and the line that called its function, as JSON, or "" if a library reads."""
        frames = self._log.frames
        if not frames.is_user(caller.f_code.co_filename):
            return ""
        outer = caller.f_back or caller
        place = caller.f_code, caller.f_lineno, outer.f_code, outer.f_lineno, None
        if place not in self._lines:
            own = (each for each in (caller, outer) if frames.is_user(each.f_code.co_filename))
            self._lines[place] = json.dumps([[os.path.abspath(f.f_code.co_filename), f.f_lineno] for f in own])
        return self._lines[place]

    def _reader(self, caller: FrameType) -> tuple[str, str]:
        """Return the group of files that holds these readings, and a name for whoever takes them.

        Any worker may get a pool's task, so a task is named by its function and arguments.
        """
        log = self._log
        thread = log.thread()
        if (thread.pooled or log.identity.parent) and (task := task_of(caller)):
            plain = [each for each in arguments_of(task) if isinstance(each, _PLAIN)]
            return _OF_TASKS, _name_for(task.f_code.co_name, plain)
        return _name_for(log.identity.launch, log.identity.guess_name()), "thread" if thread.pooled else ""

    def _line(self, caller: FrameType) -> str:
        """Return a key for the reading function and the user's line behind it.

        The user's line counts by its text, which survives edits elsewhere in the file.
        """
        users: FrameType | None = caller
        while users is not None and not self._log.frames.is_user(users.f_code.co_filename):
            users = users.f_back
        place = caller.f_code, caller.f_lineno, users and users.f_code, users and users.f_lineno
        if place not in self._lines:
            (line,) = self._log.frames.stack(users, users.f_back) if users else (None,)
            within = "" if users is caller else caller.f_lineno
            self._lines[place] = _name_for(caller.f_code.co_name, within, line and line.source.strip())
        return self._lines[place]

    def _write(self, group: str, key: str, value: object) -> None:
        """Append a reading without buffering, since a pool ends its workers without warning."""
        with suppress(OSError):
            if group not in self._descriptors:
                path = os.path.join(self._log.run.clock_to, f"{group}-{os.getpid()}")
                self._descriptors[group] = posix.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
            posix.write(self._descriptors[group], f"{json.dumps([key, value])}\n".encode())

    def _earlier_in(self, group: str) -> dict[str, deque[Any]]:
        if group not in self._earlier:
            readings: dict[str, deque[Any]] = defaultdict(deque)
            for path in sorted(Path(self._log.run.clock_from).glob(f"{group}-*")):
                for line in path.read_bytes().splitlines():
                    # A process may have been killed in the middle of a line.
                    with suppress(ValueError):
                        key, value = json.loads(line)
                        readings[key].append(value)
            self._earlier.setdefault(group, readings)
        return self._earlier[group]


def _name_for(*parts: object) -> str:
    return xxh3_64_hexdigest(ascii(parts).encode())


def _caller(frame: FrameType) -> FrameType | None:
    """Return the frame that called the wrapped function, or None if the reading is not the program's."""
    caller: FrameType | None = frame
    while caller is not None and caller.f_globals.get("__name__") in _STAND_INS:
        caller = caller.f_back
    if caller is None or is_own(caller.f_code.co_filename):
        return None
    module = str(caller.f_globals.get("__name__")).partition(".")[0]
    return None if module in _WAITING and is_stdlib(caller.f_code.co_filename) else caller
