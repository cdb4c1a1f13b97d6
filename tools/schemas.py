"""The JSON Schemas of the spec and of the report."""

from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from detaudit.causes.table import Cause
from detaudit.report.formats.json_format import Audits
from detaudit.report.model import Report
from detaudit.spec.model import Spec


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def enum_schema(self, schema: Any) -> dict[str, Any]:
        if schema["cls"] is Cause:  # a release may add causes without a new version of either format
            return {"type": "string", "description": "One of the causes that `detaudit explain` lists."}
        return super().enum_schema(schema)


class _ReportGenerator(_Generator):
    def float_schema(self, schema: Any) -> dict[str, Any]:
        return {"anyOf": [{"type": "number"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]}


def spec_schema() -> dict[str, Any]:
    audit = Spec.model_json_schema(schema_generator=_Generator)
    definitions = audit.pop("$defs")
    del audit["properties"]["folder"]
    audits = {
        "description": "Several audits, each of which inherits the keys beside this one.",
        "type": "array",
        "minItems": 1,
        "items": {
            "type": "object",
            "properties": {key: {"$ref": f"#/properties/{key}"} for key in audit["properties"]},
            "additionalProperties": False,
        },
    }
    return {
        "$schema": GenerateJsonSchema.schema_dialect,
        **audit,
        "title": "detaudit spec",
        "properties": {**audit["properties"], "audits": audits},
        "$defs": definitions,
    }


def report_schema() -> dict[str, Any]:
    generated = TypeAdapter[Report | Audits](Report | Audits).json_schema(schema_generator=_ReportGenerator)
    return {"$schema": GenerateJsonSchema.schema_dialect, "title": "detaudit report", **generated}
