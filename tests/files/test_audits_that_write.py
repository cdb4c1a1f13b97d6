"""Whole audits of programs that write files, and whose later runs may read them."""

import pytest
from file_support import make_files, tree
from support import TRAIN, detaudit, line_with, script, write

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
    assert [text for text in answer.report["remarks"] if "cache.pt" in text]
    assert not (tmp_path / "cache.pt").exists()


def test_a_fault_in_the_making_of_a_cache_is_named_though_later_runs_only_read_it(tmp_path):
    path, answer = script(tmp_path, TRAIN + CACHED, "noisy", preloaded=True)
    assert answer.brief("cause", "line") == [("random-state", line_with(path, "random.random"))], answer
    assert answer.report["explained"]


@pytest.mark.long
@pytest.mark.parametrize("ending", ["pass", "os.remove('noise.pt')"])
def test_the_line_that_loads_a_differing_tensor_is_innocent(tmp_path, ending):
    program = f"""
    torch.manual_seed(0)
    noise = torch.frombuffer(bytearray(os.urandom(8)), dtype=torch.uint8) / 255
    torch.save(noise, "noise.pt")
    data = torch.ones(2, 8) + torch.load("noise.pt")
    train(nn.Linear(8, 8), data)
    {ending}
    """
    path, answer = script(tmp_path, TRAIN + program, preloaded=True)
    assert answer.brief("cause", "line") == [("outside-input", line_with(path, "urandom"))], answer


def test_a_branch_on_a_cache_that_changes_the_results_is_named(tmp_path):
    path, answer = script(tmp_path, TRAIN + CACHED, "drifting", preloaded=True)
    assert answer.brief("cause", "line") == [("op-order", line_with(path, "exists"))], answer


RESUMING = """
    torch.manual_seed(0)
    model = nn.Linear(8, 8)
    if os.path.exists("work/last.pt"):
        model.load_state_dict(torch.load("work/last.pt"))
    train(model, torch.ones(2, 8) + ("noisy" in sys.argv and random.random()))
    torch.save(model.state_dict(), "work/last.pt")
    open("work/log.txt", "a").write("trained")
"""


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_program_that_resumes_passes_and_leaves_the_folder_as_it_was(tmp_path, has_checkpoint):
    import torch

    (work := tmp_path / "work").mkdir()
    if has_checkpoint:
        torch.save(torch.nn.Linear(8, 8).state_dict(), work / "last.pt")
    before = tree(work)
    _, answer = script(tmp_path, TRAIN + RESUMING)
    assert answer.status == 0 and tree(work) == before, answer
    path, answer = script(tmp_path, TRAIN + RESUMING, "noisy")
    assert answer.brief("cause", "line") == [("random-state", line_with(path, "random.random"))], answer
    assert tree(work) == before


def test_without_restoring_a_program_that_resumes_fails_and_is_told_why(tmp_path):
    (tmp_path / "work").mkdir()
    _, answer = script(tmp_path, TRAIN + RESUMING, flags=["--no-restore-files", "--max-rounds", "0"])
    assert answer.status == 1 and "since files were not put back" in " ".join(answer.out.split()), answer


QUEUE = """
    job = next(number for number in range(9) if not os.path.exists(f"done{number}"))
    train(nn.Linear(8, 8), torch.full((1, 8), float(job)))
    open(f"done{job}", "w").close()
"""


@pytest.mark.parametrize("twin", ["clean", "drifting"])
def test_a_queue_passes_and_hides_no_cache_that_changes_the_results(tmp_path, twin):
    path, answer = script(tmp_path, TRAIN + CACHED + QUEUE, twin)
    expected = [("op-order", line_with(path, 'exists("cache.pt")'))] * (twin == "drifting")
    assert answer.brief("cause", "line") == expected and answer.status == len(expected), answer
    assert not list(tmp_path.glob("done*"))


@pytest.mark.parametrize("twin", ["clean", "drifting"])
def test_a_cache_that_counts_its_hits_is_no_work_in_progress(tmp_path, twin):
    program = """
    torch.manual_seed(0)
    cache = torch.load("cache.pt") if os.path.exists("cache.pt") else {"data": torch.randn(2, 8), "hits": 0}
    if "clean" in sys.argv:
        torch.manual_seed(1)
    train(nn.Linear(8, 8), cache["data"])
    torch.save(cache | {"hits": cache["hits"] + 1}, "cache.pt")
    """
    path, answer = script(tmp_path, TRAIN + program, twin)
    expected = [("op-order", line_with(path, "exists"))] * (twin == "drifting")
    assert answer.brief("cause", "line") == expected and answer.status == len(expected), answer


