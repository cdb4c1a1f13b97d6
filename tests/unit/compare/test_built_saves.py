"""A save is one event, but its tensors are judged apart from the numbers beside them, which may be only times."""

from contextlib import nullcontext

import pytest
from built_traces import build_runs

from detaudit.compare import traces
from detaudit.compare.account import Fate
from detaudit.compare.written.tally import WrittenTally
from detaudit.diagnose.live import LiveRun
from detaudit.trace import reader
from detaudit.trace.plan import Depth, Plan, RecordRun, Setup, WorkloadKind
from detaudit.written.record import Written

RECORDED = Plan(setup=Setup(workload=WorkloadKind.SCRIPT), kind=RecordRun(), depth=Depth.OPS)


def saving(differing, where="main"):
    def program(run):
        main = run.main
        tensor = main.from_python(run.number if differing == "tensor" else 0)
        line = f"save(state, path{run.number})" if where == "edited line" else None
        with main.in_pool() if where == "thread" else nullcontext():
            main.save(tensor, run.number if differing == "number" else 0, line)
        main.step = 1
        main.result(main.from_python())

    return program


def saved_fates(folder, program, monkeypatch):
    """Compare two recordings whose files differ, though perhaps only in the time."""
    monkeypatch.setattr(traces, "compare_written", lambda *_, **__: WrittenTally(mismatches=["a checkpoint"]))
    written = traces.WrittenPair(Written(), Written(), may_hold_times=True)
    comparison = traces.compare(*build_runs(folder, program), RECORDED, written=written)
    return {fate for fate, role in comparison.account.counts if role == "saved"}


@pytest.mark.parametrize("where", ["main", "thread", "edited line"])
def test_a_number_that_may_be_the_time_blocks_no_pass(tmp_path, monkeypatch, where):
    assert saved_fates(tmp_path, saving("number", where), monkeypatch) == {Fate.EQUAL, Fate.UNSHOWN}


@pytest.mark.parametrize("where", ["main", "thread", "edited line"])
def test_a_tensor_that_may_be_the_time_does(tmp_path, monkeypatch, where):
    assert Fate.UNSETTLED in saved_fates(tmp_path, saving("tensor", where), monkeypatch)


@pytest.mark.parametrize(("differing", "ends_the_run"), [("number", False), ("tensor", True)])
def test_only_a_saved_tensor_can_end_a_run_early(tmp_path, differing, ends_the_run):
    first, second = build_runs(tmp_path, saving(differing))
    live = LiveRun(second, first, infers_steps=True)
    live.look()
    assert (live.first_difference is not None) == ends_the_run


def test_with_nothing_to_compare_only_the_step_is_read(tmp_path, monkeypatch):
    _, second = build_runs(tmp_path, saving("tensor"))
    monkeypatch.setattr(reader, "_FIRST_BLOCK_BYTES", 16)
    monkeypatch.delattr(reader.Trace, "batches")
    live = LiveRun(second, None, infers_steps=True)
    live.look()
    assert live.step == 1
