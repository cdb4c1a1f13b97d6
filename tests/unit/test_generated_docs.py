"""The docs keep up with the code: generated parts are current, and hand-written lists are complete."""

from dataclasses import fields

import pytest

from detaudit.compare.account import Fate
from detaudit.report.model import Finding, Report
from detaudit.spec.inputs import Input
from detaudit.spec.sections import Allow, AttackSettings, Flags, Loss, Optimizer, Weights
from tools.docs import DOCS, generated


def test_the_generated_docs_are_current():
    stale = [name for name, text in generated().items() if (DOCS / name).read_text() != text]
    assert not stale, "run `make docs`"


def missing_from(page, texts):
    reference = (DOCS / "reference" / page).read_text()
    return [text for text in texts if text not in reference]


@pytest.mark.parametrize("part", [Report, Finding])
def test_every_field_of_a_report_is_explained(part):
    assert missing_from("reports.md", [f"`{field.name}`" for field in fields(part)]) == []


@pytest.mark.parametrize("section", [Input, Weights, Loss, Optimizer, AttackSettings, Flags, Allow])
def test_every_nested_key_of_a_spec_is_explained(section):
    page = "gating.md" if section is Allow else "spec.md"
    assert missing_from(page, [f"`{key}`" for key in section.model_fields]) == []


def test_every_reason_for_not_comparing_a_result_is_explained():
    reasons = [fate.value for fate in Fate if fate not in (Fate.EQUAL, Fate.DIFFERS)]
    assert missing_from("results.md", [f"| {reason} |" for reason in reasons]) == []
