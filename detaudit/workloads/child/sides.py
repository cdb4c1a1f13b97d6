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

from detaudit.record.values.host import dense, fingerprint
from detaudit.trace.plan import Plan
from detaudit.trace.sides import SideRun, Variant
from detaudit.workloads.child.flags import read_settings, settings_restored, write_settings
from detaudit.workloads.child.job import build, build_port
from detaudit.workloads.child.loops import BuiltModel
from detaudit.workloads.child.specs import loop_of
from detaudit.workloads.child.variants import PORT_KEYS, run_side
from detaudit.workloads.child.watcher import Watcher
from detaudit.workloads.snapshot import Snapshot


class _AsBuilt:
    """Restores a model to its state as built.

    Parameters that no loop should change are only checked by fingerprint, which saves a copy of them.
    """

    def __init__(self, model: nn.Module, *others: object, parameters_may_change: bool) -> None:
        self.model = model
        self.settings = read_settings()
        copies_parameters = parameters_may_change or not all(map(_can_be_checked, model.parameters()))
        self._snapshot = Snapshot(model, *others, parameters=copies_parameters)
        # Each parameter that is not copied is listed with its data and the fingerprint of that.
        self._checked = []
        if not copies_parameters:
            for parameter in model.parameters():
                self._checked.append((parameter, parameter.data, fingerprint(dense(parameter.data))))

    def restore(self) -> bool:
        """Restore the model. Return False if a checked parameter has changed, so that it must be built again."""
        self._snapshot.restore()
        torch.clear_autocast_cache()
        for parameter, data, _ in self._checked:
            parameter.grad = None
            parameter.data = data
        return all(fingerprint(dense(data)) == before for _, data, before in self._checked)


@dataclass
class _Build:
    """The models that the runs share. `port` is built by the first run of a variant that needs one."""

    built: BuiltModel
    first: _AsBuilt
    # Building made these remarks, and each run repeats them.
    remarks: list[str]
    port: _AsBuilt | None = None


# This holds the build that the next run can reuse, if there is one.
_reusable: list[_Build] = []


def perform_side(spec: Mapping[str, Any], plan: Plan, watcher: Watcher, loaded: Callable[[], None]) -> None:
    """Do one run of the side that the plan asks for. `loaded` is called if the model's file had to be executed."""
    spec = copy.deepcopy(dict(spec))
    variant = plan.setup.variant
    # An audit of the variant by itself must see all of each run, including the build.
    if not isinstance(plan.kind, SideRun):
        _reusable.clear()
    with settings_restored():
        settings_before_build = read_settings()
        shared = _reusable.pop() if _reusable else _build(spec, loaded)
        for remark in shared.remarks:
            watcher.remark(remark)
        if variant and variant.key in PORT_KEYS and shared.port is None:
            write_settings(settings_before_build)
            shared.port = _build_port(spec, variant)
            # This resets the global generators, which building the port has used.
            shared.first.restore()
        port = shared.port if variant else None
        port_model = port.model if port else None
        write_settings((port or shared.first).settings)
        try:
            run_side(shared.built, spec, plan, watcher, port_model)
        finally:
            if port:
                port.restore()
            if shared.first.restore():
                _reusable.append(shared)


def _build(spec: Mapping[str, Any], loaded: Callable[[], None]) -> _Build:
    remarks: list[str] = []
    built = build(spec, lambda device: loaded(), remarks.append)
    others = (built.args, dict(built.kwargs), built.step, built.loss_function)
    trains = loop_of(spec, built.step is not None) in ("train", "step")
    return _Build(built, _AsBuilt(built.model, *others, parameters_may_change=trains), remarks)


def _build_port(spec: Mapping[str, Any], variant: Variant) -> _AsBuilt:
    path_before = list(sys.path)
    port = _AsBuilt(build_port({**spec, variant.key: variant.value}), parameters_may_change=True)
    # The first model may import more of its modules later.
    sys.path += [folder for folder in path_before if folder not in sys.path]
    return port


def _can_be_checked(parameter: nn.Parameter) -> bool:
    return not nn.parameter.is_lazy(parameter) and parameter.is_cpu
