"""Pins values inside a CUDA graph, where nothing can be read: the graph itself swaps in the first run's values.

Before each replay, the first run's input hashes and outputs are copied into buffers that the graph reads. A captured
`torch.where` picks those outputs if this replay's input hashes are the same.
"""

from collections.abc import Callable, Sequence

import torch

from detaudit.record import internals
from detaudit.record.device.backend import Backend
from detaudit.record.device.capture import Capture
from detaudit.record.values.fingerprints import digest
from detaudit.record.values.sizes import on_host, same_bits
from detaudit.record.values.store import Store

# This number is appended to the hashes of the inputs, so that memory which nothing has set never matches.
_ARMED = 0x5EED_5EED_5EED_5EED


class CapturedPin:
    """The pin of one captured op. At each replay, equal inputs get the outputs of that replay in the first run."""

    def __init__(
        self, capture: Capture, key: int, store: Store, differed: Callable[[torch.Tensor, torch.Tensor], None]
    ) -> None:
        self._capture, self._key, self._store, self._differed = capture, key, store, differed
        self._first: tuple[torch.Tensor, list[torch.Tensor]] | None = None

    def capture(self, backend: Backend, hashes: list[torch.Tensor], made: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Capture the choice between the first run's outputs and `made`, and return the chosen tensors."""
        armed = torch.full((), _ARMED, dtype=torch.int64, device=self._capture.device)
        self._inputs, self._made = torch.stack([*hashes, armed]), [tensor.detach().clone() for tensor in made]
        self._first_inputs, *self._first_made = backend.lasting([self._inputs, *self._made])
        self._capture.before.append(self._stage)
        self._capture.script.append(self._settle)
        equal = (self._inputs == self._first_inputs).all()
        return [torch.where(equal, first, own) for first, own in zip(self._first_made, self._made, strict=True)]

    def _stage(self) -> None:
        """Before a replay, copy in what the first run stored for it."""
        self._first = self._store.get(digest(self._key, self._capture.replays))
        with internals.plain_torch(), torch.inference_mode():
            if self._first and [each.shape for each in self._first[1]] == [each.shape for each in self._made]:
                self._first_inputs.copy_(self._first[0])
                for staged, value in zip(self._first_made, self._first[1], strict=True):
                    staged.copy_(value)

    def _settle(self, _: object) -> None:
        """After a replay, store its values if it is the first run's, or else report those that differed."""
        with internals.plain_torch(), torch.inference_mode():
            # The pin is disarmed, since the graph may be replayed after the audit.
            self._first_inputs.zero_()
        inputs, made = on_host(self._inputs), list(map(on_host, self._made))
        if self._first is None:
            self._store.put(digest(self._key, self._capture.replays), (inputs, made))
        elif same_bits(self._first[0], inputs):
            for first, now in zip(self._first[1], made, strict=False):
                if not same_bits(first, now):
                    self._differed(first, now)
