"""Looks calls up in the table of known ops, in order to forecast them or to repeat those that may race."""

from collections import Counter
from dataclasses import asdict
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.device.streams import Streams
from detaudit.record.forecast.judge import forecast, may_race
from detaudit.record.intervene.outcomes import Outcomes
from detaudit.record.intervene.provoke import CALLS_TO_PROVOKE, RepeatableCall, Repeater
from detaudit.record.intervene.repro import write_repro
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.random.torch_generators import generator_of
from detaudit.record.signatures import Signature, tensors_in
from detaudit.record.store import Store
from detaudit.record.values.fingerprints import Fingerprints, digest
from detaudit.tensors import dtype_and_shape
from detaudit.trace.notes import Predicted, Provoked, Recognised, Repeated, ReproSaved, Varied
from detaudit.trace.plan import ForecastRun, SearchRun

# This many calls are forecast at each site.
CALLS_TO_FORECAST = 32
_MAX_LABELS = 8
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class KnownOps:
    """Judges the first calls at each site, and examines a pinned op when it first differs."""

    def __init__(self, log: EventLog, fingerprints: Fingerprints, store: Store, streams: Streams) -> None:
        self._log = log
        self._fingerprints = fingerprints
        self._store = store
        self._streams = streams
        self.repeater = Repeater()
        self.outcomes = Outcomes(log, fingerprints, store, self.repeater)
        self._forecasts = isinstance(log.plan.kind, ForecastRun)
        # Ops are not repeated in the first run, since the others are compared with it.
        self.provokes = log.plan.provoke and log.run.number > 0
        self._calls_to_provoke = CALLS_TO_PROVOKE if self.provokes else 0
        # A site need not be judged again once its count in `judged_calls` has reached `calls_to_judge`.
        self.judged_calls: Counter[LoggedSite] = Counter()
        self.calls_to_judge = CALLS_TO_FORECAST if self._forecasts else self._calls_to_provoke
        # Each entry is a site, and whether the forecast that was noted for it is certain.
        self._predicted: set[tuple[LoggedSite, bool]] = set()
        self._examined: set[LoggedSite] = set()

    def judge(
        self, op: Signature, site: LoggedSite, thread: ThreadState, args: Args, kwargs: Kwargs, on_cpu: bool
    ) -> RepeatableCall | None:
        """Look up a call that is about to run. Note a forecast, and return the call if it is worth repeating.

        `on_cpu` says that the op would run on the CPU even if the program had a GPU.
        """
        if not self._streams.may_wait():
            return None
        calls = self.judged_calls[site] + 1
        self.judged_calls[site] = calls
        if self._forecasts and calls <= CALLS_TO_FORECAST:
            self._forecast(op, site, thread, args, kwargs, on_cpu)
        if calls > self._calls_to_provoke:
            return None
        with thread.pause(), internals.syncs_allowed():
            if not may_race(op.name, op.func, args, kwargs):
                return None
        if not op.draws(args, kwargs):
            return RepeatableCall(op, args, kwargs)
        # Another thread may draw between the copy of the generator and the op, which would then seem to vary.
        if "generator" in op.parameters and len(self._log.threads) == 1:
            return RepeatableCall(op, args, kwargs, generator_of(args, kwargs))
        return None

    def _forecast(
        self, op: Signature, site: LoggedSite, thread: ThreadState, args: Args, kwargs: Kwargs, on_cpu: bool
    ) -> None:
        """Note whether the call would vary on a GPU, unless that tells nothing new about its site."""
        if (site, True) in self._predicted:
            return
        tensors = tensors_in(args)
        # Where the program uses a real GPU, its ops are already where they belong.
        is_in_place = on_cpu or thread.loading or self._fingerprints.devices()
        if is_in_place and all(tensor.is_cpu for tensor in tensors):
            return
        target = self._log.plan.setup.forecast or "cuda"
        with thread.pause(), internals.syncs_allowed():
            prediction = forecast(op.name, op.func, args, kwargs, target)
        if prediction and (site, prediction.certain) not in self._predicted:
            self._predicted.add((site, prediction.certain))
            self._log.note(Predicted(site=site, step=self._log.step, arguments=labels(tensors), **asdict(prediction)))

    def provoke(self, site: LoggedSite, call: RepeatableCall, outputs: list[torch.Tensor]) -> None:
        """Repeat a call that has just run. If it has another outcome, put that in `outputs`."""
        inputs, constants = call.given()
        varied = self.outcomes.provoke(site, inputs, constants, call.again, outputs)
        self._log.note(Provoked(site=site, varied=varied))

    def examine(self, site: LoggedSite, call: RepeatableCall) -> None:
        """Look closer at a pinned op the first time that it differs: repeat it here, look it up, and save it."""
        if site in self._examined:
            return
        self._examined.add(site)
        op = call.signature
        arguments = labels(call.given()[0])
        self._log.note(Varied(site=site, step=self._log.step, position=self._log.writer.count, arguments=arguments))
        if op.builtin and not site.random:
            steady = self.repeater.other_outcome(call.again, call.again()) is None
            self._log.note(Repeated(site=site, steady=steady))
        if row := may_race(op.name, op.func, call.args, call.kwargs):
            self._log.note(Recognised(site=site, row=row.id))
        path = self._store.path(digest(site.place), ".pt")
        if self._log.plan.kind == SearchRun(repro=True) and not path.exists():
            write_repro(self._store, path, call)
            self._log.note(ReproSaved(site=site, path=str(path)))


def labels(tensors: list[torch.Tensor]) -> tuple[str, ...]:
    """Return the dtype and shape of the first few tensors, as a report shows them."""
    found = []
    for tensor in tensors[:_MAX_LABELS]:
        if tensor.is_nested:
            found.append("nested")
        else:
            found.append(dtype_and_shape(tensor.dtype, tensor.shape))
    return tuple(found)
