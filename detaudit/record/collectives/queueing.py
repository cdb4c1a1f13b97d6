"""Tells the search for missing waits on which stream a collective's work is.

NCCL puts an asynchronous call on a stream of its own, behind the current one. Python cannot reach that stream, so one
of the recorder's stands for it. Any other call is on the current stream, or is worked on by the host.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from detaudit.record import internals
from detaudit.record.collectives.calls import CollectiveCall, Ends
from detaudit.record.device.backend import Stream
from detaudit.record.device.streams import Milestone, Streams
from detaudit.record.device.uses import Work, span_of
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.patching import pass_on
from detaudit.record.signatures import Signature
from detaudit.record.watch.races import Races


@dataclass(eq=False)
class DeviceCall:
    """A call on a device."""

    site: LoggedSite
    call: CollectiveCall
    current: Stream
    own: Stream | None  # stands for NCCL's
    here: Work | None = None  # its part on the current stream
    aside: Work | None = None  # and on NCCL's


class Cover(NamedTuple):
    """The work on one device that a wait for a handle or a future covers."""

    device: torch.device
    milestone: Milestone
    queued: Work | None = None  # on NCCL's stream


class Queueing:
    def __init__(self, streams: Streams, races: Races) -> None:
        self._streams = streams
        self._races = races
        self._own: dict[Hashable, Stream] = {}
        self._latest: dict[Stream, Work] = {}  # on each of those
        self._caught_up: set[Work] = set()

    def before(self, site: LoggedSite, call: CollectiveCall, *, batched: bool, awaited: bool) -> DeviceCall | None:
        """Check the uses of a call that is about to be made. None if it is not on a device.

        One that is `awaited` is waited for in C++, before anything uses its memory.
        """
        streams = self._streams
        if streams.backend is None or call.device is None or call.device.type != "cuda":
            return None
        current = streams.current(call.device)
        is_aside = call.on_nccl and call.asynchronous and call.ends is not Ends.ON_RETURN and not awaited
        key = _order_key(call, current, batched)
        if is_aside and key not in self._own:
            self._own[key] = streams.backend.new_stream(current.device)
        launch = DeviceCall(site, call, current, self._own.get(key))
        if launch.own and self._builds_on(launch.own, launch):
            streams.backend.wait(launch.own, current)  # so that its inputs can be hashed
            streams.meant.wait_for_stream(launch.own.number, current.number)
        launch.here = self._races.before(site, call.sent, call.filled)
        if is_aside and launch.own and launch.here:
            launch.aside = self._races.queue(site, launch.own, behind=current)
        return launch

    def run(self, launch: DeviceCall | None, op: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        backend = self._streams.backend
        if backend and launch and launch.aside and launch.aside in self._streams.delayed:
            # NCCL's stream waits for the current one, and so for the delay that is queued there.
            with backend.on(launch.aside.stream):
                result = pass_on(op.call, args, kwargs)
            # A group's first call sets NCCL up, which waits for the device.
            self._races.delays.end_if_over(launch.aside)
            return result
        return pass_on(op.call, args, kwargs)

    def after(self, launch: DeviceCall, received: list[torch.Tensor], is_aside: bool) -> Cover:
        """Take in what the work uses."""
        streams, call = self._streams, launch.call
        work = launch.aside if is_aside else None
        if work is None:
            if launch.here:
                self._races.after(launch.here, received, call.sent, copies=False)
            if launch.own:
                streams.follows(launch.own, launch.current)  # NCCL keeps the order of calls, whatever their streams
            return self.cover(launch.current.device)
        streams.follows(launch.current, work.stream)
        streams.several = True
        for tensors, writes in ((call.read_late, False), (received, True)):
            for tensor in tensors:
                if span := span_of(tensor):
                    streams.uses().add(work, span, writes, tensor)
        return Cover(launch.current.device, streams.milestone(work.stream), work)

    def cover(self, device: torch.device) -> Cover:
        """Of all that is queued on the current stream."""
        return Cover(device, self._streams.milestone(self._streams.current(device)))

    def waited_for(self, covers: list[Cover], *, by_host: bool = False) -> None:
        """Take in a wait that the program has had the current streams make, or else the host."""
        streams = self._streams
        if streams.backend is None:
            return
        for device, milestone, work in covers:
            current = streams.current(device)
            streams.waits_for(milestone, None if by_host else current)
            if work and work in self._caught_up and not (by_host or streams.captures):
                # Of the calls of `wait_tensor` for one tensor only the first waits, and that was the recorder's.
                current.real.wait_stream(work.stream.real)
            if work and self._latest.get(work.stream) is work and work.stream.catch_up:
                # A handle would keep the call's memory alive.
                self.ends_with(work, partial(streams.backend.wait, current, work.stream))

    def ends_with(self, work: Work, wait: Callable[[], object]) -> None:
        """Say what puts the current stream behind this work on NCCL's stream, and so behind all that came before.

        It is called only if the recorder has to add a wait, so that a correct program is left as it is.
        """
        self._latest[work.stream] = work
        work.stream.catch_up = partial(self._catch_up, work, wait, self._streams.capturing())

    def _catch_up(self, work: Work, wait: Callable[[], object], capture: object) -> None:
        if capture is self._streams.capturing():  # no wait may cross the edge of a capture
            self._caught_up.add(work)
            with internals.modes_off():
                wait()

    def is_waited_for(self, work: Work) -> bool:
        """Has the program put the current stream behind it?"""
        current = self._streams.current(work.stream.device)
        return self._streams.meant.is_done(work.stream.number, work.time, current.number)

    def _builds_on(self, own: Stream, launch: DeviceCall) -> bool:
        """Does it use memory that is in order only because the group's earlier calls come first?"""
        streams, call = self._streams, launch.call
        earlier = (
            use.work
            for tensors, writes in ((call.sent, False), (call.filled, True))
            for span in filter(None, map(span_of, tensors))
            for use in streams.uses().clashing(span, writes)
        )
        return any(
            streams.meant.is_done(work.stream.number, work.time, own.number) and not self.is_waited_for(work)
            for work in earlier
        )


def _order_key(call: CollectiveCall, current: Stream, batched: bool) -> Hashable:
    """NCCL keeps the order of the calls that share this."""
    # Outside a batch each peer has its own stream, unless the group was bound to its device when it was made.
    shares_stream = batched or (call.group and call.group.is_bound)
    return call.group and call.group.name, current.device, None if shares_stream else call.peer
