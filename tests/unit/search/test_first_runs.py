"""Which rounds may borrow an earlier first run, on rounds that are only built."""

from dataclasses import replace

import pytest
from scripted import Fault

from detaudit.causes.feeding import is_fed_directly
from detaudit.causes.origin import Symptom
from detaudit.causes.table import holds_of
from detaudit.compare.comparison import Comparison
from detaudit.compare.round import Round
from detaudit.diagnose.search.first_runs import FirstRuns
from detaudit.record.log.kept import Kept, kept_folder
from detaudit.terms import Role
from detaudit.trace.notes import End
from detaudit.trace.plan import Depth, Hold, HoldKind, Plan, Run, SearchRun, Setup, WorkloadKind, Zoom
from detaudit.trace.statements import Statements
from detaudit.written.record import Written

PLAN = Plan(setup=Setup(workload=WorkloadKind.SCRIPT), kind=SearchRun(), depth=Depth.OPS, may_search=True)
KERNEL = Fault(1)
(PIN,) = holds_of(KERNEL.origin())
(SEED,) = holds_of(Fault(2, Symptom.UNSEEDED).origin())


def holding(*holds, plan=PLAN):
    return replace(plan, holds=frozenset(holds))


def first_round(folder, plan=PLAN, whole=(), incomplete=(), **fields):
    """Return a round whose first run has listed these holds as kept."""
    store = folder / "store"
    kept_folder(store).mkdir(parents=True)
    kept = Kept(Run(plan=plan, folder=str(folder), store=str(store), kept=str(kept_folder(store))))
    for hold in whole:
        kept.list(hold)
    for hold in incomplete:
        kept.list(hold, is_whole=False)
    return Round(plan, folder, first_plan=plan, **fields)


def differing(*faults):
    comparison = Comparison(origins=[fault.origin() for fault in faults])
    comparison.differences.first_steps[Role.OUTPUT, ""] = 0
    return comparison


def test_a_hold_is_added_only_if_all_its_values_were_kept(tmp_path):
    runs = FirstRuns(first_round(tmp_path, whole=[PIN, SEED], incomplete=[SEED]), finds_earlier_files=False)
    assert runs.borrow(holding(PIN)).added == {PIN}
    assert runs.borrow(holding(SEED)) is None
    assert runs.borrow(holding(PIN, Hold(HoldKind.SERIAL))) is None


def test_a_pin_may_be_let_go_but_a_fixed_seed_may_not(tmp_path):
    runs = FirstRuns(first_round(tmp_path, holding(PIN, SEED)), finds_earlier_files=False)
    assert runs.borrow(holding(SEED)).added == set()
    assert runs.borrow(holding(PIN)) is None


def test_a_long_first_run_serves_a_seed_but_no_hold_that_needs_the_ops_of_all_steps(tmp_path):
    plan = replace(PLAN, zoom=Zoom())
    start = first_round(tmp_path, plan, whole=[PIN, SEED], first_ends=[End(in_depth=((0, 9),))])
    runs = FirstRuns(start, finds_earlier_files=False)
    assert runs.borrow(holding(SEED, plan=plan))
    assert runs.borrow(holding(PIN, plan=plan)) is None


@pytest.mark.parametrize("fields", [{"first_ends": [End(early=True)]}, {"written": Written(filled_cache=True)}])
def test_a_first_run_that_was_cut_or_filled_a_cache_is_not_borrowed(tmp_path, fields):
    runs = FirstRuns(first_round(tmp_path, whole=[PIN], **fields), finds_earlier_files=False)
    assert runs.borrow(holding(PIN)) is None


def test_a_difference_from_the_very_first_run_counts_only_once_that_run_was_repeated(tmp_path):
    start = first_round(tmp_path, whole=[PIN], comparisons=[differing(KERNEL)])
    runs = FirstRuns(start, finds_earlier_files=False)
    assert not runs.shows_difference(start, frozenset())
    assert runs.borrow(PLAN, only_trusted=True) is None
    assert runs.note_repeated(runs.borrow(holding(PIN))) == {frozenset()}
    assert runs.borrow(PLAN, only_trusted=True)


def test_a_borrowed_round_misleads_if_its_held_origin_still_differs_but_not_for_another_origin(tmp_path):
    start = first_round(tmp_path, whole=[PIN], comparisons=[differing(KERNEL)])
    runs = FirstRuns(start, finds_earlier_files=False)
    for fault, misleads in ((KERNEL, True), (Fault(5), False)):
        round = runs.borrow(holding(PIN))
        round.comparisons.append(differing(fault))
        assert runs.has_misled(round, start) is misleads


def test_a_line_is_fed_through_variables_but_not_through_another_entry(tmp_path):
    path = tmp_path / "train.py"
    path.write_text("noise = draw()\nscaled = noise * 2\nx = tensor(scaled)\nsleep(draw())\ny = x * tensor(other)\n")
    statements = Statements(str(path))
    assert is_fed_directly(statements, 3, 1, barriers={3, 5})
    assert not is_fed_directly(statements, 5, 1, barriers={3, 5})
    assert not is_fed_directly(statements, 5, 4, barriers=())
