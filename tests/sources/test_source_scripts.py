"""Sources in whole programs: in other files and processes, and what finding them costs."""

import subprocess
import sys

import pytest
from preload import lasting_file
from python_sources import HEAD, marked, with_edits
from support import detaudit, environment, line_with


def program(folder, text, name="train.py"):
    path = folder / name
    path.write_text(HEAD + text.replace("\n    ", "\n"))
    return path


def audit(path, *flags, preloaded=True):
    return detaudit(path.parent, "script", "--runs", "2", *flags, path, preloaded=preloaded)


def printed(path):
    done = subprocess.run([sys.executable, path], capture_output=True, check=True, env=environment(path.parent))
    return done.stdout


LOADER = """
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 4
        def __getitem__(self, index):
            started = time.time()
            salt = os.getpid()  # source
            row = [index, salt % 9973]
            print(time.time() - started, file=sys.stderr)
            return ROW
    if __name__ == "__main__":
        torch.manual_seed(0)
        model = nn.Linear(2, 1)
        for batch in torch.utils.data.DataLoader(Rows(), 2, num_workers=WORKERS):
            print(model(batch.float()).tolist())
"""


@pytest.mark.parametrize(
    ("row", "workers"),
    [
        ("torch.tensor(row)", "2"),
        ("np.array(row)", "2"),
        ("np.array(row)", "0"),
        pytest.param("np.array(row)", "1, multiprocessing_context='spawn'", marks=pytest.mark.long),
    ],
)
@pytest.mark.long
def test_a_source_in_a_dataset_is_named_wherever_that_runs(tmp_path, row, workers):
    path = program(tmp_path, LOADER.replace("ROW", row).replace("WORKERS", workers))
    answer = audit(path)
    assert answer.brief("cause", "line", "confirmed") == [("outside-input", *marked(path), True)], answer
    assert answer.findings[0]["traced"]["call"] == "os.getpid" and answer.report["explained"]
    assert answer.err.count("following a value back through Python") == 2


