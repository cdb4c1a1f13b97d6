import re
import time
from dataclasses import replace

import pytest
import torch
from planted import Call
from python_sources import Program
from support import ROOT, brief, line_with

import detaudit
from detaudit.causes import table
from detaudit.causes.origin import Origin, Symptom
from detaudit.causes.pattern import Sighting
from detaudit.causes.table import CAUSES, Cause, from_traces, to_try
from detaudit.terms import Phase
from detaudit.trace.notes import MissingWait, Trial
from detaudit.trace.sites import Kind, Site


def origin(symptom, kind=Kind.OP, **details):
    site = Site(kind=kind, op="aten.add", phase=Phase.FORWARD)
    if symptom is Symptom.RACE:
        details["race"] = MissingWait(site=site, earlier=site, step=0, writes=True, wait="wait()", trial=Trial.RACED)
    return Origin(symptom=symptom, site=site, step=0, position=1, process="main", **details)


def test_each_cause_has_a_row():
    assert set(CAUSES) == set(Cause)
    assert {cause for cause, row in CAUSES.items() if not row.patterns} == {"rounding", "computation", "lost-state"}


@pytest.mark.parametrize("symptom", Symptom)
def test_each_symptom_has_a_cause_and_words(symptom):
    words = from_traces(origin(symptom)).pattern.words(Sighting(origin(symptom), "cpu", None))
    assert words.headline and "{" not in words.headline and words.why and words.fix.summary


def test_a_pattern_with_a_condition_goes_first_only_where_that_holds():
    assert from_traces(origin(Symptom.OPAQUE, Kind.COMPILED)).cause == "extension"
    assert from_traces(origin(Symptom.OPAQUE)).cause == "kernel"


@pytest.mark.parametrize(
    ("symptom", "causes"),
    [
        (Symptom.SWAP, ["op-order", "hash-order"]),
        (Symptom.ENTRY, ["hash-order", "op-order"]),
        (Symptom.UNTRACED, ["hash-order"]),
    ],
)
def test_causes_that_leave_no_event_are_tried_likeliest_first(symptom, causes):
    tried = [hypothesis.cause for hypothesis in to_try(origin(symptom))]
    assert [cause for cause in tried if cause in ("hash-order", "op-order")] == causes


def test_the_row_in_the_page_of_internals_is_all_that_a_cause_needs(monkeypatch):
    (row,) = re.findall(r"```python\nCause.CLOCK: (.*?),\n```", (ROOT / "docs/internals.md").read_text(), re.DOTALL)
    monkeypatch.setitem(CAUSES, "clock", eval(row, vars(table)))
    ticks = iter(range(10**6))
    monkeypatch.setattr(time, "time_ns", lambda: next(ticks))

    def forward(x):
        x = x + time.time_ns()
        return x * next(ticks)

    report = detaudit.run(Call(forward), torch.ones(4), runs=2, loop="forward")
    assert report.explained and brief(report, "cause", "line", "confirmed") == [
        ("clock", line_with(forward, "time_ns"), True),
        ("outside-input", line_with(forward, "return"), True),
    ]
    assert report.findings[0].headline == "`add` was given the time"


def test_the_pattern_in_the_page_of_internals_names_a_cause_by_its_source(monkeypatch, tmp_path):
    (pattern,) = re.findall(r"```python\n(replace\(_AT_SOURCE.*)\n```", (ROOT / "docs/internals.md").read_text())
    row = replace(CAUSES[Cause.OUTSIDE_INPUT], patterns=(eval(pattern, vars(table)),))
    monkeypatch.setitem(CAUSES, "random-id", row)
    text = """
    def function(x):
        shift = uuid.uuid4().int % 9973  # source
        scale = os.urandom(4)  # source
        return torch.cat([x + shift, x * int.from_bytes(scale, "big")])
    """
    program = Program(tmp_path, text)
    report = program.audit()
    assert brief(report, "cause", "line") == list(zip(["random-id", "outside-input"], program.lines(), strict=True))
    assert report.explained


def test_fix_is_offered_only_for_causes_with_something_to_try():
    assert CAUSES[Cause.AUTOTUNING].has_remedy and CAUSES[Cause.KERNEL].has_remedy and CAUSES[Cause.OP_ORDER].has_remedy
    assert not CAUSES[Cause.OUTSIDE_INPUT].has_remedy
