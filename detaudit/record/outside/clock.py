"""Passes each reading of a clock, a gauge or a random id through `Readings`, which logs or replays it.

A gauge is a function that measures the machine, such as its memory use.
"""

import math
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

from detaudit.record import patching
from detaudit.record.outside.readings import UUID, Readings
from detaudit.record.patching import guarded, hook, pass_on, patch, stand_in, when_imported

Function = Callable[..., Any]
_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time")
# Each of these functions uses the present time unless it is given one. The first group takes it in seconds.
_OF_SECONDS = ("localtime", "gmtime", "ctime")
# These take it as a tuple, after this many other arguments.
_OF_TUPLES = {"asctime": 0, "strftime": 1}
_BUILT_IN_GAUGES = {"os": ("times", "getloadavg"), "resource": ("getrusage",), "tracemalloc": ("get_traced_memory",)}
_GAUGES = {
    "shutil": ("disk_usage",),
    "psutil": (
        "virtual_memory",
        "swap_memory",
        "cpu_percent",
        "cpu_times",
        "disk_usage",
        "getloadavg",
        "Process.memory_info",
        "Process.memory_full_info",
        "Process.cpu_percent",
        "Process.cpu_times",
    ),
    "torch.cuda": (
        "memory_allocated",
        "max_memory_allocated",
        "memory_reserved",
        "max_memory_reserved",
        "memory_stats",
        "mem_get_info",
        "utilization",
        "Event.elapsed_time",
    ),
}
_NUMBERS = (int, float)
_real_time = time.time
_real_localtime = time.localtime


class Clock:
    """Stands in for the functions that give the time, a gauge's value or a random id."""

    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        # Each replayed clock is this far from the real one.
        self._offsets: dict[str, Any] = {}

    def install(self, undo: ExitStack) -> None:
        self._watch_time(undo)
        self._watch_ids(undo)
        self._watch_gauges(undo)

    def _watch_time(self, undo: ExitStack) -> None:
        in_nanoseconds = [f"{name}_ns" for name in _CLOCKS]
        for name in (*_CLOCKS, *in_nanoseconds, "clock_gettime"):
            stand_in(undo, time, name, partial(self._clock, name))
        for name in _OF_SECONDS:
            stand_in(undo, time, name, self._of_seconds)
        for name, before in _OF_TUPLES.items():
            stand_in(undo, time, name, partial(self._of_tuple, before))
        when_imported(undo, "datetime", partial(self._watch_dates, undo))
        hook(undo, "asyncio.base_events", "BaseEventLoop.time", self._loop_time)

    def _watch_ids(self, undo: ExitStack) -> None:
        for name in ("uuid1", "uuid4"):
            hook(undo, "uuid", name, self._uuid)
        for name in ("token_hex", "token_urlsafe"):
            hook(undo, "secrets", name, self._token)
        when_imported(undo, "secrets", lambda module: stand_in(undo, module, "choice", self._choice))

    def _watch_gauges(self, undo: ExitStack) -> None:
        for module, names in _BUILT_IN_GAUGES.items():
            when_imported(undo, module, partial(self._watch_built_in, undo, names))
        for module, names in _GAUGES.items():
            for name in names:
                hook(undo, module, name, partial(self._gauge, name))

    def _clock(self, name: str, original: Function, /, *args: Any) -> Any:
        # `clock_gettime` has an argument that chooses among several clocks.
        clock = f"{name}{args}" if args else name
        return self._read(clock, original(*args))

    def _read(self, clock: str, real: Any) -> Any:
        """Return the time to give the program. If the earlier run has no such reading, go on from its latest one."""
        earlier = self._readings.take(clock, real, sys._getframe())
        if earlier is not None:
            self._offsets[clock] = earlier - real
            return earlier
        if clock in self._offsets and self._readings.is_programs(sys._getframe()):
            return real + self._offsets[clock]
        return real

    def _loop_time(self, original: Function, loop: object, /) -> Any:
        """Read an event loop's clock. It sets timers, so it stays near the real one and only intervals are replayed."""
        real = original(loop)
        if not self._readings.is_users(sys._getframe()):
            return real
        earlier = self._readings.take("loop", real, sys._getframe())
        if earlier is None:
            return real
        offset = self._offsets.setdefault("loop", math.ceil(real - earlier))
        return earlier + offset

    def _now(self) -> float:
        return float(self._read("time", _real_time()))

    def _of_seconds(self, original: Function, seconds: Any = None, /) -> Any:
        if seconds is None:
            seconds = self._now()
        return original(seconds)

    def _of_tuple(self, before: int, original: Function, /, *args: Any) -> Any:
        lacks_time = len(args) == before
        if lacks_time:
            return original(*args, _real_localtime(self._now()))
        return original(*args)

    def _watch_dates(self, undo: ExitStack, module: ModuleType) -> None:
        def now(kind: Any, tz: Any = None) -> Any:
            return pass_on(kind.fromtimestamp, (self._now(), tz), {})

        def utcnow(kind: Any) -> Any:
            return now(kind, module.timezone.utc).replace(tzinfo=None)

        def today(kind: Any) -> Any:
            return pass_on(kind.fromtimestamp, (self._now(),), {})

        _replace_class_method(undo, module.datetime, "now", now)
        _replace_class_method(undo, module.datetime, "utcnow", utcnow)
        _replace_class_method(undo, module.date, "today", today)

    def _uuid(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        real = original(*args, **kwargs)
        earlier = self._readings.take(UUID, str(real), sys._getframe())
        if earlier is None:
            return real
        return type(real)(earlier)

    def _token(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        real = original(*args, **kwargs)
        earlier = self._readings.take("token", real, sys._getframe(), may_be_secret=True)
        return earlier or real

    def _choice(self, original: Function, /, seq: Any) -> Any:
        """Wrap `secrets.choice`. A choice from a string is replayed, since trackers spell a run's id that way.

        A choice from anything else is the program's own draw.
        """
        if isinstance(seq, str):
            return self._token(original, seq)
        return original(seq)

    def _watch_built_in(self, undo: ExitStack, names: tuple[str, ...], module: ModuleType) -> None:
        for name in names:
            stand_in(undo, module, name, partial(self._gauge, name))

    def _gauge(self, name: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        real = original(*args, **kwargs)
        if not _is_numbers(real):
            return real
        earlier = self._readings.take(name, real, sys._getframe())
        if earlier is None:
            return real
        # The earlier value comes from JSON, so it is given the real one's type. A named tuple needs `_make` for that.
        make = getattr(real, "_make", type(real))
        return make(earlier)


def _replace_class_method(undo: ExitStack, owner: type, name: str, replacement: Function) -> None:
    """Make a class method give the result of `replacement`.

    The original is called too, so that it checks the arguments and gives its warnings.
    """
    original = vars(owner)[name]

    def method(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        real = pass_on(original, (kind, *args), kwargs)
        if patching.is_traced():
            return real
        return replacement(kind, *args, **kwargs)

    guarded_method = guarded(method)
    # A bound method is pickled by its name.
    guarded_method.__name__ = original.__name__
    patch(undo, owner, name, classmethod(guarded_method))


def _is_numbers(value: object) -> bool:
    """Return whether the value is a number, or a dict or tuple of numbers."""
    if isinstance(value, dict):
        return all(type(item) in _NUMBERS for item in value.values())
    if isinstance(value, tuple):
        return all(type(item) in _NUMBERS for item in value)
    return type(value) in _NUMBERS
