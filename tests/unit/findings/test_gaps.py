"""What blocks a pass, for runs and for sides alike."""

from dataclasses import replace

import pytest
import sample_reports as samples

from detaudit.compare.account import Fate
from detaudit.errors import RunError
from detaudit.findings.gaps import Grounds, failed_check, gap_in
from detaudit.gate.excuse import is_excused
from detaudit.gate.verdict import decide
from detaudit.report.model import Account, Skipped
from detaudit.trace.notes import End
from detaudit.trace.plan import WorkloadKind
from detaudit.trace.sides import LeftOut

SOUND = Grounds(
    workload=WorkloadKind.MODEL,
    account=Account(total=2, equal=2),
    has_compared=True,
    ends=[End(gradients={"weight": True})],
    roles={"output", "gradient"},
)
UNPAIRED = Skipped(role="gradient", reason="that only one has", count=1, blocks_pass=True)
CRASH = failed_check("the run in float64", RunError("it exited with status 1", "Traceback"))


@pytest.mark.parametrize("are_sides", [False, True])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"has_compared": False}, "nothing was recorded"),
        ({"unrecorded": ["python -E x.py"]}, "`python -E x.py` ran Python without the recorder"),
        ({"killed": ["main.worker"]}, "`main.worker` was killed"),
        ({"account": Account(total=2, equal=1, not_compared=(UNPAIRED,))}, "leaves out 1 gradient"),
        ({"ends": [End(nan=(("output", ""),))]}, "NaN in output"),
        ({"ends": [End(gradients={"weight": False})]}, "every gradient is zero"),
        ({"failed_checks": [CRASH]}, "the run in float64 failed: it exited with status 1"),
    ],
)
def test_each_gap_blocks_runs_and_sides_alike(change, words, are_sides):
    sound = replace(SOUND, are_sides=are_sides)
    assert gap_in(sound) is None
    assert words in gap_in(replace(sound, **change)).message


def test_nan_is_let_pass_in_the_gradient_of_an_input_and_not_in_one_that_is_only_called_so():
    end = End(nan=(("gradient", "input['x']"),), gradients={"weight": True, "input['x']": True})
    assert "NaN" in gap_in(replace(SOUND, ends=[end])).message
    assert gap_in(replace(SOUND, ends=[replace(end, inputs=("input['x']",))])) is None


def test_a_failed_check_blocks_a_pass_with_its_error_and_changes_no_failure():
    verdict, failure = decide(differs=True, excused=True, gap=CRASH, failure=None)
    assert verdict == "inconclusive" and failure.details == "Traceback"
    assert decide(differs=True, excused=False, gap=CRASH, failure=None) == ("diverged", None)


def test_allowed_origins_excuse_only_what_they_were_shown_to_explain():
    allowed = replace(samples.RACE, allowed=True)
    assert is_excused([allowed], tolerated=False, explained=True)
    assert not is_excused([allowed], tolerated=False, explained=False)
    assert not is_excused([allowed, samples.RACE], tolerated=False, explained=True)
    assert not is_excused([], tolerated=False, explained=True)


def test_every_reason_of_a_side_has_its_words():
    assert {reason.name for reason in LeftOut} <= set(Fate.__members__)
