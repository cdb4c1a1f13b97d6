"""The search, against programs that are only a script of faults."""

import pytest
from scripted import Fault, Listener, ScriptedRunner, named, prepared, searched

from detaudit.causes.origin import Symptom
from detaudit.causes.table import from_traces
from detaudit.diagnose.search import loop
from detaudit.diagnose.search.strategy import Proposal
from detaudit.findings.suspects import Suspect
from detaudit.trace.plan import Hold, HoldKind

RELEASE = "checking that each origin matters"


def has_hash_seed(plan):
    return any(hold.kind is HoldKind.HASH_SEED for hold in plan.holds)


def chain(length):
    """Return kernels of which each hides the next."""
    faults = [Fault(1)]
    for line in range(2, length + 1):
        faults.append(Fault(line, behind=faults[-1]))
    return faults


@pytest.fixture(autouse=True)
def varying_hash_seed(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)


def test_origins_that_show_together_are_proved_in_one_round():
    runner = ScriptedRunner([Fault(1), Fault(2)])
    search = searched(runner)
    assert named(search) == [(1, "kernel"), (2, "kernel")]
    assert search.explained
    assert runner.purposes == ["holding origins fixed, round 1"]


def test_an_origin_behind_another_is_found_once_that_is_held():
    search = searched(ScriptedRunner(chain(2)))
    assert named(search) == [(1, "kernel"), (2, "kernel")]
    assert search.explained
    assert search.rounds == 2


def test_a_kernel_that_reaches_no_result_is_not_blamed():
    assert named(searched(ScriptedRunner([Fault(1, relevant=False), Fault(2)]))) == [(2, "kernel")]


def test_the_echo_of_a_kernel_is_not_blamed_but_a_value_that_differs_by_itself_is():
    kernel = Fault(1, relevant=False)
    search = searched(ScriptedRunner([kernel, Fault(2, Symptom.ENTRY, echo_of=kernel)]))
    assert named(search) == [(1, "kernel")]
    assert search.explained

    search = searched(ScriptedRunner([kernel, Fault(2, Symptom.ENTRY)]))
    assert named(search) == [(2, "outside-input")]
    assert search.explained


def test_of_two_unseeded_generators_only_the_one_that_matters_stays():
    needless = Fault(1, Symptom.UNSEEDED, relevant=False)
    needed = Fault(2, Symptom.UNSEEDED, relevant=False)
    runner = ScriptedRunner([needless, needed, Fault(3, Symptom.ENTRY, echo_of=needed)])
    search = searched(runner)
    assert named(search) == [(2, "random-state")]
    assert search.explained
    assert runner.purposes.count(RELEASE) == 1


def test_origins_in_the_baseline_are_not_proved_again():
    faults = [Fault(1, Symptom.UNSEEDED), Fault(2, Symptom.UNSEEDED)]
    for baseline, releases in (((1, 2), 0), ((1,), 2)):
        runner = ScriptedRunner(faults)
        assert searched(runner, listener=Listener(baseline)).explained
        assert runner.purposes.count(RELEASE) == releases


def test_the_hash_seed_is_blamed_only_if_holding_it_removes_the_difference():
    search = searched(ScriptedRunner([Fault(1, Symptom.ENTRY, stops_under=has_hash_seed)]))
    assert named(search) == [(1, "hash-order")]
    assert search.explained
    assert named(searched(ScriptedRunner([Fault(1, Symptom.ENTRY)]))) == [(1, "outside-input")]


def test_the_hash_seed_is_not_tried_if_all_runs_share_one(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    runner = ScriptedRunner([Fault(1, Symptom.ENTRY)])
    searched(runner)
    assert runner.purposes
    assert not any("hash-order" in purpose for purpose in runner.purposes)


def test_a_hold_on_tensor_hashes_is_not_blamed_if_the_program_hashed_none():
    cured_by_luck = Fault(1, Symptom.ENTRY, stops_under=lambda plan: plan.has_hold(HoldKind.TENSOR_HASH))
    assert named(searched(ScriptedRunner([cured_by_luck]))) == [(1, "outside-input")]


def test_an_origin_that_resists_its_hold_is_named_without_a_proof():
    runner = ScriptedRunner([Fault(1, stops_under=lambda plan: False)])
    search = searched(runner)
    assert named(search) == [(1, "kernel")]
    assert not search.explained
    assert not search.suspects[0].gone
    assert len(runner.purposes) == 1


def test_an_origin_that_has_no_hold_is_named_without_a_proof():
    search = searched(ScriptedRunner([Fault(1, Symptom.PARTING)]))
    assert named(search) == [(1, "op-order")]
    assert not search.explained


def test_after_the_last_round_what_is_still_open_is_only_a_guess():
    search = searched(ScriptedRunner(chain(4)), max_rounds=2)
    assert [line for line, _ in named(search)] == [1, 2, 3]
    assert [bool(suspect.holds) for suspect in search.suspects] == [True, True, False]
    assert not search.explained


def test_a_run_that_fails_ends_the_search_with_what_it_has():
    search = searched(ScriptedRunner(chain(2), fails_at="holding origins fixed, round 2"))
    assert [suspect.gone for suspect in search.suspects] == [True, False]
    assert not search.explained
    assert search.remarks == ["the search ended early, since a run with origins held fixed failed: the program crashed"]


def test_an_interrupted_search_confirms_no_suspect_that_it_has_not_proved():
    needless = Fault(1, Symptom.UNSEEDED, relevant=False)
    needed = Fault(2, Symptom.UNSEEDED, relevant=False)
    faults = [needless, needed, Fault(3, Symptom.ENTRY, echo_of=needed)]
    listener = Listener()
    search = prepared(ScriptedRunner(faults, fails_at=RELEASE, failure=KeyboardInterrupt()), listener=listener)
    with pytest.raises(KeyboardInterrupt):
        loop.find_origins(search)
    assert [suspect.gone for suspect in search.suspects] == [False, False]
    assert not search.explained
    assert listener.announced == []


def test_a_new_strategy_needs_only_its_place_in_the_list(monkeypatch):
    hold = Hold(HoldKind.SERIAL)
    faults = [Fault(1, Symptom.PARTING, stops_under=lambda plan: hold in plan.holds)]
    assert not searched(ScriptedRunner(faults)).explained

    def run_threads_in_turn(search, clues):
        return Proposal([Suspect(clues.effect, from_traces(clues.effect), frozenset([hold]))])

    monkeypatch.setattr(loop, "STRATEGIES", (run_threads_in_turn, *loop.STRATEGIES))
    search = searched(ScriptedRunner(faults))
    assert search.explained
    assert search.holds == {hold}
