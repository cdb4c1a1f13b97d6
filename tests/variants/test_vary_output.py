"""What two sides print and write, through the command."""

import pytest
from support import detaudit, line_with, write


def vary(folder, change, *words, flags=("--allow", "rounding")):
    return detaudit(folder, "script", *flags, "--vary", change, "train.py", *words, preloaded=True, dynamo=True)


def beyond_rounding(answer):
    return [(each["cause"], each["line"]) for each in answer.findings if each["cause"] != "rounding"]


SCORING = """
    import argparse, json, time

    parser = argparse.ArgumentParser()
    parser.add_argument("--threshold", type=float, default=0.5)
    parser.add_argument("--note", default="plain")
    args = parser.parse_args()
    began = time.time()
    torch.manual_seed(0)
    with torch.no_grad():
        scores = nn.Sequential(nn.Linear(8, 1), nn.Sigmoid())(torch.randn(100, 8))[:, 0].numpy()
    positive = int((scores > args.threshold).sum())
    print(args, f"took {time.time() - began:.6f} s")
    print("positive", positive)
    os.mkdir(folder := f"run-{time.time_ns()}")
    with open(f"{folder}/metrics.json", "w") as file:
        json.dump({**vars(args), "positive": positive, "at": time.time()}, file, indent=2)
"""


@pytest.mark.long
def test_a_metric_that_differs_while_the_tensors_agree_is_shown_at_its_line(tmp_path):
    path = write(tmp_path, SCORING, "train.py")
    clean = vary(tmp_path, "args=--note other")
    assert clean.report["verdict"] == "identical", clean
    answer = vary(tmp_path, "args=--threshold 0.6")
    lines = [line_with(path, '"positive", positive'), line_with(path, "open(")]
    assert answer.status == 1 and beyond_rounding(answer) == [("computation", line) for line in lines], answer
    printed = answer.report["results"][0]
    assert printed["first"].startswith("positive") and printed["first"] != printed["second"]
    assert printed["first"] in answer.findings[0]["why"] and printed["second"] in answer.findings[0]["why"]


@pytest.mark.long
def test_the_allow_list_covers_output_of_a_program_without_torch(tmp_path):
    program = "import sys\nprint('sum', 3)\nprint('lane', len(sys.argv) * 7)\n"
    (tmp_path / "train.py").write_text(program)
    (tmp_path / "audit.yaml").write_text("{script: train.py, vary: args=x, allow: [{text: lane, reason: known}]}")
    answer = detaudit(tmp_path, "script", "--vary", "args=x", "train.py")
    assert beyond_rounding(answer) == [("computation", 3)], answer
    answer = detaudit(tmp_path, "run", "--config", "audit.yaml")
    assert answer.report["verdict"] == "tolerated" and "allow list covers" in answer.out, answer


@pytest.mark.long
@pytest.mark.parametrize(("flaw", "verdict"), [("", "identical"), (" + ('--other' in sys.argv)", "diverged")])
@pytest.mark.long
def test_the_number_of_a_runs_folder_is_a_label_but_another_count_that_goes_up_is_not(tmp_path, flaw, verdict):
    (tmp_path / "train.py").write_text(
        "import glob, os, sys\n"
        "number = len(glob.glob('version_*'))\n"
        "os.mkdir(f'version_{number}')\n"
        "open(f'version_{number}/log.txt', 'w').write('done')\n"
        f"print('run', number, 'errors', 0{flaw})\n"
    )
    answer = vary(tmp_path, "args=--other", flags=[])
    assert answer.report["verdict"] == verdict, answer


@pytest.mark.long
def test_a_side_whose_output_has_a_seed_from_the_clock_does_not_repeat(tmp_path):
    program = """
        import time

        torch.manual_seed(0)
        nn.Linear(2, 2)(torch.ones(2))
        random.seed(time.time() if "timed" in sys.argv else 0)
        print("estimate", random.random())
    """
    write(tmp_path, program, "train.py")
    answer = vary(tmp_path, "args=timed")
    assert answer.status == 1 and answer.report["vary"]["unsteady"] == "variant", answer