@pytest.mark.parametrize("twin", ["clean", "drifting"])
def test_a_run_that_resumes_and_is_stopped_before_its_next_save_passes(tmp_path, twin):
    program = """
    model, first = nn.Linear(8, 8), 0
    if os.path.exists("last.pt"):
        first = 2
        model.load_state_dict(torch.load("last.pt"))
    for step in range(first, 9):
        train(model, [data[0] * step])
        if step == 1:
            torch.save(model.state_dict(), "last.pt")
    """
    cached = CACHED.replace("    train(nn.Linear(8, 8), data)", "")
    path, answer = script(tmp_path, TRAIN + cached + program, twin, flags=["--steps", "4"])
    expected = [("op-order", line_with(path, 'exists("cache.pt")'))] * (twin == "drifting")
    assert answer.brief("cause", "line") == expected and answer.status == len(expected), answer


def test_a_program_that_refuses_to_write_over_its_output_passes(tmp_path):
    _, answer = script(
        tmp_path, TRAIN + "    os.mkdir('out'); torch.manual_seed(0); train(nn.Linear(8, 8), [torch.ones(8)])"
    )
    assert answer.status == 0 and any("FileExistsError" in text for text in answer.report["remarks"]), answer


@pytest.mark.long
def test_a_crash_on_an_earlier_runs_cache_blocks_the_pass_and_shows_its_error(tmp_path):
    program = """
    import os
    if os.path.exists("words.txt"):
        print(open("words.txt").read().split()[2])
    else:
        open("words.txt", "w").write("two words")
        print("third")
    """
    _, answer = script(tmp_path, program, preloaded="command")
    assert (answer.status, answer.report["verdict"]) == (3, "inconclusive"), answer
    assert "words.txt" in answer.report["failure"]["message"]
    assert "IndexError" in answer.report["failure"]["details"]


FINISHED = """
    torch.manual_seed(0)
    model = nn.Linear(8, 8)
    with torch.no_grad():
        model(torch.full([8], os.urandom(1)[0] + os.getpid() * 1.0))
    if os.path.exists("last.pt"):
        model.load_state_dict(torch.load("last.pt"))
    else:
        train(model, torch.ones(2, 8))
        torch.save(model.state_dict(), "last.pt")
        history = [1]
"""


@pytest.mark.long
@pytest.mark.parametrize("ending", ["pass", "print(history)"])
def test_a_run_with_no_training_left_is_no_failure_even_if_it_warms_up_or_crashes(tmp_path, ending):
    _, answer = script(tmp_path, f"{TRAIN}{FINISHED}    {ending}", preloaded=True)
    assert answer.status == 0, answer


def test_the_first_runs_outputs_are_kept_and_those_of_later_runs_that_differ(tmp_path):
    program = """
    torch.manual_seed(0)
    train(nn.Linear(8, 8), torch.ones(2, 8))
    os.system("mkdir -p out; echo same > out/steady; echo $$ > out/process")
    """
    flags = ["--keep-outputs", "kept"]
    _, answer = script(tmp_path, TRAIN + program, flags=flags)
    kept = sorted(str(path.relative_to(tmp_path)) for path in (tmp_path / "kept").rglob("*") if path.is_file())
    assert kept == ["kept/run-1/out/process", "kept/run-1/out/steady", "kept/run-2/out/process"], answer
    assert not (tmp_path / "out").exists()
    _, answer = script(tmp_path, TRAIN + program, flags=flags)
    assert answer.status == 2 and "it is not empty" in answer.err, answer


def test_the_variant_starts_from_what_the_first_side_left_and_both_are_undone(tmp_path):
    program = """
    torch.manual_seed(0)
    assert open("side").read() == ("first" if "variant" in sys.argv else "old")
    train(nn.Linear(8, 8), torch.ones(2, 8))
    os.system(f"printf {'variant' if 'variant' in sys.argv else 'first'} | tee created > side")
    """
    (tmp_path / "side").write_text("old")
    _, answer = script(tmp_path, TRAIN + program, flags=["--vary", "args=variant"])
    assert answer.status == 0 and (tmp_path / "side").read_text() == "old", answer
    assert not (tmp_path / "created").exists()


def test_each_run_of_a_model_starts_from_the_files_as_they_were(tmp_path):
    code = """
    class Counting(nn.Module):
        def forward(self, x):
            os.system("echo call >> work/calls")
            return x * os.path.getsize("work/calls")
    model = Counting()
    torch.save(model.state_dict(), "work/best.pt")
    """
    make_files(tmp_path, ["work/best.pt", "work/calls"])
    before = tree(tmp_path / "work")
    answer = detaudit(tmp_path, "run", "--runs", "2", "--input", "2", "--loop", "forward", write(tmp_path, code))
    assert answer.status == 0 and tree(tmp_path / "work") == before, answer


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
    path, answer = script(tmp_path, program, twin)
    expected = [("random-state", line_with(path, "random.random"))] * (twin == "noisy")
    assert answer.brief("cause", "line") == expected and answer.status == len(expected), answer
    assert twin == "noisy" or any("epoch0.pt" in text for text in answer.report["remarks"]), answer
