import json
import math
import os
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest
import sample_reports as samples
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from detaudit.report import json_format
from detaudit.report.model import Report

SCHEMA = Path(__file__).parents[3] / "docs" / "schemas" / "report.schema.json"


class ReportSchema(GenerateJsonSchema):
    def float_schema(self, schema):
        return {"anyOf": [{"type": "number"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]}

    def field_title_should_be_set(self, schema):
        return False


def test_the_committed_schema_is_current():
    generated = TypeAdapter(Report | json_format.Audits).json_schema(schema_generator=ReportSchema)
    schema = {"$schema": ReportSchema.schema_dialect, "title": "detaudit report", **generated}
    if os.environ.get("UPDATE_GOLDEN"):
        SCHEMA.write_text(json.dumps(schema, indent=2) + "\n")
    assert json.loads(SCHEMA.read_text()) == schema, "run this test with UPDATE_GOLDEN=1 to rewrite the file"


def test_reports_meet_the_schema():
    validator = jsonschema.Draft202012Validator(json.loads(SCHEMA.read_text()))
    endless = replace(
        samples.DIVERGED, findings=(replace(samples.RACE, size=replace(samples.GROSS, max_rel=math.inf)),)
    )
    for reports in (samples.ALL, [endless]):
        document = json.loads(json_format.dumps(reports))
        validator.validate(document)
    document["findings"][0]["cause"] = "gremlins"
    with pytest.raises(jsonschema.ValidationError):
        validator.validate(document)
