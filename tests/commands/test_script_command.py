"""`detaudit script` on whole programs, each fault beside a twin that passes."""

import json
import subprocess
import sys

import pytest
from support import TRAIN, detaudit, environment, line_with, script


@pytest.mark.parametrize("how", [["program/view.py"], ["-m", "program.view"]])
@pytest.mark.long
def test_the_program_sees_what_it_would_under_python(tmp_path, how):
    (tmp_path / "program").mkdir()
    (tmp_path / "program/view.py").write_text(
        "import gc, json, os, sys, torch; gc.freeze()\n"
        "view = [sys.argv, __name__, sys.path, os.getcwd(), os.environ.get('PYTHONHASHSEED'), sys.flags.optimize]\n"
        "print(json.dumps(view), file=open('views', 'a'))\n"
        "print(torch.ones(2).tolist())\n"
    )
    words = [*how, "--runs", "7", "--html=x", "--help", "--", "-m"]
    subprocess.run([sys.executable, *words], cwd=tmp_path, env=environment(tmp_path), check=True)
    answer = detaudit(tmp_path, "script", "--runs", "2", "--no-restore-files", *words, preloaded=False)
    assert answer.status == 0 and "--html goes to the program" in answer.err and "--runs goes" not in answer.err
    plain, *audited = map(json.loads, (tmp_path / "views").read_text().splitlines())
    assert audited == [plain, plain]


@pytest.mark.long
def test_what_never_reaches_a_result_raises_no_alarm(tmp_path):
    program = """
    import tempfile
    from concurrent.futures import ThreadPoolExecutor
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    model.load_state_dict({name: torch.full_like(value, 0.1) for name, value in model.state_dict().items()})
    model(torch.randn(2, 8))
    scratch = torch.empty(4, 8)
    scratch.numpy()[:] = 1
    print(time.time(), os.getpid(), tempfile.mktemp())
    def task(number):
        time.sleep(random.random() / 100)
        return model(scratch * number).detach()
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(task, range(9)))
    train(model, torch.utils.data.DataLoader(torch.cat(outputs), batch_size=12, num_workers=2))
    torch.backends.cudnn.determinstic = True
    """
    _, answer = script(tmp_path, TRAIN + program, preloaded=False)
    assert answer.status == 0 and answer.report["coverage"]["processes"] == 3, answer
    assert "did you mean `torch.backends.cudnn.deterministic`" in " ".join(answer.out.split())


@pytest.mark.long
def test_a_generator_seeded_too_late_is_named_and_fixed(tmp_path):
    program = """
    model = nn.Linear(8, 8)
    torch.manual_seed(0)
    train(model, torch.randn(2, 4, 8))
    """
    path, answer = script(tmp_path, TRAIN + program, flags=["--fix"], preloaded=True)
    (finding,) = answer.findings
    assert (finding["cause"], finding["phase"], finding["line"]) == (
        "random-state",
        "setup",
        line_with(path, "nn.Linear"),
    )
    assert finding["related"][0]["frame"]["line"] == line_with(path, "manual_seed"), answer
    assert answer.status == 1 and answer.report["explained"] and finding["fix"]["verified"]

    path.write_text(finding["fix"]["edits"][0]["code"] + "\n" + path.read_text())
    assert detaudit(tmp_path, "script", "--runs", "2", path).status == 0


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.long
def test_a_seed_from_the_clock_in_a_loader_worker_is_named_at_its_draw(tmp_path, start):
    program = f"""
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 8
        def __getitem__(self, index):
            return np.random.rand(8).astype("float32")
    def reseed(worker):
        np.random.seed(time.time_ns() % 2**32)
    if __name__ == "__main__":
        torch.manual_seed(0)
        options = dict(num_workers=1, worker_init_fn=reseed, multiprocessing_context="{start}")
        train(nn.Linear(8, 8), torch.utils.data.DataLoader(Noisy(), batch_size=4, **options))
    """
    path, answer = script(tmp_path, TRAIN + program, preloaded=True)
    assert answer.brief("cause", "phase", "line") == [("random-state", "data", line_with(path, "random.rand"))], answer
    assert (
        answer.findings[0]["related"][0]["frame"]["line"] == line_with(path, "time_ns") and answer.report["explained"]
    )


@pytest.mark.long
def test_a_generator_that_the_tasks_of_a_process_pool_share_is_named(tmp_path):
    program = """
    from concurrent.futures import ProcessPoolExecutor
    def prepare(index):
        time.sleep(0.01)
        return [index + random.gauss(0, 1) for _ in range(8)]
    random.seed(0)  # Python seeds it anew in each forked worker
    torch.manual_seed(0)
    with ProcessPoolExecutor(2) as pool:
        rows = list(pool.map(prepare, range(24)))
    train(nn.Linear(8, 8), [torch.tensor(rows)])
    """
    path, answer = script(tmp_path, TRAIN + program, preloaded=True)
    assert answer.brief("cause", "line") == [("random-state", line_with(path, "gauss"))], answer


@pytest.mark.long
def test_hash_order_is_named_at_the_set(tmp_path):
    program = """
    os.environ["PYTHONHASHSEED"] = "0"
    torch.manual_seed(0)
    words = [f"word{number}" for number in range(32)]
    known = set(words)
    ids = {word: index for index, word in enumerate(known)}
    scale = 2
    data = torch.tensor([ids[word] / 32 for word in words]).view(1, 4, 8)
    train(nn.Linear(8, 8), data * scale)
    """
    path, answer = script(tmp_path, TRAIN + program, preloaded="held")
    assert answer.brief("cause", "line") == [("hash-order", line_with(path, "enumerate"))], answer
    assert answer.report["explained"] and "inside the script does nothing" in answer.findings[0]["notes"][1]


