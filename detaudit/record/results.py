"""Records the values that the verdict depends on."""

import math
from collections.abc import Sequence
from operator import itemgetter
from types import FrameType
from typing import Any

import numpy as np
import torch

from detaudit.record import internals
from detaudit.record.fingerprints import Fingerprints, digest
from detaudit.record.journal import Journal, Lane
from detaudit.record.keeper import Keeper
from detaudit.record.pins import Pins
from detaudit.tensors import contents
from detaudit.trace.events import Kind

Named = Sequence[tuple[str, torch.Tensor]]


class Results:
    def __init__(self, journal: Journal, fingerprints: Fingerprints, keeper: Keeper, pins: Pins) -> None:
        self._pins = pins
        self._journal, self._fingerprints, self._keeper = journal, fingerprints, keeper
        self._peaks: dict[tuple[Any, ...], torch.Tensor] = {}

    def of_value(
        self, role: str, value: object, lane: Lane, frame: FrameType | None, module: str | None = None
    ) -> None:
        """Record all that `value` holds. Outside scripts, its numbers and strings are results too."""
        found = contents(value)
        named, texts = list(found.tensors), []
        if not self._journal.plan.script and role != "saved":  # a checkpoint may well hold the time
            for path, kind in found.opaque:
                self._journal.note_once("not_compared", f"{role}{path}, of type {kind}")
            lane.quiet += 1
            try:
                for path, plain in found.plain:
                    array = np.array(plain)
                    if array.dtype.kind in "biufc":
                        named.append((path, torch.from_numpy(array)))
                    else:
                        texts.append(array.tolist())
            finally:
                lane.quiet -= 1
        named.sort(key=itemgetter(0))  # the order of a dict's keys is no result
        self.record(role, named, lane, frame, module, digest(texts) if texts else 0)

    def record(
        self,
        role: str,
        named: Named,
        lane: Lane,
        frame: FrameType | None,
        module: str | None = None,
        constants: int = 0,
    ) -> None:
        journal = self._journal
        # How far a loader has read ahead is a matter of timing.
        if (not named and not constants) or journal.loads_data or lane.loading:
            return
        names, tensors = tuple(name for name, _ in named), [tensor for _, tensor in named]
        lane.quiet += 1
        try:
            mark = journal.mark(Kind.RESULT, role, lane.phase, lane, frame, names=names, module=module)
            self._pins.in_place(mark, lane.scope, tensors)
            values = self._fingerprints.in_order(tensors)
            journal.emit(mark, constants, values, [])
            if not internals.capturing():
                self._keeper.result(mark, tensors, values)
                # The other runs either equal the first or differ, and a difference outranks NaN.
                if journal.plan.run == 0 or journal.plan.tolerance:
                    self._note_peaks(role, [pair for pair, value in zip(named, values, strict=True) if value[0]])
        finally:
            lane.quiet -= 1

    def _note_peaks(self, role: str, named: Named) -> None:
        """Track each result's extremes on its device. They are NaN if any element was."""
        groups: dict[torch.device, tuple[list[str], list[torch.Tensor]]] = {}
        with internals.plain_torch():
            for name, whole in named:
                plain = internals.unwrap(whole)
                for tensor in internals.parts(plain) or [plain]:
                    real = tensor.abs() if tensor.is_complex() else tensor
                    if real.is_floating_point() and real.numel():
                        names, extremes = groups.setdefault(tensor.device, ([], []))
                        names.append(name)
                        extremes += (real.float() if real.element_size() == 1 else real).aminmax()
            for device, (names, extremes) in groups.items():
                peaks, key = torch.stack(extremes).abs().view(-1, 2).amax(1), (role, device, *names)
                self._peaks[key] = torch.maximum(peaks, self._peaks[key]) if key in self._peaks else peaks

    def summary(self) -> dict[str, object]:
        """The results that held a NaN, and for each gradient whether it was ever other than zero."""
        nan, gradients = set(), dict[str, bool]()
        for (role, _, *names), peaks in self._peaks.items():
            for name, peak in zip(names, peaks.tolist(), strict=True):
                if math.isnan(peak):
                    nan.add((role, name))
                if role == "gradient":
                    gradients[name] = gradients.get(name, False) or peak != 0
        return {"nan": sorted(nan), "gradients": gradients}
