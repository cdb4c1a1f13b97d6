"""Which plugins a plan gets, in which order they are called, and when the holds are applied."""

from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import pytest

from detaudit.record.intervene.plugin import HOLDS, install_holds
from detaudit.record.plugins import Plugin, Plugins
from detaudit.trace.notes import End
from detaudit.trace.plan import Hold, HoldKind, Plan, Setup, WorkloadKind


class Always(Plugin):
    def __init__(self, calls):
        super().__init__(calls)
        calls.append(f"build {type(self).__name__}")

    def install(self, undo):
        self.host.append(f"install {type(self).__name__}")

    def finish(self, end):
        return replace(end, inputs=(*end.inputs, type(self).__name__))


class Provoking(Always):
    @staticmethod
    def is_needed(plan):
        return plan.provoke


def test_all_plugins_are_built_first_and_then_called_in_the_order_of_their_table():
    calls = []
    plugins = Plugins([Provoking, Always], calls, Plan(provoke=True))
    plugins.install(ExitStack())
    assert calls == ["build Provoking", "build Always", "install Provoking", "install Always"]
    assert plugins.finish(End(steps=0)).inputs == ("Provoking", "Always")


def test_a_plugin_that_the_plan_does_not_need_is_never_built():
    calls = []
    plugins = Plugins([Provoking, Always], calls, Plan())
    assert calls == ["build Always"]
    assert plugins.find(Provoking) is None


def applications(monkeypatch, row, plan):
    """Return, for each time that the row's function is called, whether that was before torch."""
    calls = []
    module = import_module(f"detaudit.record.intervene.{row.module}")
    for before_torch in (True, False):
        monkeypatch.setattr(module, row.function, lambda undo, log, when=before_torch: calls.append(when))
        install_holds(ExitStack(), SimpleNamespace(plan=plan), before_torch=before_torch)
    return calls


@pytest.mark.parametrize("workload", WorkloadKind)
@pytest.mark.parametrize("row", HOLDS, ids=lambda row: row.kind)
def test_a_hold_is_applied_once_and_only_if_the_plan_has_it(monkeypatch, row, workload):
    plan = Plan(setup=Setup(workload=workload))
    assert applications(monkeypatch, row, plan) == []
    held = replace(plan, holds=frozenset({Hold(row.kind)}))
    assert applications(monkeypatch, row, held) == [row.from_first_line and workload is WorkloadKind.SCRIPT]


def test_provoking_fills_arrays_without_a_hold(monkeypatch):
    (row,) = (row for row in HOLDS if row.kind is HoldKind.ARRAYS)
    assert applications(monkeypatch, row, Plan(provoke=True)) == [False]
