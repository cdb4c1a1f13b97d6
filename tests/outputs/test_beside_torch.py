"""Values that pass through torch on their way out, or that torch only tries a model with."""

import pytest
from support import line_with, script

TIMED = """
    torch.manual_seed(0)
    model, started = nn.Linear(4, 1), time.perf_counter()
    output = model(torch.ones(4))
    took = torch.tensor([time.perf_counter() - started], dtype=torch.float64)
    torch.save({"model": model.state_dict(), "latency": took}, "model.pt")
    print(took.mean().item(), output.item())
"""


def test_a_time_that_passes_through_a_tensor_is_a_label(tmp_path):
    _, answer = script(tmp_path, TIMED)
    assert answer.status == 0, answer


def test_a_time_that_reaches_a_model_is_not(tmp_path):
    path, answer = script(tmp_path, TIMED + "    model.double()(took.repeat(4))")
    lines = line_with(path, "started = "), line_with(path, "took = ")
    assert sorted(answer.brief("cause", "line")) == [("outside-input", line) for line in lines], answer


@pytest.mark.long
@pytest.mark.parametrize(("target", "is_fault"), [("model.bias.data", True), ("meter", False)])
def test_a_time_that_is_written_into_the_weights_after_their_last_use_is_no_label(tmp_path, target, is_fault):
    program = f"""
    torch.manual_seed(0)
    model, meter = nn.Linear(4, 1), torch.zeros(1)
    model(torch.ones(4)).backward()
    {target}.add_(time.time() % 0.3)
    torch.save([model.state_dict(), meter], "model.pt")
    """
    path, answer = script(tmp_path, program, preloaded=True)
    assert answer.brief("cause", "line") == [("outside-input", line_with(path, "add_"))] * is_fault, answer
    assert answer.status == is_fault


@pytest.mark.parametrize("call", ["draw()", "threading.Thread(target=draw).start()"])
def test_a_private_generator_that_is_seeded_from_the_clock_is_not_hidden_by_its_replay(tmp_path, call):
    program = f"""
    import threading
    def draw():
        generator = torch.Generator().manual_seed(time.time_ns())
        print(torch.rand(2, generator=generator).tolist())
    {call}
    """
    assert script(tmp_path, program, flags=["--quick"])[1].brief("cause") == [("random-state",)]


def test_a_file_is_followed_back_while_another_line_is_held(tmp_path):
    program = """
    nn.Identity()(torch.tensor(list(os.urandom(8))))
    note = os.urandom(9).hex()
    open("note.txt", "w").write(note)
    """
    path, answer = script(tmp_path, program, PYTHONHASHSEED="0")
    assert sorted(answer.brief("line")) == [(line_with(path, f"urandom({size})"),) for size in (8, 9)], answer


EXPORT = """
    model = nn.Linear(4, 1).eval()
    model.load_state_dict({"weight": torch.ones(1, 4), "bias": torch.zeros(1)})
    dummy = torch.rand(1, 4)
    torch.jit.trace(model, dummy).save("model.ts")
"""


@pytest.mark.parametrize(("use", "status"), [("", 0), ("    print(model(dummy).argmax())", 1)])
def test_a_dummy_input_counts_only_if_the_program_itself_uses_the_output(tmp_path, use, status):
    _, answer = script(tmp_path, EXPORT + use, flags=["--quick"])
    assert answer.status == status, answer


@pytest.mark.parametrize("handed", ["model.state_dict()", "copy.deepcopy(model.state_dict())"])
def test_a_thread_that_saves_live_tensors_is_named_where_it_is_given_them(tmp_path, handed):
    # The pause lets the save win the race in any run that does not delay it.
    program = f"""
    import copy
    from concurrent.futures import ThreadPoolExecutor
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    with ThreadPoolExecutor(1) as writer:
        saving = writer.submit(torch.save, {handed}, "model.pt")
        for _ in range(50):
            time.sleep(0 if saving.done() else 0.01)
        for _ in range(2):
            model(torch.ones(4)).sum().backward()
            model.weight.data -= model.weight.grad
    """
    path, answer = script(tmp_path, program)
    expected = [] if "deepcopy" in handed else [("op-order", line_with(path, "submit"), True)]
    assert answer.brief("cause", "line", "confirmed") == expected and answer.status == len(expected), answer


@pytest.mark.long
@pytest.mark.parametrize("noise", ["int.from_bytes(os.urandom(4), 'big')", "torch.tensor(list(os.urandom(4))).sum()"])
def test_a_source_in_a_pools_tasks_is_held_for_each_task_whichever_comes_first(tmp_path, noise):
    program = f"""
    from concurrent.futures import ThreadPoolExecutor
    def augment(rows):
        time.sleep(os.urandom(1)[0] / 2e4)
        noise = {noise}
        return rows + noise
    with ThreadPoolExecutor(6) as pool:
        done = list(pool.map(augment, torch.arange(6.0).chunk(6)))
    nn.Identity()(torch.cat(done))
    """
    path, answer = script(tmp_path, program, PYTHONHASHSEED="0")
    assert answer.brief("line", "confirmed") == [(line_with(path, "noise = "), True)], answer


@pytest.mark.long
def test_two_sources_that_give_the_same_value_are_both_named(tmp_path):
    program = """
    def first(x):
        salt = os.getpid()  # first
        offset = salt % 9973 / 7
        return x + offset
    def second(x):
        salt = os.getpid()  # second
        offset = salt % 9973 / 7
        return x * offset
    nn.Identity()(first(torch.ones(2)))
    nn.Identity()(second(torch.ones(2)))
    """
    path, answer = script(tmp_path, program, PYTHONHASHSEED="0")
    assert sorted(answer.brief("line")) == [(line_with(path, mark),) for mark in ("# first", "# second")], answer


@pytest.mark.long
def test_a_call_that_takes_the_seed_away_is_named_and_not_the_layer_that_draws_later(tmp_path):
    program = """
    torch.manual_seed(0)
    torch.seed()
    unused = torch.randn(2)
    print(nn.Linear(4, 1)(torch.ones(4)).item())
    """
    path, answer = script(tmp_path, program, preloaded=True)
    assert answer.brief("cause", "line") == [("random-state", line_with(path, "torch.seed()"))], answer


def test_a_generator_that_is_seeded_from_another_is_innocent_in_a_replay_too(tmp_path):
    program = """
    seed = torch.randint(2**40, ()).item()
    order = torch.randperm(8, generator=torch.Generator().manual_seed(seed))
    print(order.tolist(), nn.Tanh()(order / 8).sum().item(), time.perf_counter())
    """
    path, answer = script(tmp_path, program, preloaded=True)
    assert answer.brief("cause", "line") == [("random-state", line_with(path, "randint"))], answer
