"""The spec's JSON Schema, for editors. `python -m detaudit.spec.schema` prints it."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from detaudit.spec.model import Spec


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def spec_schema() -> dict[str, Any]:
    audit = Spec.model_json_schema(schema_generator=_Untitled)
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


if __name__ == "__main__":
    print(json.dumps(spec_schema(), indent=2))