@pytest.mark.long
def test_an_edit_is_tried_in_an_imported_file_which_stays_as_it_is(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    text = """
    def order():
        return elsewhere.shuffled(range(12))  # source
    """
    helper = program(tmp_path, text, "shards.py")
    path = program(tmp_path, "import shards\nprint(torch.arange(12.0)[shards.order()].tolist())")
    before, answer = helper.read_text(), audit(path, "--fix")
    assert answer.brief("file", "line", "confirmed") == [("shards.py", *marked(helper), True)], answer
    assert answer.findings[0]["fix"]["verified"] and helper.read_text() == before
    assert printed(path) != printed(path)  # so no edit has gone into cached bytecode either


def test_a_clean_program_and_an_unseeded_one_are_not_traced(tmp_path):
    for seeding, status in (("torch.manual_seed(0)", 0), ("", 1)):
        answer = audit(program(tmp_path, f"{seeding}\nstarted = time.time()\nprint(torch.rand(4).tolist())"))
        assert answer.status == status and "following a value" not in answer.err


def test_a_program_that_fails_once_its_value_is_held_keeps_its_finding(tmp_path):
    marks = lasting_file()
    text = f"""
    made = time.time_ns()  # source
    assert os.system(f"! grep -q {{made}} {marks} && echo {{made}} >> {marks}") == 0
    nn.Identity()(torch.tensor(made % 99991))
    """
    path = program(tmp_path, text)
    answer = audit(path)
    assert answer.brief("line", "confirmed") == [(*marked(path), False)] and answer.report["explained"], answer
    assert any("a run with its value held failed" in remark for remark in answer.report["remarks"])


@pytest.mark.long
def test_a_set_of_strings_is_named_beside_a_timer_and_sorting_it_is_verified(tmp_path):
    text = """
    started = time.time()
    words = {f"word{number}" for number in range(32)}
    ids = {word: index for index, word in enumerate(words)}  # source
    report = {"ids": ids, "took": time.time() - started}
    print(torch.tensor([report["ids"][word] for word in sorted(words)]).tolist())
    """
    path = program(tmp_path, text)
    answer = audit(path, "--fix", preloaded="held")
    assert answer.brief("cause", "line") == [("hash-order", *marked(path))], answer
    fix = answer.findings[0]["fix"]
    assert fix["verified"] and [edit["code"] for edit in fix["edits"]] == ["sorted(words)"]
    path.write_text(with_edits(path.read_text(), fix["edits"]))
    assert printed(path) == printed(path)


@pytest.mark.long
def test_a_value_that_goes_on_to_a_pool_is_named_at_its_source(tmp_path):
    text = """
    import multiprocessing
    def squash(rows):
        return (rows + 1).tanh()
    if __name__ == "__main__":
        order = elsewhere.shuffled(range(12))  # source
        torch.save(torch.tensor(order) / 9, path := os.path.join(tempfile.mkdtemp(dir="."), "rows.pt"))
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(torch.cat(pool.map(squash, [part.clone() for part in torch.load(path).chunk(4)])).tolist())
    """
    path = program(tmp_path, text)
    answer = audit(path)
    assert answer.brief("line", "confirmed") == [(*marked(path), True)] and answer.report["explained"], answer


def test_a_thread_that_meets_a_difference_steps_later_is_not_blamed(tmp_path):
    text = """
    torch.manual_seed(0)
    model = nn.Linear(12, 1)
    for step in range(2):
        order = elsewhere.shuffled(range(12))  # source
        model(torch.ones(12)).sum().backward()
        model.weight.data += torch.tensor(order)
    model(torch.ones(12)).sum().backward()
    with futures.ThreadPoolExecutor(2) as pool:
        print(torch.cat(list(pool.map(model, torch.eye(12).chunk(2)))).tolist())
    """
    path = program(tmp_path, text)
    answer = audit(path)
    assert answer.brief("line", "confirmed") == [(*marked(path), True)] and answer.report["explained"], answer


@pytest.mark.long
def test_a_set_in_a_threads_backward_is_not_blamed_on_the_update(tmp_path):
    text = """
    class Bend(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()
        @staticmethod
        def backward(ctx, grad):
            for name in {"sin", "cos", "tanh", "sigmoid", "atan", "erf", "asinh", "sinc"}:  # source
                grad = grad + 0.3 * getattr(torch, name)(grad)
            return grad
    def train():
        torch.manual_seed(0)
        model = nn.Linear(4, 4)
        for step in range(2):
            output = model(torch.ones(4))
            output = Bend.apply(output)  # source
            output.square().sum().backward()
            for parameter in model.parameters():
                with torch.no_grad():
                    parameter -= parameter.grad
        print(model.bias.tolist())
    (thread := threading.Thread(target=train)).start()
    thread.join()
    """
    path = program(tmp_path, text)
    answer = audit(path, preloaded="held")
    ((cause, line),) = answer.brief("cause", "line")
    assert cause == "hash-order" and line in marked(path), answer


@pytest.mark.long
def test_threads_inside_a_pools_task_are_named_beside_a_timer(tmp_path):
    text = """
    import multiprocessing
    def task(rows):
        started = time.perf_counter()
        with futures.ThreadPoolExecutor(12) as threads:
            jobs = [threads.submit(lambda n: elsewhere.dawdle() or n, n) for n in range(12)]
            arrivals = [job.result() for job in futures.as_completed(jobs)]  # source
        summary = dict(arrivals=arrivals, took=time.perf_counter() - started)
        return rows + torch.tensor(summary["arrivals"])
    if __name__ == "__main__":
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(torch.cat(pool.map(task, [torch.full((12,), n / 2) for n in range(4)])).tolist())
    """
    path = program(tmp_path, text)
    answer = audit(path)
    assert answer.brief("line", "confirmed") == [(*marked(path), True)] and answer.report["explained"], answer


@pytest.mark.long
@pytest.mark.parametrize("fault", ["bytes", "write"])
def test_bytes_that_a_thread_adopts_before_a_call_are_told_from_the_calls_own_write(tmp_path, fault):
    text = f"""
    torch.manual_seed(0)
    class Net(nn.Linear):
        def forward(self, x):  # write
            y = super().forward(x).detach()
            if {fault == "write"}:
                y.numpy()[0] += elsewhere.shuffled(range(12))
            return y
    def work():
        model = Net(12, 12)
        salt = torch.frombuffer(bytearray(os.urandom(12)), dtype=torch.uint8) / 9  # bytes
        model.bias.data.add_(salt * {int(fault == "bytes")})
        print(model(torch.ones(2, 12)).tolist())
    (thread := threading.Thread(target=work)).start()
    thread.join()
    """
    path = program(tmp_path, text)
    answer = audit(path)
    assert answer.brief("line") == [(line_with(path, f"# {fault}"),)] and answer.report["explained"], answer


@pytest.mark.long
def test_a_source_in_a_thread_is_held_in_each_process_that_has_one(tmp_path):
    text = """
    import multiprocessing, threading
    def work(rank):
        salts = []
        thread = threading.Thread(target=lambda: salts.append(os.urandom(4)))  # source
        thread.start()
        thread.join()
        print(rank, torch.tensor(list(salts[0])).tolist())
    for rank in range(2):
        process = multiprocessing.get_context("fork").Process(target=work, args=[rank])
        process.start()
        process.join()
    """
    path = program(tmp_path, text)
    answer = audit(path)
    assert answer.brief("line", "confirmed") == [(*marked(path), True)] and answer.report["explained"], answer


@pytest.mark.long
def test_a_source_is_named_though_only_another_one_differs_in_the_traced_runs(tmp_path):
    # Being traced stands for the timing that makes a race come out alike.
    text = """
    salt = 0 if sys.gettrace() else os.getpid()  # source
    rows = torch.tensor([salt % 9973])
    noise = os.urandom(4)  # source
    print(nn.Identity()(rows + torch.tensor(list(noise))).tolist())
    """
    path = program(tmp_path, text)
    answer = audit(path)
    assert answer.brief("line", "confirmed") == [(line, True) for line in marked(path)], answer
