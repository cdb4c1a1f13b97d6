"""Programs whose later runs read what an earlier one wrote."""

import pytest
from file_support import tree
from support import TRAIN, line_with, script

CACHED = """
    torch.manual_seed(0)
    if os.path.exists("cache.pt"):
        data = torch.load("cache.pt")
    else:
        data = torch.randn(2, 4, 8)
        if "noisy" in sys.argv:
            data += random.random()
        torch.save(data, "cache.pt")
    if "drifting" not in sys.argv:
        torch.manual_seed(1)
    train(nn.Linear(8, 8), data)
"""


def test_a_cache_that_changes_nothing_passes_with_a_remark(tmp_path):
    _, answer = script(tmp_path, TRAIN + CACHED)
    assert answer.status == 0, answer
    assert [text for text in answer.report["remarks"] if "cache.pt" in text and "--restore-files" in text]


def test_a_fault_in_the_making_of_a_cache_is_named_though_later_runs_only_read_it(tmp_path):
    path, answer = script(tmp_path, TRAIN + CACHED, "noisy", preloaded=True)
    assert answer.brief("cause", "line") == [("random-state", line_with(path, "random.random"))], answer
    assert answer.report["explained"]


def test_a_branch_on_a_cache_that_changes_the_results_is_named(tmp_path):
    path, answer = script(tmp_path, TRAIN + CACHED, "drifting", preloaded=True)
    assert answer.brief("cause", "line") == [("op-order", line_with(path, "exists"))], answer


def test_restoring_files_makes_a_resuming_program_repeat_and_leaves_the_folder_as_it_was(tmp_path):
    program = """
    torch.manual_seed(0)
    model = nn.Linear(8, 8)
    model.load_state_dict(torch.load("work/last.pt"))
    train(model, torch.ones(2, 8))
    torch.save(model.state_dict(), "work/last.pt")
    open("work/log.txt", "a").write("trained")
    """
    import torch

    (work := tmp_path / "work").mkdir()
    torch.save(torch.nn.Linear(8, 8).state_dict(), work / "last.pt")
    before = tree(work)
    assert script(tmp_path, TRAIN + program, flags=["--restore-files"])[1].status == 0
    assert tree(work) == before
    answer = script(tmp_path, TRAIN + program, flags=["--max-rounds", "0"], preloaded=True)[1]
    assert answer.status == 1 and "--restore-files" in answer.out, answer


VERSIONING = """
import os, torch
def end_epoch(epoch, loss):
    epoch, version = torch.tensor(epoch), 0
    name = f"epoch{epoch}.pt"
    while os.path.exists(name):
        name, version = f"epoch{epoch}-v{version}.pt", version + 1
    torch.save(epoch, name)
    print(loss.item())
"""


@pytest.mark.parametrize("twin", ["clean", "noisy"])
def test_a_librarys_extra_read_in_a_later_run_does_not_shift_its_other_reads(tmp_path, twin):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "versioning.py").write_text(VERSIONING)
    program = """
    sys.path.append("site-packages")
    import versioning
    torch.manual_seed(0)
    loss = nn.Linear(8, 8)(torch.randn(4, 8)).sum()
    versioning.end_epoch(0, loss + (random.random() if "noisy" in sys.argv else 0))
    """
    path, answer = script(tmp_path, program, twin, preloaded=twin == "noisy")
    expected = [("random-state", line_with(path, "random.random"))] * (twin == "noisy")
    assert answer.brief("cause", "line") == expected and answer.status == len(expected), answer
    assert any("epoch0.pt" in text and "earlier" in text for text in answer.report["remarks"]), answer