TRAINING = """
    import hashlib, time

    pieces, start, seen = int(os.environ.get("PIECES", 1)), 0, 0.0
    torch.manual_seed(0)
    model, data = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)), torch.randn(4, 12, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if "--resume" in sys.argv:
        saved = torch.load("half.pt")
        model.load_state_dict(saved["model"])
        start, seen = 2, 0.0 if "--forget" in sys.argv else saved["seen"]
    print("from step", start, "with batches of", 12 // pieces)
    began = time.time()
    for step in range(start, 4):
        optimizer.zero_grad()
        total = 0.0
        for x in data[step].chunk(pieces):
            loss = model(x).square().mean()
            (loss / pieces).backward()
            total += loss.item() / (1 if "--sum" in sys.argv else pieces)
        optimizer.step()
        seen += float(data[step].numpy().max())
        print("step", step, "loss", total, "last", round(loss.item(), 4), f"after {time.time() - began:.0f} s")
        with open("log.csv", "a") as log:
            log.write(f"{step},{loss.item()},{time.time()}\\n")
        if step == 1:
            torch.save({"model": model.state_dict(), "seen": seen, "pieces": pieces}, "half.pt")
    print("made", 4 - start, "steps, and saw", seen)
    print(hashlib.sha256(model[0].weight.detach().numpy().tobytes()).hexdigest())
"""


@pytest.mark.long
def test_output_that_follows_from_rounding_takes_its_status_and_a_wrong_sum_does_not(tmp_path):
    path = write(tmp_path, TRAINING, "train.py")
    answer = vary(tmp_path, "env.PIECES=3")
    assert answer.report["verdict"] == "tolerated" and answer.report["explained"], answer
    assert "printed line" in {each["role"] for each in answer.report["results"]}
    answer = vary(tmp_path, "env.PIECES=3", "--sum")
    assert beyond_rounding(answer) == [("computation", line_with(path, '"loss", total'))], answer


@pytest.mark.long
def test_a_resumed_run_may_say_less_but_not_lose_a_running_sum(tmp_path):
    path = write(tmp_path, TRAINING, "train.py")
    answer = vary(tmp_path, "args=--resume")
    assert answer.report["verdict"] == "identical", answer
    answer = vary(tmp_path, "args=--resume --forget")
    assert beyond_rounding(answer) == [("lost-state", line_with(path, "and saw"))], answer


@pytest.mark.long
def test_a_log_that_every_run_adds_to_is_listed_where_files_are_not_put_back(tmp_path):
    write(tmp_path, TRAINING, "train.py")
    answer = vary(tmp_path, "args=--resume", flags=["--no-restore-files"])
    assert answer.status == 0 and "log.csv" in " ".join(answer.report["coverage"]["not_compared"]), answer


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "value", "status"), [([], "1", 0), ([], "os.urandom(8).hex()", 1), (["--vary", "args=x"], "1", 0)]
)
def test_a_replayed_run_is_compared_by_what_it_adds_to_a_log_that_is_not_put_back(tmp_path, flags, value, status):
    (tmp_path / "train.py").write_text(
        "import os, time\n"
        "print('done')\n"
        f"print({value}, time.time() % 1000, file=open('log.txt', 'a'))\n"
        "print('at', time.time() % 1000)\n"
    )
    answer = detaudit(tmp_path, "script", "--no-restore-files", "--max-rounds", 1, *flags, "train.py")
    assert answer.status == status, answer


@pytest.mark.long
def test_a_saved_generator_is_told_by_its_value_and_not_by_its_key(tmp_path):
    program = """
        import numpy as np

        torch.manual_seed(0)
        nn.Linear(2, 2)(torch.ones(2))
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(len(sys.argv))
        states = [torch.get_rng_state(), random.getstate(), np.random.get_state()]
        states.append(np.random.default_rng(len(sys.argv)).bit_generator.state)
        torch.save({"rest": states, "random_split": torch.arange(6).roll(int("shift" in sys.argv))}, "model.pt")
    """
    path = write(tmp_path, program, "train.py")
    answer = vary(tmp_path, "args=other")
    assert answer.report["verdict"] == "identical" and "generator's state" in answer.out, answer
    assert beyond_rounding(vary(tmp_path, "args=shift")) == [("computation", line_with(path, "torch.save"))]


