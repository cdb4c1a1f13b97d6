"""Each rule that sets a result aside, with the smallest change that makes the result count."""

from dataclasses import replace

import pytest

from detaudit.causes.origin import Origin, Symptom
from detaudit.compare.account import Fate, blocks_pass
from detaudit.compare.results.libraries import is_in_same_call, is_trial
from detaudit.compare.results.rules import RULES, Lone, TwoRuns, Unequal, fate_of
from detaudit.terms import Frame, Phase, Role
from detaudit.trace.sites import Kind, Site

USER = Frame(file="/project/train.py", line=3, source="export(model, dummy)", user=True)
LIBRARY = Frame(file="/env/site-packages/bars/bar.py", line=9, function="export", user=False)
SCRIPT = TwoRuns(infers_steps=True)
QUIET = replace(SCRIPT, output_differs=False)
SHOWING = replace(SCRIPT, output_differs=True)
WARM = replace(SCRIPT, is_warm=True)
RECORDED = replace(QUIET, cannot_replay=True)
TRAINING = (Role.OUTPUT, Role.GRADIENT, Role.PARAMETER)


def site(op, *stack, kind=Kind.RESULT, **fields):
    return Site(kind=kind, op=op, phase=Phase.FORWARD, stack=stack or (USER,), **fields)


def origin(symptom, *stack, **fields):
    return Origin(symptom=symptom, site=site("aten.rand", *stack, **fields), step=0, position=0, process="main")


def unequal(role, runs=SCRIPT, **fields):
    return Unequal(site=site(role, tensor_count=1), runs=runs, **fields)


BY_LIBRARY = Unequal(site=site(Role.READ, USER, LIBRARY, incidental=True), runs=SCRIPT)
PAIRS = [
    (Fate.CUT_OFF, unequal(Role.PARAMETER, lone=Lone(is_after_cut=True)), {"lone": Lone()}),
    (Fate.SKIPPED, unequal(Role.PARAMETER, WARM, lone=Lone(in_first=True)), {"lone": Lone()}),
    (
        Fate.SKIPPED,
        unequal(Role.OUTPUT, WARM, lone=Lone(has_counterpart=True), roles=TRAINING),
        {"roles": [Role.OUTPUT]},
    ),
    (Fate.READ_AHEAD, unequal(Role.GRADIENT, lone=Lone(is_in_loader=True)), {"lone": Lone()}),
    (Fate.UNSETTLED, unequal(Role.SAVED, RECORDED), {"origins": [origin(Symptom.KERNEL)]}),
    (Fate.UNSHOWN, unequal(Role.READ, QUIET), {"runs": SHOWING}),
    (Fate.UNSHOWN, unequal(Role.SAVED, QUIET), {"site": site(Role.PARAMETER)}),
    (Fate.UNSHOWN, unequal(Role.READ, RECORDED), {"origins": [origin(Symptom.UNSEEDED)]}),
    (Fate.OTHER_PROCESS, unequal(Role.GRADIENT, lone=Lone(has_process=False)), {"lone": Lone()}),
    (Fate.UNPAIRED, unequal(Role.OUTPUT, lone=Lone()), {"lone": Lone(has_counterpart=True)}),
    (Fate.UNPAIRED, unequal(Role.OUTPUT, lone=Lone()), {"runs": TwoRuns(infers_steps=False)}),
    (
        Fate.HOUSEKEEPING,
        replace(BY_LIBRARY, origins=[origin(Symptom.ENTRY, USER, LIBRARY)]),
        {"origins": [origin(Symptom.ENTRY)]},
    ),
    (Fate.UNUSED, unequal(Role.OUTPUT, is_used=False, roles=TRAINING), {"is_used": True}),
    (Fate.UNUSED, unequal(Role.OUTPUT, is_used=False, roles=TRAINING), {"is_last": True}),
    (Fate.UNUSED, unequal(Role.GRADIENT, is_used=False, roles=TRAINING), {"roles": [Role.GRADIENT]}),
    (Fate.UNUSED, unequal(Role.OUTPUT, is_used=False, is_last=True, is_trial=True), {"is_trial": False}),
    (Fate.REORDERED, unequal(Role.OUTPUT, QUIET, is_reordered=True), {"runs": SHOWING}),
]


@pytest.mark.parametrize(("fate", "harmless", "fault"), PAIRS)
def test_a_rule_spares_the_fault_beside_it(fate, harmless, fault):
    assert fate_of(harmless) is fate
    assert fate_of(replace(harmless, **fault)) is Fate.DIFFERS


def test_every_rule_has_a_fault_beside_it():
    assert {fate for fate, _, _ in PAIRS} == set(RULES)


def test_a_saved_tensor_that_no_run_can_settle_blocks_a_pass():
    assert blocks_pass(Fate.UNSETTLED, Role.SAVED) and not blocks_pass(Fate.UNSETTLED, Role.PRINTED)


def test_a_number_beside_that_tensor_does_not():
    assert fate_of(unequal(Role.SAVED, RECORDED, is_beside_tensors=True)) is Fate.UNSHOWN


def test_a_trial_is_a_call_by_a_library_with_a_dummy_input():
    output, dummy = site(Role.OUTPUT, USER, LIBRARY), origin(Symptom.UNSEEDED)
    assert is_trial(output, [dummy])
    assert not is_trial(site(Role.OUTPUT), [dummy])
    assert not is_trial(output, [dummy, origin(Symptom.KERNEL)])
    assert not is_trial(output, [origin(Symptom.UNSEEDED, module="dropout")])


def test_a_trial_ends_with_the_librarys_call():
    output = site(Role.OUTPUT, USER, LIBRARY)
    assert is_in_same_call(site("aten.eq", USER, replace(LIBRARY, line=20)), output)
    assert not is_in_same_call(site("aten.eq", USER), output)
    assert not is_in_same_call(site("aten.eq", replace(USER, line=4), LIBRARY), output)
    assert not is_in_same_call(site("aten.eq", USER, replace(LIBRARY, function="score")), output)
