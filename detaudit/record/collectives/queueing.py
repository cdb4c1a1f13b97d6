"""Tells the search for missing waits on which stream a collective's work is.

NCCL does not say. But an asynchronous call has its stream wait for the current one, launches, and records an event
behind the launch, and torch reports both. Any other call is on the current stream.
"""

import sys
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from threading import get_ident
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.collectives.calls import CollectiveCall, Ends
from detaudit.record.device.backend import Backend, Stream
from detaudit.record.device.streams import Streams
from detaudit.record.device.uses import Work, span_of
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.patching import is_own_call, pass_on
from detaudit.record.signatures import Signature
from detaudit.record.watch.races import Races


@dataclass(eq=False)
class DeviceCall:
    """A call on a device."""

    site: LoggedSite
    call: CollectiveCall
    current: Stream
    here: Work | None  # its part on the current stream
    aside: Work | None = None  # and on the backend's own
    recorded: bool = False  # gloo also has a stream wait, but then works on the host

    @property
    def group(self) -> Hashable:
        """Calls that share this are ordered by the backend."""
        return self.call.group and self.call.group.name, self.current.device, self.call.between_points


class Queueing:
    def __init__(self, streams: Streams, races: Races) -> None:
        self._streams, self._races = streams, races
        self._own: dict[Hashable, Stream] = {}  # by group
        self._launching: dict[int, DeviceCall] = {}  # by thread

    def install(self, undo: ExitStack) -> None:
        def listen(backend: Backend) -> None:
            backend.listen(undo, "EventWait", self._waits)
            backend.listen(undo, "EventRecord", self._records)

        self._streams.on_start.append(listen)

    def before(self, site: LoggedSite, call: CollectiveCall) -> DeviceCall | None:
        """Check the uses of a call that is about to be made. None if it is not on a device."""
        streams = self._streams
        if streams.backend is None or call.device is None or call.device.type != streams.backend.name:
            return None
        launch = DeviceCall(site, call, streams.current(call.device), None)
        if (own := self._own.get(launch.group)) and self._builds_on(own, launch):
            self._follow(own, launch.current)
        launch.here = self._races.before(site, call.sent, call.filled)
        return launch

    def run(self, launch: DeviceCall | None, op: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if launch is None or launch.here is None or launch.call.ends is Ends.ON_RETURN:
            return pass_on(op.call, args, kwargs)
        self._launching[get_ident()] = launch
        try:
            return pass_on(op.call, args, kwargs)
        finally:
            del self._launching[get_ident()]

    def after(self, launch: DeviceCall, received: list[torch.Tensor], batched: bool) -> Work | None:
        """Take in what the work uses. Returns it, if it is on the backend's own stream."""
        streams, call = self._streams, launch.call
        work = launch.aside if launch.recorded or batched else None
        if work is None:
            if launch.here:
                self._races.after(launch.here, received, call.sent, copies=False)
            if (own := self._own.get(launch.group)) and not call.between_points:
                self._follow(own, launch.current)
            return None
        self._own[launch.group], streams.several = work.stream, True
        for tensors, writes in ((call.read_late, False), (received, True)):
            for tensor in tensors:
                if span := span_of(tensor):
                    streams.uses().add(work, span, writes, tensor)
        return work

    def is_waited_for(self, work: Work) -> bool:
        """Has the program put the current stream behind it? It may have done so in C++."""
        current = self._streams.current(work.stream.device)
        return self._streams.meant.is_done(work.stream.handle, work.time, current.handle)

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
            streams.meant.is_done(work.stream.handle, work.time, own.handle) and not self.is_waited_for(work)
            for work in earlier
        )

    def _follow(self, own: Stream, current: Stream) -> None:
        """Make a wait that NCCL makes unseen, since it runs a group's calls in order whatever their streams."""
        streams = self._streams
        if streams.backend and not (streams.captures and streams.backend.is_capturing(own) != internals.capturing()):
            streams.backend.wait(own, current)
            streams.meant.wait_for_stream(own.handle, current.handle)

    def _waits(self, _: int, handle: int) -> None:
        """This comes before the launch, so that a delay can still get ahead of it."""
        launch, backend = self._launching.get(get_ident()), self._streams.backend
        if not launch or not backend or launch.recorded or handle == launch.current.handle:
            return
        if not is_own_call(sys._getframe().f_back):
            own = backend.with_handle(handle, launch.current.device)
            if self._streams.capturing():
                backend.wait(launch.current, own)  # or a delay would fall outside the graph
            launch.aside = self._races.queue(launch.site, own)

    def _records(self, _: int, handle: int) -> None:
        if (launch := self._launching.get(get_ident())) and launch.aside and launch.aside.stream.handle == handle:
            launch.recorded |= not is_own_call(sys._getframe().f_back)
