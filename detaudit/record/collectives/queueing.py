"""Tells the search for missing waits which stream a collective's work is on.

NCCL puts an asynchronous call on a stream of its own, behind the current one. Python cannot reach that stream, so a
stream of the recorder's stands in for it. Any other call is on the current stream, or is worked on by the host.

`Work` in this file is one launch on a stream. The `Work` object of `torch.distributed` is called a handle.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from detaudit.record import internals
from detaudit.record.collectives.calls import CollectiveCall, Completion
from detaudit.record.device.backend import Stream
from detaudit.record.device.streams import StreamPosition, Streams
from detaudit.record.device.uses import Work, span_of
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.patching import pass_on
from detaudit.record.signatures import Signature
from detaudit.record.watch.races import Races


@dataclass(eq=False)
class DeviceCall:
    """The streams of one collective on a CUDA device, and its work on each."""

    call: CollectiveCall
    current_stream: Stream
    # This is the stand-in for NCCL's stream, if the call or an earlier one of its group has needed one.
    nccl_stream: Stream | None
    current_work: Work | None = None
    nccl_work: Work | None = None


class WaitTarget(NamedTuple):
    """The work on one device that a wait for a handle or a future covers."""

    device: torch.device
    position: StreamPosition
    nccl_work: Work | None = None


class Queueing:
    """Follows each call on a device from `before` through `run` to `after`, and then the waits for it."""

    def __init__(self, streams: Streams, races: Races) -> None:
        self._streams = streams
        self._races = races
        # These are the stand-ins for NCCL's streams, by `_order_key`.
        self._nccl_streams: dict[Hashable, Stream] = {}
        self._latest_work: dict[Stream, Work] = {}
        self._awaited_by_recorder: set[Work] = set()

    def before(self, site: LoggedSite, call: CollectiveCall, *, batched: bool, awaited: bool) -> DeviceCall | None:
        """Check the memory of a call that is about to be made for missing waits. Return None if it is not on CUDA.

        `awaited` says that C++ will wait for the call before anything uses its memory.
        """
        streams = self._streams
        if streams.backend is None or call.device is None or call.device.type != "cuda":
            return None
        current_stream = streams.current(call.device)
        is_over_on_return = call.completion is Completion.ON_RETURN or awaited
        uses_nccl_stream = call.on_nccl and call.asynchronous and not is_over_on_return
        key = _order_key(call, current_stream, batched)
        if uses_nccl_stream and key not in self._nccl_streams:
            self._nccl_streams[key] = streams.backend.new_stream(current_stream.device)
        nccl_stream = self._nccl_streams.get(key)
        if nccl_stream and self._relies_on_order(call, nccl_stream):
            # This wait lets the inputs be hashed on the current stream.
            streams.backend.wait(nccl_stream, current_stream)
            streams.program_order.wait_for_stream(nccl_stream.number, current_stream.number)
        device_call = DeviceCall(call, current_stream, nccl_stream)
        device_call.current_work = self._races.before(site, call.sent, call.filled)
        if uses_nccl_stream and nccl_stream and device_call.current_work:
            device_call.nccl_work = self._races.queue(site, nccl_stream, behind=current_stream)
        return device_call

    def run(self, device_call: DeviceCall | None, op: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the op, behind the delay if its work is being delayed."""
        backend = self._streams.backend
        work = device_call.nccl_work if device_call else None
        if backend is None or work is None or work not in self._streams.delayed:
            return pass_on(op.call, args, kwargs)
        # NCCL's stream waits for the current one, and so for the delay that is queued there.
        with backend.on(work.stream):
            result = pass_on(op.call, args, kwargs)
        # A group's first call sets NCCL up, which waits for the device.
        self._races.delays.end_if_over(work)
        return result

    def after(self, device_call: DeviceCall, received: list[torch.Tensor], *, on_current_stream: bool) -> WaitTarget:
        """Note the memory that the call uses, and return the work that a wait for it covers.

        `on_current_stream` says that the call has turned out not to use NCCL's stream, whatever `before` expected.
        """
        streams = self._streams
        call = device_call.call
        current_stream = device_call.current_stream
        work = device_call.nccl_work
        if work is None or on_current_stream:
            if device_call.current_work:
                self._races.after(device_call.current_work, received, call.sent, copies=False)
            if device_call.nccl_stream:
                # NCCL keeps the order of calls, whatever their streams.
                streams.follows(device_call.nccl_stream, current_stream)
            return self.work_so_far(current_stream.device)
        streams.follows(current_stream, work.stream)
        streams.may_race = True
        self._add_uses(work, call.read_late, writes=False)
        self._add_uses(work, received, writes=True)
        return WaitTarget(current_stream.device, streams.position(work.stream), work)

    def _add_uses(self, work: Work, tensors: list[torch.Tensor], *, writes: bool) -> None:
        for tensor in tensors:
            if span := span_of(tensor):
                self._streams.uses().add(work, span, writes, tensor)

    def work_so_far(self, device: torch.device) -> WaitTarget:
        """Return all the work that is queued on the device's current stream."""
        return WaitTarget(device, self._streams.position(self._streams.current(device)))

    def waited_for(self, targets: list[WaitTarget], *, by_host: bool = False) -> None:
        """Note that the program has made the current streams wait for this work, or the host if `by_host`."""
        streams = self._streams
        if streams.backend is None:
            return
        for device, position, work in targets:
            current_stream = streams.current(device)
            waiting_stream = None if by_host else current_stream
            streams.waits_for(position, waiting_stream)
            if work is None:
                continue
            if work in self._awaited_by_recorder and not by_host and not streams.captures:
                # Of the calls of `wait_tensor` for one tensor only the first waits, and that was the recorder's.
                current_stream.real.wait_stream(work.stream.real)
            if self._latest_work.get(work.stream) is work and work.stream.catch_up:
                # From here on the stand-in catches up through the current stream. Keeping the handle would keep the
                # call's memory alive.
                self.ends_with(work, partial(streams.backend.wait, current_stream, work.stream))

    def ends_with(self, work: Work, wait: Callable[[], object]) -> None:
        """Register `wait` as the way to make the current stream wait for this work on NCCL's stream.

        That covers all earlier work there too. `wait` is called only if the recorder has to add a wait, so that a
        correct program is left as it is.
        """
        self._latest_work[work.stream] = work
        work.stream.catch_up = partial(self._catch_up, work, wait, self._streams.capturing())

    def _catch_up(self, work: Work, wait: Callable[[], object], capture: object) -> None:
        # No wait may cross the edge of a capture.
        if capture is self._streams.capturing():
            self._awaited_by_recorder.add(work)
            with internals.modes_off():
                wait()

    def is_waited_for(self, work: Work) -> bool:
        """Return whether the program has made the current stream wait for the work."""
        return self._comes_before(work, self._streams.current(work.stream.device))

    def _comes_before(self, work: Work, stream: Stream) -> bool:
        """Return whether the program's own waits put the work before whatever is queued next on `stream`."""
        return self._streams.program_order.is_done(work.stream.number, work.time, stream.number)

    def _relies_on_order(self, call: CollectiveCall, nccl_stream: Stream) -> bool:
        """Return whether the call's use of memory is in order only because the group's earlier calls come first."""
        for work in self._clashing_work(call):
            if self._comes_before(work, nccl_stream) and not self.is_waited_for(work):
                return True
        return False

    def _clashing_work(self, call: CollectiveCall) -> Iterator[Work]:
        """Yield the earlier work that writes what the call reads, or uses what it writes."""
        for tensors, writes in ((call.sent, False), (call.filled, True)):
            for tensor in tensors:
                if span := span_of(tensor):
                    for use in self._streams.uses().clashing(span, writes):
                        yield use.work


def _order_key(call: CollectiveCall, current_stream: Stream, batched: bool) -> Hashable:
    """Return a key that is equal for the calls that NCCL keeps in order."""
    group = call.group
    group_name = group.name if group else None
    # Outside a batch each peer has its own stream, unless the group was bound to its device when it was made.
    peers_share_stream = batched or (group is not None and group.is_bound)
    if peers_share_stream:
        return group_name, current_stream.device, None
    return group_name, current_stream.device, call.peer
