"""The report that users get shows itself, and otherwise behaves as the plain data does."""

import pickle
from dataclasses import FrozenInstanceError, asdict, replace

import pytest
import sample_reports as samples

from detaudit.report.formats import html, json_format
from detaudit.report.public import public_report
from detaudit.report.terminal import as_text


@pytest.mark.parametrize("data", samples.ALL, ids=lambda report: report.verdict.value)
def test_it_shows_itself_as_text_and_in_a_notebook(data):
    report = public_report(data)
    assert str(report) == as_text(data)
    assert report._repr_html_() == html.notebook_html(data)


def test_it_has_the_same_fields():
    report = public_report(samples.DIVERGED)
    assert asdict(report) == asdict(samples.DIVERGED)
    assert repr(report) == repr(samples.DIVERGED)
    assert json_format.dumps([report]) == json_format.dumps([samples.DIVERGED])
    with pytest.raises(FrozenInstanceError):
        report.runs = 1


def test_a_pickled_or_replaced_copy_is_equal_and_still_shows_itself():
    report = public_report(samples.DIVERGED)
    assert report != public_report(samples.PASSED)
    for copy in (pickle.loads(pickle.dumps(report)), replace(report)):
        assert copy == report
        assert str(copy) == as_text(samples.DIVERGED)
