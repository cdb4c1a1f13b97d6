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

from detaudit.record import autograd_engine, internals
from detaudit.record.collectives.calls import CollectiveCall
from detaudit.record.collectives.pending import Caller, PendingCall, PendingCalls
from detaudit.record.collectives.queueing import Queueing, WaitTarget
from detaudit.record.device.unawaited import Filling, Unawaited
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import is_own_call, pass_on, patch, transparent, wrap

# This matches the signature that heads the docstring of a C++ method, if the method returns a `Work`.
_RETURNS_WORK = re.compile(r"-> \S*\bWork$", re.MULTILINE)
_FILL_NOTHING = ("send", "barrier", "_end_coalescing")


class Waits:
    """Wraps the Python methods that wait for collectives, and accounts for the waits that DDP makes in C++.

    `finish` is called with the pending calls that a wait has ended, on the thread and stream that waited.
    """

    def __init__(
        self,
        log: EventLog,
        pending_calls: PendingCalls,
        queueing: Queueing,
        unawaited: Unawaited,
        finish: Callable[[list[PendingCall]], None],
    ) -> None:
        self._log = log
        self._pending_calls = pending_calls
        self._queueing = queueing
        self._unawaited = unawaited
        self._finish = finish
        self._wrapped_methods: set[tuple[type, str]] = set()
        # For each group that has a batch open, this is the memory that the calls of the batch fill.
        self._batches: dict[str, list[Filling]] = {}
        # This is the device work that each handle or future covers. Unlike a pending call, an entry lasts for as long
        # as the program can wait.
        self.targets: weakref.WeakKeyDictionary[object, list[WaitTarget]] = weakref.WeakKeyDictionary()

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
            docstring = getattr(plain, "__doc__", None) or ""
            if _RETURNS_WORK.search(docstring) and name not in _FILL_NOTHING:
                wrap(undo, dist.ProcessGroup, name, self._call)
                wrapped = vars(dist.ProcessGroup)[name]
                patch(undo, dist.ProcessGroup, name, _UnlessSubclassed(wrapped, plain))

    @transparent
    def _call(self, original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Wrap a collective of `ProcessGroup`, so that the memory which it fills is known at any depth."""
        handle = pass_on(original, (group, *args), kwargs)
        if self._log.open and not internals.compiling() and not internals.faking():
            arguments = [*args, *kwargs.values()]
            self._note_filling(group, arguments[:1], handle)
        return handle

    def _note_filling(self, group: Any, filled: Iterable[object], handle: object) -> None:
        if self._batches and group.group_name in self._batches:
            self._batches[group.group_name] += self._unawaited.begin(_flat(filled))
        elif handle is not None:
            self._unawaited.ends_with(handle, self._unawaited.begin(_flat(filled)))
            self._wrap_methods_of(handle)

    def is_batched(self, call: CollectiveCall) -> bool:
        return call.group is not None and call.group.name in self._batches

    def expect(self, pending: PendingCall, handle: Any) -> None:
        """Finish the pending call when the program waits for `handle`.

        With no handle, the call is already ordered before whatever follows, so it is finished at once.
        """
        pending.is_batched = self.is_batched(pending.call)
        if pending.is_batched:
            return
        targets = [pending.wait_target] if pending.wait_target else []
        if handle is None:
            self._queueing.waited_for(targets)
            self._finish([pending])
            return
        pending.handle = handle
        self.targets.setdefault(handle, []).extend(targets)
        if work := pending.nccl_work:
            work.handle = weakref.ref(handle)
            self._queueing.ends_with(work, handle.wait)
            # DDP's reductions are made in C++, and DDP waits for them when the backward pass ends.
            if pending.caller is Caller.CPP:
                autograd_engine.after_backward(partial(self._queueing.waited_for, targets))
        self._wrap_methods_of(handle)

    def _wrap_methods_of(self, handle: object) -> None:
        methods = {
            "wait": self._wait,
            "synchronize": self._wait,
            "is_completed": self._poll,
            "get_future": self._get_future,
        }
        for name, around in methods.items():
            # A backend may have its own class of handle, which overrides the method.
            owner = next((kind for kind in type(handle).__mro__ if name in vars(kind)), None)
            if owner and (owner, name) not in self._wrapped_methods:
                self._wrapped_methods.add((owner, name))
                wrap(self._undo, owner, name, around)

    def waited_for_future(self, future: object) -> None:
        """Note that the program has waited for the future, or that its callback is running."""
        self._queueing.waited_for(self.targets.get(future, []))
        self._finish(self._pending_calls.with_future(future))
        self._unawaited.waited_for(future)

    def _wait(self, original: Callable[..., Any], handle: object, /, *args: Any, **kwargs: Any) -> Any:
        if is_own_call(sys._getframe(2)):
            return original(handle, *args, **kwargs)
        awaited_calls = self._pending_calls.with_handle(handle)
        # Recording is paused, since gloo may copy its outputs into place during the wait.
        pause = self._log.thread().pause() if awaited_calls else nullcontext()
        with pause:
            result = original(handle, *args, **kwargs)
        # `wait` returns False if the work was aborted, and `synchronize` returns None.
        if result is not False:
            self._queueing.waited_for(self.targets.get(handle, []))
            self._finish(awaited_calls)
            self._unawaited.waited_for(handle)
        return result

    def _poll(self, original: Callable[..., bool], handle: object, /) -> bool:
        """Count an `is_completed()` that says yes as a wait of the host's."""
        completed = original(handle)
        if completed and not is_own_call(sys._getframe(2)):
            self._queueing.waited_for(self.targets.get(handle, []), by_host=True)
            self._finish(self._pending_calls.with_handle(handle))
            # A backward hook that polls gets its answer by chance, which must not decide what is hashed.
            if self._log.thread().backward is None:
                self._unawaited.waited_for(handle)
        return completed

    def _get_future(self, original: Callable[..., Any], handle: object, /) -> Any:
        future = original(handle)
        self.targets[future] = self.targets.get(handle, [])
        self._unawaited.ends_with(future, self._unawaited.of(handle))
        for pending in self._pending_calls.with_handle(handle):
            pending.futures.append(future)
        return future

    def _future_wait(self, original: Callable[..., Any], future: object, /) -> Any:
        result = original(future)
        self.waited_for_future(future)
        return result

    def _wait_all(self, original: Callable[..., Any], /, futures: list[object]) -> Any:
        """Wrap `wait_all`, in which torch waits through other objects for the same futures."""
        results = original(futures)
        for future in futures:
            self.waited_for_future(future)
        return results

    def _register_hook(
        self, original: Callable[..., None], reducer: object, state: object, hook: Callable[..., Any], /
    ) -> None:
        """Wrap a DDP communication hook. DDP waits in C++ for the hook's future when the backward pass ends."""

        @transparent
        def noting_future(*args: Any) -> Any:
            with self._unawaited.ignoring():
                future = pass_on(hook, args, {})
            if self._log.open and isinstance(future, torch._C.Future) and future in self.targets:
                wait = partial(self._queueing.waited_for, self.targets[future])
                # There is no node if the pass has ended, or if this rank has joined.
                if internals.current_node() is None:
                    wait()
                else:
                    autograd_engine.after_backward(wait)
            return future

        original(reducer, state, noting_future)

    def _open_batch(self, original: Callable[..., None], group: Any, /, *args: Any, **kwargs: Any) -> None:
        original(group, *args, **kwargs)
        self._batches[group.group_name] = []

    def _close_batch(self, original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
        fillings = self._batches.pop(group.group_name, [])
        handle = original(group, *args, **kwargs)
        for pending in self._pending_calls:
            if pending.is_batched:
                # A call of another group's open batch stays in that batch.
                self.expect(pending, handle)
        self._unawaited.ends_with(handle, fillings)
        if handle is not None:
            self._wrap_methods_of(handle)
        return handle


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
