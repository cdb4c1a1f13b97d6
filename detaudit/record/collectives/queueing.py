"""Tells the search for missing waits which stream a collective's work is on.

NCCL puts an asynchronous call on a stream of its own, behind the current one. Python cannot reach that stream, so a
stream of the recorder's stands in for it. Any other call is on the current stream, or is worked on by the host.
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
    """The streams and launches of one collective on a CUDA device."""

    site: LoggedSite
    call: CollectiveCall
    current: Stream
    # This is the stand-in for NCCL's stream.
    own: Stream | None
    # This is the part of the call that is on the current stream.
    here: Work | None = None
    # This is the part that is on NCCL's stream.
    aside: Work | None = None


class Cover(NamedTuple):
    """The work on one device that a wait for a handle or a future covers."""

    device: torch.device
    milestone: Milestone
    # This is the launch on NCCL's stream, if there is one.
    queued: Work | None = None


class Queueing:
    def __init__(self, streams: Streams, races: Races) -> None:
        self._streams = streams
        self._races = races
        # These are the stand-ins for NCCL's streams, by `_order_key`.
        self._own: dict[Hashable, Stream] = {}
        # This is the latest work on each stand-in.
        self._latest: dict[Stream, Work] = {}
        # The recorder has itself made a stream wait for this work.
        self._caught_up: set[Work] = set()

    def before(self, site: LoggedSite, call: CollectiveCall, *, batched: bool, awaited: bool) -> DeviceCall | None:
        """Check the memory of a call that is about to be made for missing waits. Return None if it is not on CUDA.

        `awaited` says that C++ will wait for the call before anything uses its memory.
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
            # This wait lets the inputs be hashed on the current stream.
            streams.backend.wait(launch.own, current)
            streams.meant.wait_for_stream(launch.own.number, current.number)
        launch.here = self._races.before(site, call.sent, call.filled)
        if is_aside and launch.own and launch.here:
            launch.aside = self._races.queue(site, launch.own, behind=current)
        return launch

    def run(self, launch: DeviceCall | None, op: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the op, behind the delay if its work is being delayed."""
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
        """Note the memory that the call uses, and return the work that a wait for it covers."""
        streams, call = self._streams, launch.call
        work = launch.aside if is_aside else None
        if work is None:
            if launch.here:
                self._races.after(launch.here, received, call.sent, copies=False)
            if launch.own:
                # NCCL keeps the order of calls, whatever their streams.
                streams.follows(launch.own, launch.current)
            return self.cover(launch.current.device)
        streams.follows(launch.current, work.stream)
        streams.several = True
        for tensors, writes in ((call.read_late, False), (received, True)):
            for tensor in tensors:
                if span := span_of(tensor):
                    streams.uses().add(work, span, writes, tensor)
        return Cover(launch.current.device, streams.milestone(work.stream), work)

    def cover(self, device: torch.device) -> Cover:
        """Return all the work that is queued on the device's current stream."""
        return Cover(device, self._streams.milestone(self._streams.current(device)))

    def waited_for(self, covers: list[Cover], *, by_host: bool = False) -> None:
        """Note that the program has made the current streams wait for this work, or the host if `by_host`."""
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
                # The stand-in now catches up through the current stream. Keeping the handle would keep the call's
                # memory alive.
                self.ends_with(work, partial(streams.backend.wait, current, work.stream))

    def ends_with(self, work: Work, wait: Callable[[], object]) -> None:
        """Register `wait` as the way to make the current stream wait for this work on NCCL's stream.

        That covers all earlier work there too. `wait` is called only if the recorder has to add a wait, so that a
        correct program is left as it is.
        """
        self._latest[work.stream] = work
        work.stream.catch_up = partial(self._catch_up, work, wait, self._streams.capturing())

    def _catch_up(self, work: Work, wait: Callable[[], object], capture: object) -> None:
        # No wait may cross the edge of a capture.
        if capture is self._streams.capturing():
            self._caught_up.add(work)
            with internals.modes_off():
                wait()

    def is_waited_for(self, work: Work) -> bool:
        """Return whether the program has made the current stream wait for the work."""
        current = self._streams.current(work.stream.device)
        return self._streams.meant.is_done(work.stream.number, work.time, current.number)

    def _builds_on(self, own: Stream, launch: DeviceCall) -> bool:
        """Return whether the call's use of memory is in order only because the group's earlier calls come first."""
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
    """Return a key that is equal for the calls that NCCL keeps in order."""
    # Outside a batch each peer has its own stream, unless the group was bound to its device when it was made.
    shares_stream = batched or (call.group and call.group.is_bound)
    return call.group and call.group.name, current.device, None if shares_stream else call.peer
