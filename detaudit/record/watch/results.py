"""Records results: the values that the verdict depends on, such as outputs, gradients, parameters and saves.

It also notes which results held a NaN and which gradients were always zero, since runs can agree for those reasons
alone. A site's `revision` is the first revision of the trace format that recorded it (see `detaudit.trace.names`).
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from types import FrameType
from typing import Any, NamedTuple

import torch

from detaudit.record import internals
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
from detaudit.trace.events import NO_STORAGE, plain_value
from detaudit.trace.names import WHOLE_RESULTS, WHOLE_SAVES
from detaudit.trace.notes import End, NotCompared, SeveralThreads
from detaudit.trace.sides import SideRun
from detaudit.trace.sites import Kind

Named = Sequence[tuple[str, torch.Tensor]]
_NOTHING = Plain([], {}, 0)


class PeakRange(NamedTuple):
    """The range over time of each result's largest magnitude.

    `most` is NaN if the magnitude ever was, and `least` only if it always was.
    """

    least: torch.Tensor
    most: torch.Tensor


class Results:
    def __init__(
        self,
        log: EventLog,
        fingerprints: Fingerprints,
        measurements: Measurements,
        pins: Pins,
        streams: Streams,
        races: Races,
    ) -> None:
        self._pins, self._streams, self._races = pins, streams, races
        self._log, self._fingerprints, self._measurements = log, fingerprints, measurements
        # Under `--vary`, this is given each result's tensors and its numbers.
        self.tell: Callable[[LoggedSite, Named, Named], None] | None = None
        # This becomes true once parameters have been among the results.
        self._updates = False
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
        """Record all that `value` holds. `maker` is the function that returned it."""
        found = contents(value)
        if type(value) is not torch.Tensor:
            with thread.pause():
                beside = plain.prepare(found, found.plain)
            self._note_opaque(role, found)
            ending = self._log.frames.ending(maker) if maker else ()
            self.record(role, [], thread, frame, beside, ending, revision=WHOLE_RESULTS, **fields)
        # The order of a dict's keys is no result.
        self.record(role, sorted(found.tensors, key=itemgetter(0)), thread, frame, **fields)

    def of_saved(self, value: object, thread: ThreadState, frame: FrameType | None, revision: int) -> None:
        """Record a value that is being saved.

        `revision` is the first that recorded this way of saving. What revision 1 did not see goes into a separate
        event, so that the rest can still be compared with an old recording.
        """
        log, first = self._log, []
        with thread.pause():
            if revision == 1 and not (log.loads_data or thread.loading):
                state = value.state_dict(keep_vars=True) if isinstance(value, torch.nn.Module) else value
                first = sorted(contents(state).tensors, key=itemgetter(0))
            found, known = contents(value, saved=True), {id(tensor) for _, tensor in first}
            beside = plain.prepare(found, found.plain)
            named = sorted((pair for pair in found.tensors if id(pair[1]) not in known), key=itemgetter(0))
        self._note_opaque(Role.SAVED, found)
        self.record(Role.SAVED, first, thread, frame)
        self.record(Role.SAVED, named, thread, frame, beside, revision=WHOLE_RESULTS)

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
        **fields: Any,
    ) -> None:
        """Record tensors and the plain values `beside` them as one event. `ending` extends the stack of its site."""
        log = self._log
        if not named and not any(beside):
            return
        if log.loads_data or thread.loading:
            fields["revision"] = WHOLE_RESULTS
        real, named = len(named), [*named, *beside.numbers]
        names, tensors = (*(name for name, _ in named), *beside.texts), [tensor for _, tensor in named]
        thread.paused += 1
        try:
            fields = {"names": names, "module": None, "revision": 1} | fields
            site = log.site(Kind.RESULT, role, thread.phase, thread, frame, **fields)
            if ending and ending[0].user:
                site = log.vary(site, stack=site.stack + ending)
            if site.pooled and self._threads.setdefault(site.key, thread) not in (thread, None):
                self._threads[site.key] = None
                log.note(SeveralThreads(site=site))
            if self.tell:
                self.tell(site, named[:real], beside.numbers)
            if role is Role.SAVED:
                self._races.read(site, tensors)
            self._pins.in_place(site, thread.scope, tensors)
            ready = tensors if role in READ_OR_SAVED else self._fingerprints.at_rest(tensors, result=True)
            if self._fingerprints.unawaited.fillings and role not in READ_OR_SAVED:
                self._record_when_whole(role, named[:real])
            values = self._fingerprints.in_order(ready)
            # The tensors that were made from numbers are temporary, so their storages mean nothing.
            values[real:] = [(fingerprint, NO_STORAGE, form, 0) for fingerprint, _, form, _ in values[real:]]
            texts = [plain_value(fingerprint) for fingerprint in beside.texts.values()]
            if site.shallow:
                log.emit_packed(site, beside.structure, values + texts)
            else:
                log.emit(site, beside.structure, values + texts, [])
            self._measurements.result(site, tensors, values)
            if self._looks_for_nan(site, role):
                with self._streams.looking(ready):
                    self._note_peaks(role, [pair for pair, value in zip(named, values, strict=True) if value[0]])
        finally:
            thread.paused -= 1

    def _record_when_whole(self, role: Role, named: Named) -> None:
        """Record the tensors that a collective is still filling once the program has waited for it."""
        unawaited = self._fingerprints.unawaited

        def record(name: str, tensor: torch.Tensor) -> None:
            self.record(role, [(name, tensor)], self._log.thread(), sys._getframe(), revision=WHOLE_SAVES)

        for name, tensor in named:
            if unawaited.is_filling(tensor):
                unawaited.when_whole(tensor, partial(record, name, tensor))

    def _looks_for_nan(self, site: LoggedSite, role: Role) -> bool:
        """Return whether to check this result for NaN."""
        log = self._log
        if site.revision > 1 and role in READ_OR_SAVED:
            return False
        self._updates |= role is Role.PARAMETER
        # NaN stays in a parameter that it has reached, so it is enough to check the last step, those that run new code,
        # and powers of two. Under `--vary` every step is checked, since the sides are compared in each and the last is
        # not known beforehand.
        is_side = isinstance(log.plan.kind, SideRun)
        if site.shallow and self._updates and role not in READ_OR_SAVED and not is_side:
            if log.plan.zoom and log.step == log.plan.zoom.last:
                return True
            if log.step & (log.step - 1) and log.step not in log.new_steps:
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
                inner = internals.unwrap(whole)
                for tensor in internals.parts(inner) or [inner]:
                    real = tensor.abs() if tensor.is_complex() else tensor
                    if real.is_floating_point() and real.numel():
                        names, extremes = groups.setdefault(tensor.device, ([], []))
                        names.append(name)
                        extremes += (real.float() if real.element_size() == 1 else real).aminmax()
            for device, (names, extremes) in groups.items():
                add = partial(self._add_peaks, role, names, torch.stack(extremes).abs().view(-1, 2).amax(1))
                if device.type != "cpu" and (capture := self._streams.capturing()):
                    capture.script.append(add)
                else:
                    add()

    def _add_peaks(self, role: Role, names: list[str], peaks: torch.Tensor, *_: object) -> None:
        streams = self._streams
        key = role, streams.current(peaks.device) if streams.is_on_device(peaks) else peaks.device, *names
        with internals.plain_torch():
            least, most = self._peaks.get(key, (peaks, peaks))
            self._peaks[key] = PeakRange(torch.fmin(peaks, least), torch.maximum(peaks, most))

    def summed_up(self, end: End) -> End:
        """Add to `end` the results that held a NaN, and whether each gradient was ever nonzero, or ever finite."""
        nan, gradients, finite, trained = set(), dict[str, bool](), set(), False
        for (role, _, *names), peaks in self._peaks.items():
            for name, least, most in zip(names, peaks.least.tolist(), peaks.most.tolist(), strict=True):
                if math.isnan(most):
                    nan.add((role, name))
                if role == Role.GRADIENT:
                    gradients[name] = gradients.get(name, False) or most != 0
                if role == Role.GRADIENT and math.isfinite(least):
                    finite.add(name)
                trained |= role == Role.PARAMETER and least < most
        never_finite = () if trained else tuple(sorted(gradients.keys() - finite))
        return replace(end, nan=tuple(sorted(nan)), gradients=gradients, never_finite=never_finite)
