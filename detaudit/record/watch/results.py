"""Records results: the values that the verdict depends on, such as outputs, gradients, parameters and saves.

It also notes which results held a NaN and which gradients were always zero, since runs can agree for those reasons
alone.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from types import FrameType
from typing import Any, NamedTuple

import torch

from detaudit.record import internals, tensor_parts
from detaudit.record.device.streams import Streams
from detaudit.record.intervene.pins import Pins
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.values.fingerprints import Fingerprints
from detaudit.record.values.measurements import Measurements
from detaudit.record.watch import plain
from detaudit.record.watch.plain import Plain
from detaudit.record.watch.races import Races
from detaudit.tensors import Contents, contents
from detaudit.terms import READ_OR_SAVED, Frame, Role
from detaudit.trace.events import FINGERPRINT, NO_STORAGE, plain_value
from detaudit.trace.notes import End, NotCompared, SeveralThreads
from detaudit.trace.sides import SideRun
from detaudit.trace.sites import Kind

Named = Sequence[tuple[str, torch.Tensor]]
_NOTHING = Plain([], {}, 0)
_NAME = itemgetter(0)
_TENSOR = itemgetter(1)


class PeakRange(NamedTuple):
    """The range over time of each result's largest magnitude.

    `most` is NaN if the magnitude ever was, and `least` only if it always was.
    """

    least: torch.Tensor
    most: torch.Tensor


class Results:
    """Turns the values that the hooks find into the events of results."""

    def __init__(
        self,
        log: EventLog,
        fingerprints: Fingerprints,
        measurements: Measurements,
        pins: Pins,
        streams: Streams,
        races: Races,
    ) -> None:
        self._log = log
        self._fingerprints = fingerprints
        self._measurements = measurements
        self._pins = pins
        self._streams = streams
        self._races = races
        # Under `--vary`, or to follow shadows, this is given each result's tensors and its numbers.
        self.listener: Callable[[LoggedSite, Named, Named], None] | None = None
        # This becomes true once parameters have been among the results.
        self._has_parameters = False
        # The key is a role, a stream or device, and the names of the results.
        self._peaks: dict[tuple[Any, ...], PeakRange] = {}
        # For each pooled site, this has the one thread that has reached it, or None for several.
        self._threads: dict[str, ThreadState | None] = {}

    def of_value(
        self,
        role: Role,
        value: object,
        thread: ThreadState,
        frame: FrameType | None,
        maker: Callable[..., object] | None = None,
        **fields: Any,
    ) -> None:
        """Record all that `value` holds. `maker` is the function that returned it.

        The numbers and texts are an event of their own, since they are blamed on the line where `maker` returns.
        """
        if type(value) is torch.Tensor:
            self.record(role, [("", value)], thread, frame, **fields)
            return
        found = contents(value)
        with thread.pause():
            beside = plain.prepare(found, found.plain)
        self._note_opaque(role, found)
        ending = self._log.frames.ending(maker) if maker else ()
        self.record(role, [], thread, frame, beside, ending, **fields)
        self.record(role, _by_name(found.tensors), thread, frame, **fields)

    def of_saved(self, value: object, thread: ThreadState, frame: FrameType | None, is_checkpoint: bool) -> None:
        """Record a value that is being saved, as one event. If it is a checkpoint, its entries come first."""
        entries: Named = []
        with thread.pause():
            if is_checkpoint and not self._is_loading(thread):
                entries = _checkpoint_entries(value)
            found = contents(value, saved=True)
            beside = plain.prepare(found, found.plain)
        entry_ids = {id(tensor) for _, tensor in entries}
        others = [(name, tensor) for name, tensor in _by_name(found.tensors) if id(tensor) not in entry_ids]
        self._note_opaque(Role.SAVED, found)
        self.record(Role.SAVED, [*entries, *others], thread, frame, beside, checkpoint_entries=len(entries))

    def _is_loading(self, thread: ThreadState) -> bool:
        return self._log.loads_data or thread.loading > 0

    def _note_opaque(self, role: Role, found: Contents) -> None:
        for path, kind in found.opaque[: plain.MAX_NAMED]:
            self._log.note_once(NotCompared(text=f"{role}{path}, of type {kind}"))

    def record(
        self,
        role: Role,
        named: Named,
        thread: ThreadState,
        frame: FrameType | None,
        beside: Plain = _NOTHING,
        ending: tuple[Frame, ...] = (),
        *,
        checkpoint_entries: int = 0,
        incidental: bool = False,
        late: bool = False,
        **fields: Any,
    ) -> None:
        """Record tensors and the plain values `beside` them as one event.

        `ending` extends the stack of its site. The arguments after that go into the site's fields.
        """
        log = self._log
        if not named and not any(beside):
            return
        tensor_count = checkpoint_entries if role is Role.SAVED else len(named)
        fields = {
            "names": (*map(_NAME, named), *map(_NAME, beside.numbers), *beside.texts),
            "module": None,
            "tensor_count": tensor_count,
            "incidental": incidental or self._is_loading(thread),
            "late": late,
            **fields,
        }
        thread.paused += 1
        try:
            site = log.site(Kind.RESULT, role, thread.phase, thread, frame, **fields)
            if ending and ending[0].user:
                site = log.vary(site, stack=site.stack + ending)
            if site.pooled:
                self._note_thread(site, thread)
            if self.listener:
                self.listener(site, named, beside.numbers)
            self._write(site, role, thread, named, beside)
        finally:
            thread.paused -= 1

    def _note_thread(self, site: LoggedSite, thread: ThreadState) -> None:
        """Write a note when a second thread reaches a pooled site, since the order of its results then varies."""
        only_thread = self._threads.setdefault(site.key, thread)
        if only_thread is not None and only_thread is not thread:
            self._threads[site.key] = None
            self._log.note(SeveralThreads(site=site))

    def _write(self, site: LoggedSite, role: Role, thread: ThreadState, named: Named, beside: Plain) -> None:
        """Pin, hash and measure the values of a result, and write its event."""
        with_numbers = [*named, *beside.numbers]
        tensors = list(map(_TENSOR, with_numbers))
        if role is Role.SAVED:
            self._races.read(site, tensors)
        if site.slots:
            self._pins.in_place(site, thread.scope, tensors)
        ready: Sequence[Any] = tensors
        if role not in READ_OR_SAVED:
            ready = self._fingerprints.at_rest(tensors, result=True)
            if self._fingerprints.unawaited.fillings:
                self._record_when_whole(role, named)
        values = self._fingerprints.in_order(ready)
        # The tensors that were made from numbers are temporary, so their storages mean nothing.
        for slot in range(len(named), len(values)):
            fingerprint, _, form, _ = values[slot]
            values[slot] = (fingerprint, NO_STORAGE, form, 0)
        texts = list(map(plain_value, beside.texts.values()))
        if site.shallow:
            self._log.emit_packed(site, beside.structure, values + texts)
        else:
            self._log.emit(site, beside.structure, values + texts, [])
        self._measurements.result(site, tensors, values)
        if self._looks_for_nan(site, role):
            # What a checkpoint holds beside its entries, such as the best loss so far, may well be NaN.
            checked = named[: site.tensor_count] if role is Role.SAVED else with_numbers
            readable = [pair for pair, value in zip(checked, values, strict=False) if value[FINGERPRINT]]
            with self._streams.looking(ready):
                self._note_peaks(role, readable)

    def _record_when_whole(self, role: Role, named: Named) -> None:
        """Record the tensors that a collective is still filling once the program has waited for it."""
        unawaited = self._fingerprints.unawaited

        def record(name: str, tensor: torch.Tensor) -> None:
            self.record(role, [(name, tensor)], self._log.thread(), sys._getframe(), late=True)

        for name, tensor in named:
            if unawaited.is_filling(tensor):
                unawaited.when_whole(tensor, partial(record, name, tensor))

    def _looks_for_nan(self, site: LoggedSite, role: Role) -> bool:
        """Return whether to check this result for NaN."""
        log = self._log
        if role in READ_OR_SAVED and not site.is_main:
            return False
        self._has_parameters |= role is Role.PARAMETER
        # NaN stays in a parameter that it has reached, so it is enough to check the last step, those that run new code,
        # and powers of two. Under `--vary` every step is checked, since the sides are compared in each and the last is
        # not known beforehand.
        stays_in_parameters = self._has_parameters and role not in READ_OR_SAVED
        if site.shallow and stays_in_parameters and not isinstance(log.plan.kind, SideRun):
            if log.plan.zoom and log.step == log.plan.zoom.last:
                return True
            is_zero_or_power_of_two = log.step.bit_count() <= 1
            if not is_zero_or_power_of_two and log.step not in log.new_steps:
                return False
        # The other runs either equal the first or differ, and a difference outranks NaN.
        return log.run.number == 0 or log.plan.tolerance is not None

    def forked(self) -> None:
        """Forget the parent's results, which may be on a device that a child may not touch."""
        self._peaks = {}

    def _note_peaks(self, role: Role, named: Named) -> None:
        """Track each result's extremes on its device. They are NaN if any element was."""
        groups: dict[torch.device, tuple[list[str], list[torch.Tensor]]] = {}
        with internals.plain_torch():
            for name, whole in named:
                for tensor in _real_parts(whole):
                    names, extremes = groups.setdefault(tensor.device, ([], []))
                    names.append(name)
                    extremes += tensor.aminmax()
            for device, (names, extremes) in groups.items():
                peaks = torch.stack(extremes).abs().view(-1, 2).amax(1)
                add = partial(self._add_peaks, role, names, peaks)
                capture = None if device.type == "cpu" else self._streams.capturing()
                if capture:
                    capture.script.append(add)
                else:
                    add()

    def _add_peaks(self, role: Role, names: list[str], peaks: torch.Tensor, *_: object) -> None:
        streams = self._streams
        queue = streams.current(peaks.device) if streams.is_on_device(peaks) else peaks.device
        key = (role, queue, *names)
        with internals.plain_torch():
            least, most = self._peaks.get(key, (peaks, peaks))
            self._peaks[key] = PeakRange(torch.fmin(peaks, least), torch.maximum(peaks, most))

    def summed_up(self, end: End) -> End:
        """Add to `end` the results that held a NaN, and whether each gradient was ever nonzero, or ever finite."""
        nan = set()
        was_nonzero: dict[str, bool] = {}
        finite_gradients = set()
        parameters_changed = False
        for (role, _, *names), peaks in self._peaks.items():
            for name, least, most in zip(names, peaks.least.tolist(), peaks.most.tolist(), strict=True):
                if math.isnan(most):
                    nan.add((role, name))
                if role == Role.GRADIENT:
                    was_nonzero[name] = was_nonzero.get(name, False) or most != 0
                    if math.isfinite(least):
                        finite_gradients.add(name)
                elif role == Role.PARAMETER and least < most:
                    parameters_changed = True
        never_finite = []
        if not parameters_changed:
            never_finite = sorted(was_nonzero.keys() - finite_gradients)
        return replace(end, nan=tuple(sorted(nan)), gradients=was_nonzero, never_finite=tuple(never_finite))


def _by_name(named: Named) -> Named:
    """Sort tensors by their names, since the order of a dict's keys is no result."""
    return sorted(named, key=_NAME)


def _checkpoint_entries(checkpoint: object) -> Named:
    """Return the tensors of a saved module's state dict, or else those that are inside no module or optimizer."""
    if isinstance(checkpoint, torch.nn.Module):
        checkpoint = checkpoint.state_dict(keep_vars=True)
    return _by_name(contents(checkpoint).tensors)


def _real_parts(whole: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the parts of a tensor that can hold a NaN, each in a dtype that `aminmax` takes."""
    inner = tensor_parts.unwrap(whole)
    for part in tensor_parts.parts(inner) or [inner]:
        if part.is_complex():
            part = part.abs()
        if part.is_floating_point() and part.numel():
            if part.element_size() == 1:
                part = part.float()
            yield part
