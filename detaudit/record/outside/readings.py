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
_MOST_UUIDS = 2
# One process logs at most this many readings.
_MOST_READINGS = 2_000_000
# These modules read the clock to time their waits, and do not pass it on to the program.
_WAITING_MODULES = frozenset(
    {"threading", "queue", "selectors", "subprocess", "multiprocessing", "concurrent", "asyncio", "socket", "sched"}
)
# The frames of these modules lie between the program's call and `Readings`.
_STAND_INS = ("detaudit.record.outside.clock", "detaudit.record.patching", "detaudit.record.lines.holder")
_TASK_GROUP = "tasks"
# A task's arguments of these types are part of its name.
_PLAIN_ARGUMENTS = (int, float, str, bytes, tuple, Path)


class Readings:
    """Keeps one process's readings in files. Each *group* of files belongs to one process, or to all pools' tasks."""

    def __init__(self, log: EventLog, on_first: Callable[[], object]) -> None:
        """`on_first` is called at the first reading that is not part of importing a library."""
        self._log = log
        self._on_first = on_first
        # This is called with each UUID that the user's code makes.
        self.on_label: Callable[[str], object] = lambda label: None
        # These cache the results of `_users_lines` and `_line_key`.
        self._known_users_lines: dict[tuple[object, ...], str] = {}
        self._known_line_keys: dict[tuple[object, ...], str] = {}
        self.forked()

    def forked(self) -> None:
        """Start afresh, as a forked child must."""
        # This has the file that this process appends to, for each group.
        self._descriptors: dict[str, int] = {}
        # This has the earlier run's readings that are still to be given out, by group and key.
        self._earlier: dict[str, dict[str, deque[Any]]] = {}
        # This counts the readings that the user's lines take. The keys come from `_users_lines`.
        self.by_user: Counter[str] = Counter()
        self._count = 0
        self._has_had_first = False

    @staticmethod
    def is_programs(frame: FrameType) -> bool:
        """Return whether a reading is for the program, and not for the recorder or for timing a wait."""
        return _caller(frame) is not None

    def is_users(self, frame: FrameType) -> bool:
        """Return whether the user's own code takes a reading."""
        caller = _caller(frame)
        return caller is not None and self._log.frames.is_user(caller.f_code.co_filename)

    def take(self, function: str, value: Any, frame: FrameType, *, may_be_secret: bool = False) -> Any:
        """Log a reading, and return the earlier run's value, or None if there is none.

        `value` is the real reading, in a form that JSON can hold. One that `may_be_secret` is kept out of recordings.
        """
        run = self._log.run
        caller = _caller(frame)
        if caller is None:
            return None
        lines = self._users_lines(caller)
        if lines:
            self.by_user[lines] += 1
        if not run.clock_to and not run.clock_from:
            return None
        if not self._has_had_first and not self._log.frames.is_importing(caller):
            self._has_had_first = True
            self._on_first()
        group, reader = self._reader(caller)
        key = f"{function} {reader} {self._line_key(caller)}"
        remaining = None
        if run.clock_from and lines not in run.unreplayed:
            remaining = self._earlier_in(group).get(key)
        if function == UUID and lines:
            self.on_label(value)
            # A run's name is made once. Ids for many rows may give them an order, so they are only noted.
            if remaining and len(remaining) > _MOST_UUIDS:
                remaining = None
        earlier = remaining.popleft() if remaining else None
        # A recording is passed around, so it must hold no secret.
        is_withheld = may_be_secret and isinstance(run.plan.kind, RecordRun)
        if run.clock_to and self._count < _MOST_READINGS and not is_withheld:
            self._count += 1
            given = value if earlier is None else earlier
            self._write(group, key, given)
        return earlier

    def _users_lines(self, caller: FrameType) -> str:
        """Return the line that reads and the line that called its function, as JSON, or "" if a library reads."""
        frames = self._log.frames
        if not frames.is_user(caller.f_code.co_filename):
            return ""
        outer = caller.f_back or caller
        position = (caller.f_code, caller.f_lineno, outer.f_code, outer.f_lineno)
        if position not in self._known_users_lines:
            own = [frame for frame in (caller, outer) if frames.is_user(frame.f_code.co_filename)]
            lines = [[os.path.abspath(frame.f_code.co_filename), frame.f_lineno] for frame in own]
            self._known_users_lines[position] = json.dumps(lines)
        return self._known_users_lines[position]

    def _reader(self, caller: FrameType) -> tuple[str, str]:
        """Return the group of files that holds these readings, and a name for whoever takes them.

        Any worker may get a pool's task, so a task is named by its function and arguments.
        """
        log = self._log
        thread = log.thread()
        may_be_worker = thread.pooled or log.identity.parent
        task = task_of(caller) if may_be_worker else None
        if task:
            plain = [argument for argument in arguments_of(task) if isinstance(argument, _PLAIN_ARGUMENTS)]
            return _TASK_GROUP, _digest(task.f_code.co_name, plain)
        group = _digest(log.identity.launch, log.identity.guess_name())
        reader = "thread" if thread.pooled else ""
        return group, reader

    def _line_key(self, caller: FrameType) -> str:
        """Return a key for the reading function and the user's line behind it."""
        user_frame: FrameType | None = caller
        while user_frame is not None and not self._log.frames.is_user(user_frame.f_code.co_filename):
            user_frame = user_frame.f_back
        position: tuple[object, ...]
        if user_frame is None:
            position = (caller.f_code, caller.f_lineno)
        else:
            position = (caller.f_code, caller.f_lineno, user_frame.f_code, user_frame.f_lineno)
        if position not in self._known_line_keys:
            self._known_line_keys[position] = self._new_line_key(caller, user_frame)
        return self._known_line_keys[position]

    def _new_line_key(self, caller: FrameType, user_frame: FrameType | None) -> str:
        """Make the key. The user's line counts by its text, which survives edits elsewhere in the file.

        Recordings hold these keys, so a change to them would keep `--clock-from` from replaying an older one.
        """
        users_text = None
        if user_frame is not None:
            (users_line,) = self._log.frames.stack(user_frame, user_frame.f_back)
            users_text = users_line.source.strip()
        library_line = "" if user_frame is caller else caller.f_lineno
        return _digest(caller.f_code.co_name, library_line, users_text)

    def _write(self, group: str, key: str, value: object) -> None:
        """Append a reading without buffering, since a pool ends its workers without warning."""
        with suppress(OSError):
            if group not in self._descriptors:
                path = os.path.join(self._log.run.clock_to, f"{group}-{os.getpid()}")
                self._descriptors[group] = posix.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
            posix.write(self._descriptors[group], f"{json.dumps([key, value])}\n".encode())

    def _earlier_in(self, group: str) -> dict[str, deque[Any]]:
        if group not in self._earlier:
            # Another thread may have read the files meanwhile, and already have taken from its result.
            self._earlier.setdefault(group, _read_group(self._log.run.clock_from, group))
        return self._earlier[group]


def _read_group(folder: str, group: str) -> dict[str, deque[Any]]:
    """Return the readings in a group's files, by their keys."""
    readings: dict[str, deque[Any]] = defaultdict(deque)
    for path in sorted(Path(folder).glob(f"{group}-*")):
        for line in path.read_bytes().splitlines():
            # A process may have been killed in the middle of a line.
            with suppress(ValueError):
                key, value = json.loads(line)
                readings[key].append(value)
    return readings


def _digest(*parts: object) -> str:
    return xxh3_64_hexdigest(ascii(parts).encode())


def _caller(frame: FrameType) -> FrameType | None:
    """Return the frame that called the wrapped function, or None if the reading is not the program's."""
    caller: FrameType | None = frame
    while caller is not None and caller.f_globals.get("__name__") in _STAND_INS:
        caller = caller.f_back
    if caller is None or is_own(caller.f_code.co_filename):
        return None
    module = str(caller.f_globals.get("__name__")).partition(".")[0]
    if module in _WAITING_MODULES and is_stdlib(caller.f_code.co_filename):
        return None
    return caller
