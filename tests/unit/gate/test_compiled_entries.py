"""Entries that name a compiled function as a whole, as the first release wrote them."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from sample_reports import RACE

from detaudit.causes.table import Cause
from detaudit.gate.allow import apply_allow
from detaudit.gate.baseline import apply_baseline, read_baseline
from detaudit.report.model import Graph
from detaudit.terms import Phase

ENTRY = {"file": "models/net.py", "module": "blocks", "op": "torch.compile graph", "cause": "extension"}
AROUND = Graph(
    module="blocks", file="models/net.py", line=40, source="def forward(self, x):", inner_module=RACE.module, kernel="k"
)
INSIDE = replace(RACE, graphs=(AROUND,))
BESIDE_IT = replace(INSIDE, op="aten.scatter_add", line=50, source="x.scatter_add(0, rows, y)")
ELSEWHERE = [RACE, replace(RACE, graphs=(replace(AROUND, module="head"),))]
IN_TWO_GRAPHS = replace(RACE, graphs=(AROUND, replace(AROUND, module="head")))


@pytest.fixture
def baseline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    entry = ENTRY | {"phase": "forward", "evidence": "observed", "source": AROUND.source, "reason": ""}
    Path("baseline.json").write_text(json.dumps({"schema_version": 1, "accepted": [entry]}))
    return read_baseline(Path("baseline.json"))


def test_a_baseline_entry_for_a_graph_accepts_every_origin_inside_it(baseline):
    marked, warnings = apply_baseline([INSIDE, BESIDE_IT], baseline, "train.py")
    assert [finding.allowed for finding in marked] == [True, True] and not warnings


@pytest.mark.parametrize("finding", [*ELSEWHERE, IN_TWO_GRAPHS, replace(INSIDE, phase=Phase.BACKWARD)])
def test_a_baseline_entry_for_a_graph_accepts_nothing_outside_it(baseline, finding):
    assert not apply_baseline([finding], baseline, "train.py")[0][0].allowed


@pytest.mark.parametrize(
    ("finding", "accepted"),
    [
        (INSIDE, True),
        (replace(RACE, op=ENTRY["op"], module="blocks", modules=("blocks",)), True),
        (replace(RACE, module="blocks", modules=("blocks",)), False),
    ],
)
def test_an_entry_for_a_graph_still_holds_once_its_autotuner_is_known(baseline, finding, accepted):
    tuned = replace(finding, cause=Cause.AUTOTUNING)
    assert apply_baseline([tuned], baseline, "train.py")[0][0].allowed == accepted
    assert apply_allow([tuned], [SimpleNamespace(**ENTRY, reason="")], Path())[0][0].allowed == accepted


def test_an_autotuning_entry_for_a_graph_accepts_no_race_inside_it():
    entry = SimpleNamespace(**ENTRY | {"cause": "autotuning"}, reason="")
    marked, _ = apply_allow([replace(INSIDE, cause=Cause.AUTOTUNING), INSIDE], [entry], Path())
    assert [finding.allowed for finding in marked] == [True, False]


def test_an_allow_entry_for_a_graph_accepts_only_what_is_inside_it():
    marked, _ = apply_allow([INSIDE, *ELSEWHERE, IN_TWO_GRAPHS], [SimpleNamespace(**ENTRY, reason="")], Path())
    assert [finding.allowed for finding in marked] == [True, False, False, False]