def test_an_uninitialised_parameter_is_named_even_if_its_garbage_repeats(tmp_path):
    program = """
    torch.manual_seed(0)
    model = nn.Linear(8, 8)
    model.bias = nn.Parameter(torch.Tensor(8))
    train(model, torch.randn(2, 4, 8))
    """
    path, answer = script(tmp_path, TRAIN + program, preloaded=True)
    assert answer.brief("cause", "line") == [("uninitialized-memory", line_with(path, "torch.Tensor("))], answer
    assert answer.report["explained"]


@pytest.mark.parametrize("flags", [["--quick"], pytest.param([], marks=pytest.mark.long)], ids=str)
def test_a_buffer_that_outside_code_fills_is_unwritten_only_if_that_leaves_a_part_out(tmp_path, flags):
    program = """
    import ctypes
    planted.keep_racy_kernels()
    torch.manual_seed(0)
    sent = torch.randn(2, 4, 8)
    if "racy" in sys.argv:
        sent = nn.functional.softshrink(sent, 0)
    buffer = torch.empty(2, 4, 8)
    ctypes.memmove(buffer.data_ptr(), sent.data_ptr(), sent.nbytes - 4 * ("short" in sys.argv))
    train(nn.Linear(8, 8), buffer * 2)
    """
    path, racy = script(tmp_path, TRAIN + program, "racy", flags=flags, preloaded=True)
    assert racy.brief("cause", "line") == [("kernel", line_with(path, "softshrink"))], racy
    _, short = script(tmp_path, TRAIN + program, "short", flags=flags, preloaded=True)
    assert short.brief("cause", "line") == [("uninitialized-memory", line_with(path, "torch.empty"))], short


@pytest.mark.long
def test_the_rank_where_a_difference_starts_is_named(tmp_path):
    program = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), planted.ForwardKernel())
    if dist.get_rank() == 1 and sys.argv[1:]:
        planted.keep_racy_kernels()
    while True:
        model.zero_grad()
        model(torch.randn(16, 32)).square().mean().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.data -= parameter.grad
    """
    launch = "--", "torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"
    # Only the launcher is preloaded. The ranks are its own new interpreters.
    _, answer = script(tmp_path, program, "faulty", flags=["--steps", "3", *launch], preloaded=True)
    assert answer.brief("rank", "module", "op") == [(1, "1", "aten.softshrink")] and answer.report["explained"], answer
    assert script(tmp_path, program, flags=["--steps", "3", *launch])[1].status == 0


@pytest.mark.long
def test_steps_stop_an_endless_program_and_the_pass_says_what_it_missed(tmp_path):
    program = """
    torch.manual_seed(0)
    model = nn.Linear(8, 8)
    try:
        while True:
            model(torch.randn(4, 8))
    except SystemExit:  # as a bare `except` would; what follows is not recorded
        time.sleep(1.1)
        model(torch.rand(4, 8) * time.time())
    finally:
        open("cleaned", "w").close()
    """
    _, answer = script(tmp_path, program, flags=["--steps", "4", "--step-on", "forward", "--keep-outputs", "kept"])
    assert answer.status == 0 and answer.report["coverage"]["steps"] == 4, answer
    assert "never reached: backward, optimizer" in answer.out and (tmp_path / "kept/run-1/cleaned").exists()


@pytest.mark.long
def test_steps_follow_the_optimizer_and_tolerances_apply(tmp_path):
    program = """
    planted.keep_racy_kernels()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), planted.BackwardKernel())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(100):
        model(torch.randn(16, 32)).square().mean().backward()
        if step % 2:
            optimizer.step()
    """
    _, answer = script(
        tmp_path, program, flags=["--steps", "3", "--atol", "1e-4", "--max-rounds", "0"], preloaded=True, dynamo=True
    )
    assert (answer.report["verdict"], answer.report["coverage"]["module_calls"]) == ("tolerated", 18), answer
    assert answer.brief("module", "phase") == [("1", "backward")]


@pytest.mark.parametrize(
    ("program", "flags", "message"),
    [
        ("print('last words')\nnn.Linear(2, 2)(torch.ones(3))", [], "last words"),
        ("time.sleep(600)", ["--timeout", "1"], "took over 1 s"),
        ("torch.ones(2) + 1", [], "nothing was compared"),
        ("torch.ones(2).tolist()", ["--", sys.executable, "-E", "-c", "1"], "nothing was compared"),
    ],
)
def test_a_program_that_gives_no_answer_is_no_pass(tmp_path, program, flags, message):
    _, answer = script(tmp_path, program, flags=flags, preloaded="command" if flags else True)
    assert answer.status == 3 and message in answer.out and "detaudit/record" not in answer.out, answer


def test_a_missing_program_is_bad_usage(tmp_path):
    for words in (["missing.py"], ["-m", "missing"], ["--", "no-such-command"], []):
        assert detaudit(tmp_path, "script", *words).status == 2


@pytest.mark.long
def test_random_in_a_forked_child_is_to_be_seeded_in_the_child(tmp_path):
    program = """
    import multiprocessing
    random.seed(0)
    context = multiprocessing.get_context("fork")
    queue = context.SimpleQueue()
    def act():
        queue.put(random.random())
    context.Process(target=act).start()
    print(torch.tensor(queue.get()).item())
    """
    path, answer = script(tmp_path, program, flags=["--fix"], preloaded=True)
    assert answer.brief("cause", "line") == [("random-state", line_with(path, "queue.put"))], answer
    fix = answer.findings[0]["fix"]
    assert fix["verified"] and "forked process" in fix["edits"][0]["where"]
