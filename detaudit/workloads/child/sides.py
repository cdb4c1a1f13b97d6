"""One run of either side of a model from a file. The runs share one build, which is put back after each."""

import copy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from detaudit.trace.plan import Plan
from detaudit.trace.sides import SideRun
from detaudit.workloads.child.flags import read_settings, settings_restored, write_settings
from detaudit.workloads.child.job import build, build_port
from detaudit.workloads.child.loops import BuiltModel
from detaudit.workloads.child.variants import REBUILT, run_side
from detaudit.workloads.child.watcher import Watcher
from detaudit.workloads.snapshot import Snapshot


@dataclass
class _Build:
    built: BuiltModel
    settings: dict[str, object]
    snapshot: Snapshot
    remarks: list[str]
    port: tuple[nn.Module, dict[str, object], Snapshot] | None = None


_shared: list[_Build] = []


def perform_side(spec: Mapping[str, Any], plan: Plan, watcher: Watcher, loaded: Callable[[], None]) -> None:
    spec, variant = copy.deepcopy(dict(spec)), plan.setup.variant
    if not isinstance(plan.kind, SideRun):  # an audit of the variant by itself must see all of each run
        _shared.clear()
    with settings_restored():
        before = read_settings()
        if not _shared:
            remarks: list[str] = []
            built = build(spec, lambda _: loaded(), remarks.append)
            snapshot = Snapshot(built.model, built.args, dict(built.kwargs), built.step, built.loss_function)
            _shared.append(_Build(built, read_settings(), snapshot, remarks))
        first, port = _shared[0], None
        for remark in first.remarks:
            watcher.remark(remark)
        if variant and variant.key in REBUILT and first.port is None:
            write_settings(before)
            path = list(sys.path)
            model = build_port({**spec, variant.key: variant.value})
            sys.path += [folder for folder in path if folder not in sys.path]  # the first may import late
            first.port = model, read_settings(), Snapshot(model)
            first.snapshot.restore()
        if variant and first.port:
            port = first.port[0]
        write_settings(first.port[1] if port is not None and first.port else first.settings)
        try:
            run_side(first.built, spec, plan, watcher, port)
        finally:
            if port is not None and first.port:
                first.port[2].restore()
            first.snapshot.restore()
            torch.clear_autocast_cache()
