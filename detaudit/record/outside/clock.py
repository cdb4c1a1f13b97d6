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
        *("virtual_memory", "swap_memory", "cpu_percent", "cpu_times", "disk_usage", "getloadavg"),
        *("Process.memory_info", "Process.memory_full_info", "Process.cpu_percent", "Process.cpu_times"),
    ),
    "torch.cuda": (
        *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved", "memory_stats"),
        *("mem_get_info", "utilization", "Event.elapsed_time"),
    ),
}
_real_time = time.time
_real_localtime = time.localtime


class Clock:
    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        # Each replayed clock is this far from the real one.
        self._offsets: dict[str, Any] = {}

    def install(self, undo: ExitStack) -> None:
        for name in (*_CLOCKS, *(f"{name}_ns" for name in _CLOCKS), "clock_gettime"):
            stand_in(undo, time, name, partial(self._clock, name))
        for name in _OF_SECONDS:
            stand_in(undo, time, name, self._of_seconds)
        for name, before in _OF_TUPLES.items():
            stand_in(undo, time, name, partial(self._of_tuple, before))
        when_imported(undo, "datetime", partial(self._watch_dates, undo))
        for name in ("uuid1", "uuid4"):
            hook(undo, "uuid", name, self._uuid)
        hook(undo, "asyncio.base_events", "BaseEventLoop.time", self._loop_time)
        for name in ("token_hex", "token_urlsafe"):
            hook(undo, "secrets", name, self._token)
        when_imported(undo, "secrets", lambda module: stand_in(undo, module, "choice", self._letter))
        for module, names in _BUILT_IN_GAUGES.items():
            when_imported(undo, module, partial(self._watch_built_in, undo, names))
        for module, names in _GAUGES.items():
            for name in names:
                hook(undo, module, name, partial(self._gauge, name))

    def _clock(self, name: str, original: Function, /, *args: Any) -> Any:
        return self._read(f"{name}{args or ''}", original(*args))

    def _read(self, clock: str, real: Any) -> Any:
        """Return the time to give the program. If the earlier run has no such reading, go on from its latest one."""
        earlier = self._readings.take(clock, real, sys._getframe())
        if earlier is not None:
            self._offsets[clock] = earlier - real
            return earlier
        is_programs = clock in self._offsets and self._readings.is_programs(sys._getframe())
        return real + self._offsets[clock] if is_programs else real

    def _loop_time(self, original: Function, loop: object, /) -> Any:
        """Read an event loop's clock. It sets timers, so it stays near the real one and only intervals are replayed."""
        real = original(loop)
        earlier = (
            self._readings.take("loop", real, sys._getframe()) if self._readings.is_users(sys._getframe()) else None
        )
        return real if earlier is None else earlier + self._offsets.setdefault("loop", math.ceil(real - earlier))

    def _now(self) -> float:
        return float(self._read("time", _real_time()))

    def _of_seconds(self, original: Function, seconds: Any = None, /) -> Any:
        return original(self._now() if seconds is None else seconds)

    def _of_tuple(self, before: int, original: Function, /, *args: Any) -> Any:
        return original(*args, _real_localtime(self._now())) if len(args) == before else original(*args)

    def _watch_dates(self, undo: ExitStack, module: ModuleType) -> None:
        def now(kind: Any, tz: Any = None) -> Any:
            return pass_on(kind.fromtimestamp, (self._now(), tz), {})

        def utcnow(kind: Any) -> Any:
            return now(kind, module.timezone.utc).replace(tzinfo=None)

        def today(kind: Any) -> Any:
            return pass_on(kind.fromtimestamp, (self._now(),), {})

        for owner, made in ((module.datetime, now), (module.datetime, utcnow), (module.date, today)):
            patch(undo, owner, made.__name__, _class_method(vars(owner)[made.__name__], made))

    def _uuid(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        real = original(*args, **kwargs)
        earlier = self._readings.take(UUID, str(real), sys._getframe())
        return real if earlier is None else type(real)(earlier)

    def _token(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        real = original(*args, **kwargs)
        return self._readings.take("token", real, sys._getframe(), may_be_secret=True) or real

    def _letter(self, original: Function, /, seq: Any) -> Any:
        """Wrap `secrets.choice`. A choice from a string is replayed, since trackers spell a run's id that way.

        A choice from anything else is the program's own draw.
        """
        return self._token(original, seq) if isinstance(seq, str) else original(seq)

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
        return getattr(real, "_make", type(real))(earlier)


def _class_method(original: Any, replacement: Function) -> Any:
    """Return a class method that gives the result of `replacement`.

    The original is called too, so that it checks the arguments and gives its warnings.
    """

    def method(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        real = pass_on(original, (kind, *args), kwargs)
        return real if patching.is_traced() else replacement(kind, *args, **kwargs)

    guarded_method = guarded(method)
    # A bound method is pickled by its name.
    guarded_method.__name__ = original.__name__
    return classmethod(guarded_method)


def _is_numbers(value: object) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else [value]
    return all(type(item) in (int, float) for item in items)
