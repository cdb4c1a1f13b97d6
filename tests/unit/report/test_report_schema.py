import json
import math
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest
import sample_reports as samples

from detaudit.report.formats import json_format

SCHEMA = Path(__file__).parents[3] / "docs" / "schemas" / "report.schema.json"


def test_reports_meet_the_schema():
    validator = jsonschema.Draft202012Validator(json.loads(SCHEMA.read_text()))
    endless = replace(
        samples.DIVERGED, findings=(replace(samples.RACE, size=replace(samples.GROSS, max_rel=math.inf)),)
    )
    for reports in (samples.ALL, [endless]):
        document = json.loads(json_format.dumps(reports))
        validator.validate(document)
    document["findings"][0]["phase"] = "sideways"
    with pytest.raises(jsonschema.ValidationError):
        validator.validate(document)
