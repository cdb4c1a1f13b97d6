"""Keeps, in a first run, the outputs of the ops that may turn out to be origins.

Those are the ops that are known to race, and those whose kernel is not torch's own. A later run that holds such an op
gets them from `pins.py`.
"""

from collections import Counter
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.device.streams import Streams
from detaudit.record.forecast.judge import may_race
from detaudit.record.intervene.pins import Pins
from detaudit.record.intervene.provoke import CALLS_TO_PROVOKE
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.kept import room_in
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.signatures import Signature
from detaudit.record.values.host import is_plain_and_strided
from detaudit.trace.plan import Hold, HoldKind
from detaudit.trace.sites import Place

# These limits are those of one process.
MOST_BYTES = 256 << 20
MOST_CALLS = 10_000


class KeptOutputs:
    def __init__(self, log: EventLog, pins: Pins, streams: Streams) -> None:
        self._log = log
        self._kept = log.kept
        self._pins = pins
        self._streams = streams
        self._bytes_left = room_in(log.kept.own, MOST_BYTES)
        self._calls_left = MOST_CALLS
        self._judged_calls: Counter[LoggedSite] = Counter()
        self._passed_over: set[LoggedSite] = set()
        # A place maps to True while all of its outputs have been kept.
        self._places: dict[Place, bool] = {}

    def wants(self, op: Signature, site: LoggedSite, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Return whether to keep the outputs of a call that is about to run."""
        if site in self._passed_over:
            return False
        if site.place in self._places:
            return self._places[site.place]
        if site.pin:
            return self._kept.repeats(HoldKind.OUTPUTS, site.place)
        if not op.builtin or internals.has_python_kernel(op.func):
            return True
        # Judging a call may take long, so only the first ones at each site are.
        self._judged_calls[site] += 1
        if not op.watched or self._judged_calls[site] >= CALLS_TO_PROVOKE:
            self._passed_over.add(site)
        return op.watched and self._may_race(op, site, args, kwargs)

    def _may_race(self, op: Signature, site: LoggedSite, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if not self._streams.may_read_values():
            return False
        with self._log.thread().pause(), internals.syncs_allowed():
            if may_race(op.name, op.func, args, kwargs) is None:
                return False
        self._passed_over.discard(site)
        return True

    def keep(self, site: LoggedSite, constants: int, inputs: list[Any], outputs: list[torch.Tensor]) -> None:
        """Keep a call's outputs, or else give up on its place."""
        is_kept = self._has_room_for(outputs) and self._pins.keep(site, constants, inputs, outputs)
        if self._places.get(site.place) is not is_kept:
            self._places[site.place] = is_kept
            self._kept.list(Hold(HoldKind.OUTPUTS, site.place), is_whole=is_kept)

    def _has_room_for(self, outputs: list[torch.Tensor]) -> bool:
        if not self._streams.may_read_values() or not all(map(is_plain_and_strided, outputs)):
            return False
        size = sum(tensor.nbytes for tensor in outputs)
        if size > self._bytes_left or not self._calls_left:
            return False
        self._bytes_left -= size
        self._calls_left -= 1
        return True
