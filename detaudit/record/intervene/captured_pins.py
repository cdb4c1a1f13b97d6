"""Pins values inside a CUDA graph, where nothing can be read: the graph itself swaps in the first run's values.

Before each replay, the first run's input hashes and outputs are copied into buffers that the graph reads. A captured
`torch.where` picks those outputs if this replay's input hashes are the same.
"""

from collections.abc import Callable, Sequence

import torch

from detaudit.record import internals
from detaudit.record.device.backend import Backend
from detaudit.record.device.capture import Capture
from detaudit.record.store import Store
from detaudit.record.values.fingerprints import digest
from detaudit.record.values.host import on_host, same_bits
from detaudit.record.values.stored import StoredTensor, store_tensor

# This number is appended to the hashes of the inputs, so that memory which nothing has set never matches.
_GUARD = 0x5EED_5EED_5EED_5EED


class CapturedPin:
    """The pin of one captured op. At each replay, equal inputs get the outputs of that replay in the first run."""

    def __init__(
        self, capture: Capture, key: int, store: Store, on_difference: Callable[[torch.Tensor, torch.Tensor], None]
    ) -> None:
        self._capture = capture
        self._key = key
        self._store = store
        self._on_difference = on_difference
        # These are the first run's input hashes and outputs for the current replay. In the first run there are none.
        self._stored: tuple[StoredTensor, list[StoredTensor]] | None = None

    def capture(self, backend: Backend, hashes: list[torch.Tensor], made: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Capture the choice between the first run's outputs and `made`, and return the chosen tensors."""
        guard = torch.full((), _GUARD, dtype=torch.int64, device=self._capture.device)
        # Each replay writes these two.
        self._hashes = torch.stack([*hashes, guard])
        self._outputs = [tensor.detach().clone() for tensor in made]
        # Each replay reads these two.
        self._first_hashes, *self._first_outputs = backend.persistent_tensors([self._hashes, *self._outputs])
        self._capture.before_replay.append(self._before_replay)
        self._capture.script.append(self._after_replay)
        has_same_inputs = (self._hashes == self._first_hashes).all()
        pairs = zip(self._first_outputs, self._outputs, strict=True)
        return [torch.where(has_same_inputs, first, own) for first, own in pairs]

    def _before_replay(self) -> None:
        """Copy in what the first run stored for this replay."""
        self._stored = self._store.get(self._key_of_replay())
        if not self._stored:
            return
        stored_hashes, stored_outputs = self._stored
        with internals.plain_torch(), torch.inference_mode():
            if _shapes(stored_outputs) == _shapes(self._outputs):
                self._first_hashes.copy_(stored_hashes.load())
                for buffer, stored in zip(self._first_outputs, stored_outputs, strict=True):
                    buffer.copy_(stored.load())

    def _after_replay(self, _: object) -> None:
        """Store the replay's values if it is the first run's, or else report those that differed."""
        with internals.plain_torch(), torch.inference_mode():
            # This switches the pin off, since the graph may be replayed after the audit.
            self._first_hashes.zero_()
        hashes = on_host(self._hashes)
        outputs = [on_host(output) for output in self._outputs]
        if self._stored is None:
            stored_outputs = [store_tensor(self._store, output) for output in outputs]
            self._store.put(self._key_of_replay(), (store_tensor(self._store, hashes), stored_outputs))
            return
        stored_hashes, stored_outputs = self._stored
        if same_bits(stored_hashes.load(), hashes):
            for stored, output in zip(stored_outputs, outputs, strict=False):
                first = stored.load()
                if not same_bits(first, output):
                    self._on_difference(first, output)

    def _key_of_replay(self) -> int:
        return digest(self._key, self._capture.replays)


def _shapes(tensors: Sequence[torch.Tensor | StoredTensor]) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors]
