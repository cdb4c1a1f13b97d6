import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from sample_reports import ALLOWED, DIVERGED, FORECAST, GROSS, INCONCLUSIVE, NOISE, RACE, with_text

from detaudit.causes.table import Cause
from detaudit.errors import RunError, UsageError
from detaudit.gate.baseline import apply_baseline, check_update, read_baseline, write_baseline
from detaudit.report.formats import json_format
from detaudit.report.model import Evidence
from detaudit.terms import Phase

PATH = Path("ci/baseline.json")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project" / "ci").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")


def audit(*findings, name="train.py"):
    return replace(DIVERGED, findings=findings, name=name)


def allowed(*findings, name="train.py", path=PATH):
    return [finding.allowed for finding in apply_baseline(findings, read_baseline(path), name)[0]]


def test_an_accepted_finding_may_move_and_grow_but_a_new_one_fails():
    write_baseline(PATH, [audit(RACE)])
    moved = replace(RACE, line=90, step=7, size=GROSS, source="renamed.index_put_(rows)")
    assert allowed(moved, NOISE, name="another/path/train.py") == [True, False]


@pytest.mark.parametrize(
    "change",
    [
        {"cause": Cause.EXTENSION},
        {"op": "aten.put"},
        {"phase": Phase.BACKWARD},
        {"module": "head", "modules": ("head",)},
        {"file": "models/other.py"},
        {"evidence": Evidence.PREDICTED},
    ],
)
def test_each_part_of_the_key_counts(change):
    write_baseline(PATH, [audit(RACE)])
    (finding,), (warning,) = apply_baseline([replace(RACE, **change)], read_baseline(PATH), "")
    assert not finding.allowed
    assert "`aten.index_put`, forward, ../models/net.py, blocks.4.pool) matched no finding" in warning


def test_a_second_line_with_the_same_key_is_the_one_that_fails():
    new = replace(RACE, line=40, source="other.index_put_((rows,), values, accumulate=True)")
    write_baseline(PATH, [audit(RACE)])
    assert allowed(new, RACE) == [False, True]
    assert allowed(RACE, replace(RACE, line=49)) == [True, False]
    write_baseline(PATH, [audit(new, RACE)])
    assert allowed(new, RACE) == [True, True]


def test_an_accepted_line_fails_in_a_new_module():
    write_baseline(PATH, [audit(RACE)])
    (old, new), _ = apply_baseline([replace(RACE, modules=(RACE.module, "head"))], read_baseline(PATH), "")
    assert (old.module, old.allowed, new.module, new.allowed) == (RACE.module, True, "head", False)


def test_the_baseline_holds_in_another_checkout_and_working_folder(tmp_path, monkeypatch):
    write_baseline(PATH, [audit(RACE)])
    shutil.copytree(".", tmp_path / "clone")
    monkeypatch.chdir(tmp_path / "clone" / "ci")
    assert allowed(replace(RACE, file=str(tmp_path / "clone/models/net.py")), path=Path("baseline.json")) == [True]


def test_the_file_is_the_same_for_any_order_of_findings():
    write_baseline(PATH, [audit(RACE, NOISE, FORECAST)])
    first = PATH.read_text()
    write_baseline(PATH, [audit(FORECAST, replace(NOISE, line=1), RACE)])
    assert PATH.read_text() == first
    assert json.loads(first)["schema_version"] == 1


def test_rewriting_keeps_reasons_and_drops_what_is_gone():
    write_baseline(PATH, [audit(RACE, NOISE)])
    PATH.write_text(PATH.read_text().replace('"reason": ""', '"reason": "waiting for a new kernel"'))
    findings, _ = apply_baseline([replace(RACE, source="edited()")], read_baseline(PATH), "")
    assert findings[0].allowed_reason == "waiting for a new kernel"
    write_baseline(PATH, [audit(*findings)])
    assert [(entry.op, entry.reason) for entry in read_baseline(PATH).accepted] == [
        (RACE.op, "waiting for a new kernel")
    ]


def test_what_the_allow_list_covers_is_left_out():
    write_baseline(PATH, [audit(ALLOWED, NOISE)])
    assert allowed(RACE, NOISE) == [False, True]


def test_several_audits_keep_their_own_entries():
    write_baseline(PATH, [audit(RACE, name="small"), audit(NOISE, name="large")])
    assert allowed(RACE, NOISE, name="small") == [True, False]
    assert apply_baseline([RACE], read_baseline(PATH), "small")[1] == ()
    write_baseline(PATH, [audit(name="small")])
    assert allowed(RACE, NOISE, name="small") == [False, False]
    assert allowed(RACE, NOISE, name="large") == [False, True]


def test_odd_names_survive():
    finding = replace(with_text(RACE), file="é \udcff.py")
    write_baseline(PATH, [audit(finding)])
    assert allowed(finding) == [True]


def test_an_audit_without_an_answer_erases_nothing():
    write_baseline(PATH, [audit(RACE)])
    with pytest.raises(RunError, match=r"broken\.py gave no answer"):
        write_baseline(PATH, [INCONCLUSIVE])
    assert allowed(RACE) == [True]


def test_a_missing_baseline_is_an_error_unless_it_is_to_be_written():
    check_update(PATH)
    with pytest.raises(UsageError, match="--update-baseline"):
        read_baseline(PATH)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"schema_version": 1, "accepted": [{"fi', "cut short"),
        ("import torch", "not JSON"),
        (json_format.dumps([INCONCLUSIVE]), "not a detaudit baseline"),
        ('{"schema_version": 2, "accepted": []}', "version 2, and this detaudit reads version 1"),
        ('{"schema_version": 1, "accepted": [{"cause": "kernel"}]}', r"accepted\.0\.file: Field required"),
    ],
    ids=["cut", "python", "report", "newer", "incomplete"],
)
def test_another_file_is_neither_read_nor_overwritten(content, message):
    PATH.write_text(content)
    for action in (read_baseline, check_update, lambda path: write_baseline(path, [audit(RACE)])):
        with pytest.raises(UsageError, match=message):
            action(PATH)
    assert PATH.read_text() == content
