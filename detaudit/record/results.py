"""Records the values that the verdict depends on."""

from collections.abc import Sequence
from types import FrameType

import numpy as np
import torch

from detaudit.record import internals
from detaudit.record.fingerprints import Fingerprints, digest
from detaudit.record.journal import Journal, Lane
from detaudit.record.keeper import Keeper
from detaudit.tensors import contents
from detaudit.trace.events import Kind

Named = Sequence[tuple[str, torch.Tensor]]


class Results:
    def __init__(self, journal: Journal, fingerprints: Fingerprints, keeper: Keeper) -> None:
        self._journal, self._fingerprints, self._keeper = journal, fingerprints, keeper
        self._peaks: dict[tuple[str, torch.device], torch.Tensor] = {}

    def of_value(
        self, role: str, value: object, lane: Lane, frame: FrameType | None, module: str | None = None
    ) -> None:
        """Record all that `value` holds. Outside scripts, its numbers and strings are results too."""
        found = contents(value)
        named, texts = list(found.tensors), []
        if not self._journal.plan.script:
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
            values = self._fingerprints.in_order(tensors)
            journal.emit(mark, constants, values, [])
            if not internals.capturing():
                self._keeper.result(mark, tensors, values)
                # The other runs either equal the first or differ, and a difference outranks NaN.
                if journal.plan.run == 0 or journal.plan.tolerance:
                    self._note_peaks(role, [t for t, value in zip(tensors, values, strict=True) if value[0]])
        finally:
            lane.quiet -= 1

    def _note_peaks(self, role: str, tensors: list[torch.Tensor]) -> None:
        """Track each role's largest magnitude on its device. It is NaN if any element was."""
        extremes: dict[torch.device, list[torch.Tensor]] = {}
        with internals.plain_torch():
            for whole in tensors:
                plain = internals.unwrap(whole)
                for tensor in internals.parts(plain) or [plain]:
                    real = tensor.abs() if tensor.is_complex() else tensor
                    if real.is_floating_point() and real.numel():
                        real = real.float() if real.element_size() == 1 else real
                        extremes.setdefault(tensor.device, []).extend(real.aminmax())
            for device, found in extremes.items():
                earlier = self._peaks.get((role, device))
                self._peaks[role, device] = torch.stack(found if earlier is None else [*found, earlier]).abs().max()

    def summary(self) -> dict[str, list[str]]:
        peaks = [(role, float(peak)) for (role, _), peak in self._peaks.items()]
        return {
            "nan": sorted({role for role, peak in peaks if peak != peak}),
            "nonzero": sorted({role for role, peak in peaks if peak != 0}),
        }
