"""Every model, audited in this process: clean at both depths, then with a fault in each phase."""

from dataclasses import asdict

import faults
import plain
import pytest
from catalogue import CASES
from judging import expect_only, expect_pass

import detaudit


def audit(case, model, inputs, **options):
    report = detaudit.run(*((case.step, [model, *inputs]) if case.step else (model, inputs)), **options)
    return asdict(report), str(report)


@pytest.mark.parametrize("depth", ["auto", "ops"])
@pytest.mark.parametrize("name", CASES)
def test_the_verdict_agrees_with_a_plain_comparison(name, depth):
    case = CASES[name]
    model, inputs = case.build()
    assert plain.distinct_results(case, model, inputs, runs=2) == 1, "the model itself does not repeat"
    expect_pass(*audit(case, model, inputs, runs=2, depth=depth))


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("name", CASES)
def test_a_planted_fault_is_traced_to_its_layer(name, phase):
    case = CASES[name]
    if phase == "backward" and not case.has_backward:
        pytest.skip("generation has no backward")
    fault = faults.choose(name, case, phase)
    model, inputs = case.build()
    answer = audit(case, fault.plant(model, case.method), inputs, runs=faults.RUNS)
    # A method other than `forward` runs outside any module call.
    expect_only(*answer, module=fault.layer if case.method == "forward" else None, phase=phase, cause=fault.cause)
