"""Writes the note for a missing wait that `watch/races.py` has found: where the wait belongs, and its code."""

import sys
from contextlib import suppress
from types import FrameType
from typing import Any

import torch

from detaudit.record.device.backend import Stream
from detaudit.record.device.uses import Work
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.terms import Phase
from detaudit.trace.notes import MissingWait, NotCompared, Queuer, Trial
from detaudit.trace.plan import RecordRun
from detaudit.trace.sites import Kind, Place


class MissingWaitNotes:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._written: set[tuple[Place, Place, Trial]] = set()
        # For each site that queues work during a backward pass, this says whose code it is.
        self.queuers: dict[LoggedSite, Queuer] = {}

    def add_queuer(self, site: LoggedSite) -> None:
        """Note whose code is queueing work at `site`, which can be told only while that code runs."""
        self.queuers[site] = self._queuer(site)

    def write(
        self,
        site: LoggedSite,
        work: Work,
        waiter: Stream | None,
        trial: Trial,
        *,
        writes: bool,
        freed: bool = False,
        unfilled: bool = False,
    ) -> None:
        """Note that `waiter`, or the host if that is None, uses memory at `site` without having waited for `work`.

        One note is written for each pair of places and outcome of the trial. The flags are fields of `MissingWait`.
        """
        log = self._log
        earlier = work.site
        assert earlier is not None
        key = site.place, earlier.place, trial
        if key in self._written:
            return
        self._written.add(key)
        frame = self._running_frame(site)
        within_pass = self._is_within_pass(site, work)
        if within_pass:
            # Synchronizing is right whichever stream is current on the line after the work.
            wait = _cuda_call("synchronize", work.stream)
            queued_by = self.queuers.get(earlier, Queuer.USER)
        else:
            wait = _wait_code(site, work, waiter, frame)
            queued_by = Queuer.USER
        note = MissingWait(
            site=site,
            earlier=earlier,
            step=log.step,
            writes=writes,
            wait=wait,
            trial=trial,
            freed=freed,
            unfilled=unfilled,
            in_autograd=site.phase is Phase.BACKWARD and frame is None,
            within_pass=within_pass,
            queued_by=queued_by,
        )
        log.note(note)
        if isinstance(log.plan.kind, RecordRun):
            log.note_once(NotCompared(text=f"what comes of it that {note.sentence}; only an audit tries that"))

    def handle_wait_code(self, site: LoggedSite, handle: object) -> str:
        """Return the code that waits for a collective, as it can be written at the site's line."""
        name = _name_of(handle, self._running_frame(site)) or "handle"
        return f"{name}.wait()"

    def _is_within_pass(self, site: LoggedSite, work: Work) -> bool:
        """Return whether autograd makes the use at `site`, in the same backward pass that queued the work."""
        backward = self._log.thread().backward
        if backward is None or work.time <= backward.began:
            return False
        return not self._runs_inside_pass(site)

    def _queuer(self, site: LoggedSite) -> Queuer:
        backward = self._log.thread().backward
        if backward is None or self._runs_inside_pass(site):
            return Queuer.USER
        start = backward.scope.context.stack
        is_called_by_pass = len(site.stack) > len(start) and site.stack[: len(start)] == start
        return Queuer.LIBRARY if is_called_by_pass else Queuer.AUTOGRAD

    def _runs_inside_pass(self, site: LoggedSite) -> bool:
        """Return whether the site's line is running in code that this thread's backward pass called, such as a hook."""
        backward = self._log.thread().backward
        start_of_pass = backward.scope.frame if backward else None
        return self._running_frame(site, stop=start_of_pass) is not None

    def _running_frame(self, site: LoggedSite, stop: FrameType | None = None) -> FrameType | None:
        """Return the running frame of the site's line, inside `stop`. A backward op has none: its forward is over."""
        frame: FrameType | None = sys._getframe().f_back
        while frame is not None and frame is not stop:
            if self._log.frames.is_user(frame.f_code.co_filename):
                break
            frame = frame.f_back
        if frame is None or site.frame is None:
            return None
        is_at_site = frame.f_code.co_filename == site.frame.file and frame.f_lineno == site.frame.line
        return frame if is_at_site else None


def _wait_code(site: LoggedSite, work: Work, waiter: Stream | None, frame: FrameType | None) -> str:
    """Return the code of the missing wait, as it can be written at `frame`."""
    stream = work.stream
    if site.kind is Kind.HANDOVER:
        # Outside code uses the memory at an unknown line, so this wait goes right after the work.
        return f"{_cuda_call('current_stream', stream)}.synchronize()"
    if handle_name := _name_of_handle(work, frame):
        return f"{handle_name}.wait()"
    stream_name = _name_of(stream.real, frame)
    if stream_name is None and stream.is_default and waiter:
        stream_name = _cuda_call("default_stream", stream)
    if stream_name is None:
        return _cuda_call("synchronize", stream)
    if waiter is None:
        return f"{stream_name}.synchronize()"
    return f"{_cuda_call('current_stream', waiter)}.wait_stream({stream_name})"


def _cuda_call(function: str, stream: Stream) -> str:
    """Return the code that calls a `torch.cuda` function for the stream's device. The default is the current device."""
    index = stream.device.index
    if index == torch.cuda.current_device():
        return f"torch.cuda.{function}()"
    return f"torch.cuda.{function}({index})"


def _name_of_handle(work: Work, frame: FrameType | None) -> str | None:
    """Return the name that the code at `frame` has for the work's handle, if the work is a collective."""
    if work.handle is None:
        return None
    handle = work.handle()
    return _name_of(handle, frame) if handle else None


def _name_of(target: object, frame: FrameType | None) -> str | None:
    """Return the name that the code at `frame` has for a stream or a handle: a variable, or an attribute of one."""
    if frame is None:
        return None
    values = frame.f_globals | frame.f_locals
    for variable, owner in list(values.items()):
        with suppress(AttributeError, TypeError):
            # This runs no code of the program's, as `getattr` might.
            attributes = object.__getattribute__(owner, "__dict__")
            values |= {f"{variable}.{attribute}": value for attribute, value in attributes.items()}
    for name, value in values.items():
        if _is_same(value, target):
            return name
    return None


def _is_same(value: Any, target: Any) -> bool:
    """Return whether two objects are the same. One stream can have several, of `torch.Stream` and its subclasses."""
    if issubclass(type(value), torch.Stream) and isinstance(target, torch.Stream):
        return (value.device, value.stream_id) == (target.device, target.stream_id)
    return value is target
