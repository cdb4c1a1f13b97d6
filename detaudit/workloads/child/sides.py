"""Under --vary, makes one run of either side of a model from a file.

The runs share one built model, which is restored after each.
"""

import copy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from detaudit.record.sides.kept import dense, fingerprint
from detaudit.trace.plan import Plan
from detaudit.trace.sides import SideRun
from detaudit.workloads.child.flags import read_settings, settings_restored, write_settings
from detaudit.workloads.child.job import build, build_port
from detaudit.workloads.child.loops import BuiltModel, loop_of
from detaudit.workloads.child.variants import REBUILT, run_side
from detaudit.workloads.child.watcher import Watcher
from detaudit.workloads.snapshot import Snapshot


class _AsBuilt:
    """Restores a model to its state as built.

    Parameters that no loop should change are only checked by fingerprint, which saves a copy of them.
    """

    def __init__(self, model: nn.Module, *others: object, changes: bool) -> None:
        self.model, self.settings = model, read_settings()
        changes |= any(nn.parameter.is_lazy(each) or not each.is_cpu for each in model.parameters())
        self._snapshot = Snapshot(model, *others, parameters=changes)
        self._checked = [] if changes else [(p, p.data, fingerprint(dense(p.data))) for p in model.parameters()]

    def restore(self) -> bool:
        """Restore the model. Return False if a checked parameter has changed, so that it must be built again."""
        self._snapshot.restore()
        torch.clear_autocast_cache()
        for parameter, data, _ in self._checked:
            parameter.grad, parameter.data = None, data
        return all(fingerprint(dense(data)) == before for _, data, before in self._checked)


@dataclass
class _Build:
    built: BuiltModel
    first: _AsBuilt
    remarks: list[str]
    port: _AsBuilt | None = None


# This holds the build that the next run can reuse, if there is one.
_shared: list[_Build] = []


def perform_side(spec: Mapping[str, Any], plan: Plan, watcher: Watcher, loaded: Callable[[], None]) -> None:
    spec, variant = copy.deepcopy(dict(spec)), plan.setup.variant
    # An audit of the variant by itself must see all of each run, including the build.
    if not isinstance(plan.kind, SideRun):
        _shared.clear()
    with settings_restored():
        before = read_settings()
        shared = _shared.pop() if _shared else _build(spec, loaded)
        for remark in shared.remarks:
            watcher.remark(remark)
        if variant and variant.key in REBUILT and shared.port is None:
            write_settings(before)
            path = list(sys.path)
            shared.port = _AsBuilt(build_port({**spec, variant.key: variant.value}), changes=True)
            # The first model may import more of its modules later.
            sys.path += [folder for folder in path if folder not in sys.path]
            # This resets the global generators, which building the port has used.
            shared.first.restore()
        port = shared.port if variant else None
        write_settings((port or shared.first).settings)
        try:
            run_side(shared.built, spec, plan, watcher, port.model if port else None)
        finally:
            if port:
                port.restore()
            if shared.first.restore():
                _shared.append(shared)


def _build(spec: Mapping[str, Any], loaded: Callable[[], None]) -> _Build:
    remarks: list[str] = []
    built = build(spec, lambda _: loaded(), remarks.append)
    others = built.args, dict(built.kwargs), built.step, built.loss_function
    trains = loop_of(spec, built.step is not None) in ("train", "step")
    return _Build(built, _AsBuilt(built.model, *others, changes=trains), remarks)
