"""Notices when the program learns that a collective's work is done, or has a stream wait for that."""

import re
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from detaudit.record import internals
from detaudit.record.collectives.calls import CollectiveCall
from detaudit.record.collectives.flights import Flight, Flights
from detaudit.record.collectives.queueing import Cover, Queueing
from detaudit.record.device.unawaited import Filling, Unawaited
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import is_own_call, pass_on, patch, transparent, wrap

# This matches the signature that heads the docstring of a C++ method, if the method returns a `Work`.
_RETURNS_WORK = re.compile(r"-> \S*\bWork$", re.MULTILINE)
_FILL_NOTHING = ("send", "barrier", "_end_coalescing")


class Waits:
    """Wraps the Python methods that wait for collectives, and accounts for the waits that DDP makes in C++.

    `done` is called with the flights that a wait has ended, on the thread and stream that waited.
    """

    def __init__(
        self,
        log: EventLog,
        flights: Flights,
        queueing: Queueing,
        unawaited: Unawaited,
        done: Callable[[list[Flight]], None],
    ) -> None:
        self._log, self._flights, self._done = log, flights, done
        self._queueing = queueing
        self._unawaited = unawaited
        self._wrapped: set[tuple[type, str]] = set()
        # For each group that has a batch open, this is the memory that the calls of the batch fill.
        self._batches: dict[str, list[Filling]] = {}
        # This is the device work that each handle or future covers. Unlike a flight, an entry lasts for as long as the
        # program can wait.
        self.covers: weakref.WeakKeyDictionary[object, list[Cover]] = weakref.WeakKeyDictionary()

    def install(self, undo: ExitStack) -> None:
        self._undo = undo
        wrap(undo, torch._C.Future, "wait", self._future_wait)
        wrap(undo, torch.futures, "wait_all", self._wait_all)
        wrap(undo, dist.ProcessGroup, "_start_coalescing", self._open_batch)
        wrap(undo, dist.ProcessGroup, "_end_coalescing", self._close_batch)
        wrap(undo, dist, "_register_comm_hook", self._register_hook)
        for name, plain in list(vars(dist.ProcessGroup).items()):
            # The collectives are found by their return type, since their names change from release to release. Each of
            # them fills its first argument.
            if _RETURNS_WORK.search(getattr(plain, "__doc__", None) or "") and name not in _FILL_NOTHING:
                wrap(undo, dist.ProcessGroup, name, self._call)
                patch(undo, dist.ProcessGroup, name, _UnlessSubclassed(vars(dist.ProcessGroup)[name], plain))

    @transparent
    def _call(self, original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
        work = pass_on(original, (group, *args), kwargs)
        if self._log.open and not internals.compiling() and not internals.faking():
            self._begun(group, args[:1] or list(kwargs.values())[:1], work)
        return work

    def _begun(self, group: Any, filled: Iterable[object], work: object) -> None:
        batch = self._batches.get(group.group_name) if self._batches else None
        if batch is not None:
            batch += self._unawaited.begin(_flat(filled))
        elif work is not None:
            self._unawaited.ends_with(work, self._unawaited.begin(_flat(filled)))
            self._watch(work)

    def is_batched(self, call: CollectiveCall) -> bool:
        return call.group is not None and call.group.name in self._batches

    def expect(self, flight: Flight, work: Any) -> None:
        """Make `flight` end when the program waits for the handle `work`.

        With no handle, the call is already ordered before whatever follows, so the flight ends now.
        """
        flight.batched = self.is_batched(flight.call)
        if flight.batched:
            return
        covers = [flight.cover] if flight.cover else []
        if work is None:
            self._queueing.waited_for(covers)
            self._done([flight])
            return
        flight.work = work
        self.covers.setdefault(work, []).extend(covers)
        if flight.queued:
            flight.queued.handle = weakref.ref(work)
            self._queueing.ends_with(flight.queued, work.wait)
            # DDP's reductions are made in C++, and DDP waits for them when the backward pass ends.
            if flight.in_cpp:
                internals.after_backward(partial(self._queueing.waited_for, covers))
        self._watch(work)

    def _watch(self, work: object) -> None:
        methods = {
            "wait": self._wait,
            "synchronize": self._wait,
            "is_completed": self._poll,
            "get_future": self._get_future,
        }
        for name, around in methods.items():
            # A backend may have its own class of handle, which overrides the method.
            owner = next((kind for kind in type(work).__mro__ if name in vars(kind)), None)
            if owner and (owner, name) not in self._wrapped:
                self._wrapped.add((owner, name))
                wrap(self._undo, owner, name, around)

    def completed(self, future: object) -> None:
        """Note that the program has waited for the future, or that its callback is running."""
        self._queueing.waited_for(self.covers.get(future, []))
        self._done([flight for flight in self._flights if any(each is future for each in flight.futures)])
        self._unawaited.waited_for(future)

    def _of(self, work: object) -> list[Flight]:
        return [flight for flight in self._flights if flight.work is work]

    def _wait(self, original: Callable[..., Any], work: object, /, *args: Any, **kwargs: Any) -> Any:
        if is_own_call(sys._getframe(2)):
            return original(work, *args, **kwargs)
        flights = self._of(work)
        # Recording is paused, since gloo may copy its outputs into place during the wait.
        with self._log.thread().pause() if flights else nullcontext():
            result = original(work, *args, **kwargs)
        if result is not False:
            self._queueing.waited_for(self.covers.get(work, []))
            self._done(flights)
            self._unawaited.waited_for(work)
        return result

    def _poll(self, original: Callable[..., bool], work: object, /) -> bool:
        """Count an `is_completed()` that says yes as a wait of the host's."""
        completed = original(work)
        if completed and not is_own_call(sys._getframe(2)):
            self._queueing.waited_for(self.covers.get(work, []), by_host=True)
            self._done(self._of(work))
            # A backward hook that polls gets its answer by chance, which must not decide what is hashed.
            if self._log.thread().backward is None:
                self._unawaited.waited_for(work)
        return completed

    def _get_future(self, original: Callable[..., Any], work: object, /) -> Any:
        future = original(work)
        self.covers[future] = self.covers.get(work, [])
        self._unawaited.ends_with(future, self._unawaited.of(work))
        for flight in self._of(work):
            flight.futures.append(future)
        return future

    def _future_wait(self, original: Callable[..., Any], future: object, /) -> Any:
        result = original(future)
        self.completed(future)
        return result

    def _wait_all(self, original: Callable[..., Any], /, futures: list[object]) -> Any:
        """Wrap `wait_all`, in which torch waits through other objects for the same futures."""
        results = original(futures)
        for future in futures:
            self.completed(future)
        return results

    def _register_hook(
        self, original: Callable[..., None], reducer: object, state: object, hook: Callable[..., Any], /
    ) -> None:
        """Wrap a DDP communication hook. DDP waits in C++ for the hook's future when the backward pass ends."""

        @transparent
        def noting_future(*args: Any) -> Any:
            with self._unawaited.ignoring():
                future = pass_on(hook, args, {})
            if self._log.open and isinstance(future, torch._C.Future) and future in self.covers:
                wait = partial(self._queueing.waited_for, self.covers[future])
                # There is no node if the pass has ended, or if this rank has joined.
                if internals.current_node() is None:
                    wait()
                else:
                    internals.after_backward(wait)
            return future

        original(reducer, state, noting_future)

    def _open_batch(self, original: Callable[..., None], group: Any, /, *args: Any, **kwargs: Any) -> None:
        original(group, *args, **kwargs)
        self._batches[group.group_name] = []

    def _close_batch(self, original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
        fillings = self._batches.pop(group.group_name, [])
        work = original(group, *args, **kwargs)
        for flight in self._flights:
            if flight.batched:
                # A flight of another group's open batch stays in that batch.
                self.expect(flight, work)
        self._unawaited.ends_with(work, fillings)
        if work is not None:
            self._watch(work)
        return work


class _UnlessSubclassed:
    """A descriptor that gives `ProcessGroup` the wrapped method, and its subclasses the plain one.

    Torch's C++ would take the wrapper for an override by the subclass, and call it without end.
    """

    def __init__(self, wrapped: Any, plain: Any) -> None:
        self._wrapped = wrapped
        self._plain = plain

    def __get__(self, group: object, kind: type) -> Any:
        method = self._wrapped if kind is dist.ProcessGroup else self._plain
        return method.__get__(group, kind)


def _flat(values: Iterable[object]) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _flat(value)
    return found