LOADING = """
    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.rand(4), persistent="lose" not in sys.argv)

        def forward(self, x):
            return x * self.gain

    torch.manual_seed(int("--load" in sys.argv))
    model = nn.Sequential(Gain(), nn.Linear(4, 1))
    train, check, test = torch.randn(3, 8, 4, generator=torch.Generator().manual_seed(1))
    if "--load" in sys.argv:
        model.load_state_dict(torch.load("model.pt"))
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            model(train).square().mean().backward()
            optimizer.step()
        with torch.no_grad():
            print("validation", model(check).mean().item())
        torch.save(model.state_dict(), "model.pt")
    with torch.set_grad_enabled("--load" in sys.argv):
        print("test", model(test).mean().item())
"""


@pytest.mark.long
def test_a_side_that_only_loads_is_compared_in_what_both_evaluate(tmp_path):
    write(tmp_path, LOADING, "train.py")
    answer = vary(tmp_path, "args=--load")
    assert answer.report["verdict"] == "identical" and answer.report["coverage"]["account"]["equal"] == 3, answer
    answer = vary(tmp_path, "args=--load", "lose")
    assert answer.brief("cause", "headline") == [("lost-state", "`0.gain` is not restored")], answer


@pytest.mark.long
def test_float64_runs_with_a_loaders_workers_and_tells_a_small_fault_from_rounding(tmp_path):
    program = """
        import copy

        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16, eps=1e-6 if "port" in sys.argv else 1e-5))
        optimizer, weights = torch.optim.SGD(model.parameters(), 0.1), torch.randn(16)
        torch.save(weights, "weights.pt")
        for _ in range(2):
            for x in torch.utils.data.DataLoader(torch.ones(4, 16).cumsum(0) * weights, 2, num_workers=1):
                assert torch.equal(torch.load("weights.pt"), weights) and torch.equal(copy.deepcopy(weights), weights)
                optimizer.zero_grad()
                (model(x) @ weights).square().mean().backward()
                optimizer.step()
    """
    write(tmp_path, program, "train.py")
    answer = vary(tmp_path, "args=port")
    assert answer.report["vary"]["judged_by"] == "float64", answer
    assert [each["module"] for each in answer.findings if not each["allowed"]] == ["1"], answer


@pytest.mark.long
def test_a_progress_bar_counts_by_the_fractions_that_it_leaves_standing(tmp_path):
    program = """
        from tqdm import tqdm

        torch.manual_seed(0)
        score = nn.Linear(2, 1)(torch.ones(2)).item() + ("slip" in sys.argv)
        for _ in tqdm(range(7 if "more" in sys.argv else 3), mininterval=0, postfix={"score": f"{score:.3f}"}):
            pass
    """
    pytest.importorskip("tqdm")
    path = write(tmp_path, program, "train.py")
    answer = vary(tmp_path, "args=more")
    assert answer.report["verdict"] == "identical" and "progress bar" in answer.out, answer
    assert beyond_rounding(vary(tmp_path, "args=more slip")) == [("computation", line_with(path, "in tqdm("))]


@pytest.mark.long
@pytest.mark.parametrize(("gap", "status"), [("-1e-9", 0), ("-0.5", 1)])
def test_a_zero_that_is_printed_with_another_sign_is_rounding(tmp_path, gap, status):
    program = f"""
    torch.manual_seed(0)
    nn.Linear(2, 2)(torch.ones(2)).sum().backward()
    print("gap %.3f" % ({gap} if "--other" in sys.argv else 1e-9))
    """
    write(tmp_path, program, "train.py")
    answer = vary(tmp_path, "args=--other")
    assert answer.status == status, answer
