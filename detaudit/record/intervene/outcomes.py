"""Has the runs of a round take turns at the two outcomes of a call that was seen to vary.

The outcome that one run goes on with may be just the one that the first run had, and then the two agree by luck. So
both are stored, and the next run goes on with the other, whether or not the race comes back.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial

import torch

from detaudit.record import internals
from detaudit.record.intervene.provoke import Repeater, hand_on
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.identity import current_rank
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.store import Store
from detaudit.record.values.fingerprints import Fingerprints, are_plain, digest, settled
from detaudit.record.values.host import on_host
from detaudit.record.values.stored import StoredTensor, store_tensor

Tensors = list[torch.Tensor]


class Outcomes:
    def __init__(self, log: EventLog, fingerprints: Fingerprints, store: Store, repeater: Repeater) -> None:
        self._log = log
        self._fingerprints = fingerprints
        self._store = store
        self._repeater = repeater
        self._turns: Counter[int] = Counter()

    def provoke(
        self, site: LoggedSite, inputs: Tensors, constants_digest: int, again: Callable[[], Tensors], outputs: Tensors
    ) -> bool:
        """Put another outcome of the call in `outputs`, if one is known or turns up. Return whether it has two."""
        can_be_stored = are_plain([*inputs, *outputs]) and all(map(_is_dense, outputs))
        if not can_be_stored:
            return self._repeater.prefer_other(again, outputs)
        with self._log.thread().pause(), internals.syncs_allowed():
            key = self._key(site, inputs, constants_digest)
            stored = self._store.get(key)
            if stored is None:
                return self._repeater.prefer_other(again, outputs, keep=partial(self._store_outcomes, key))
            # Each run takes the first of the two outcomes, and stores them swapped for the next run.
            for_this_run, for_next_run = stored
            outcome = [values.load().to(output.device) for values, output in zip(for_this_run, outputs, strict=True)]
            hand_on(outcome, outputs)
            self._store.put(key, [for_next_run, for_this_run])
        return True

    def _key(self, site: LoggedSite, inputs: Tensors, constants_digest: int) -> int:
        """Return the call's key. It covers the inputs, since an outcome of other inputs would be a false difference."""
        input_values = settled(self._fingerprints.of_all(inputs))
        call = digest("outcomes", current_rank(), site.place, constants_digest, input_values)
        self._turns[call] += 1
        return digest(call, self._turns[call])

    def _store_outcomes(self, key: int, for_next_run: Tensors, for_this_run: Tensors) -> None:
        """Store the outcome that the next run is to go on with, and the one that this run does."""
        self._store.put(key, [self._stored(for_next_run), self._stored(for_this_run)])

    def _stored(self, outcome: Tensors) -> list[StoredTensor]:
        return [store_tensor(self._store, on_host(tensor)) for tensor in outcome]


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized
