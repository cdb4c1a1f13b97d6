import json
import math
from dataclasses import replace

import pytest
import sample_reports as samples

from detaudit.errors import UsageError
from detaudit.report.formats import json_format


def saved(tmp_path, content):
    path = tmp_path / "report.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("reports", [(samples.DIVERGED,), samples.ALL, samples.with_text(samples.ALL)])
def test_reports_survive_saving(tmp_path, reports):
    assert json_format.read(saved(tmp_path, json_format.dumps(reports))) == reports


def test_one_report_is_the_top_level_object():
    document = json.loads(json_format.dumps([samples.DIVERGED]))
    assert list(document.items())[:4] == [
        ("schema_version", 1),
        ("verdict", "diverged"),
        ("runs", 5),
        ("explained", True),
    ]
    assert document["findings"][1]["cause"] == "random-state"
    assert document["findings"][1]["module"] is None
    assert document["findings"][0]["fix"]["verified"] is None


def test_several_reports_carry_the_worst_verdict():
    document = json.loads(json_format.dumps([samples.PASSED, samples.INCONCLUSIVE]))
    assert document["verdict"] == "inconclusive"
    assert [audit["name"] for audit in document["audits"]] == ["steady.py", "broken.py"]


def test_numbers_that_json_lacks_are_strings(tmp_path):
    size = replace(samples.ROUNDING, max_abs=math.inf, max_rel=math.nan)
    text = json_format.dumps([replace(samples.DIVERGED, findings=(replace(samples.RACE, size=size),))])
    stored = json.loads(text, parse_constant=pytest.fail)["findings"][0]["size"]
    assert (stored["max_abs"], stored["max_rel"]) == ("Infinity", "NaN")
    restored = json_format.read(saved(tmp_path, text))[0].findings[0].size
    assert restored.max_abs == math.inf
    assert math.isnan(restored.max_rel)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unknown_fields_and_other_encodings_are_read(tmp_path, encoding):
    document = json.loads(json_format.dumps([samples.DIVERGED]))
    document["later"] = document["findings"][0]["later"] = 1
    assert json_format.read(saved(tmp_path, json.dumps(document).encode(encoding))) == (samples.DIVERGED,)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json_format.dumps([samples.DIVERGED])[:900], r"report.json:\d+:\d+: the report is cut short"),
        (" " + json_format.dumps([samples.DIVERGED]).replace('"kernel"', '"later"'), "knows no cause `later`"),
        ("", "is not JSON"),
        ("<html>", "is not JSON"),
        (b"\x80\x02\xff", "not a detaudit report"),
        ('{"name": "left-pad"}', "not a detaudit report"),
        ('{"schema_version": true, "verdict": "identical", "runs": 2}', "not a detaudit report"),
        ("[" * 100_000, "not a detaudit report"),
        ('{"schema_version": 7}', "schema version 7, and this detaudit reads version 1"),
        ('{"schema_version": 1, "verdict": "fine", "runs": 2}', r"damaged \(verdict: "),
        ('{"schema_version": 1, "verdict": "identical", "runs": 1' + "0" * 400 + "}", "more than 64 bits"),
        ('{"schema_version": 1, "verdict": "identical", "audits": []}', "lists no audits"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_other_files_are_refused_with_the_reason(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        json_format.read(saved(tmp_path, content))


def test_a_missing_file_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match=r"nothing\.json: cannot read the report"):
        json_format.read(tmp_path / "nothing.json")
