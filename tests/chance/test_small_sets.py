"""A small set of strings gets another order in a later run, so two runs never agree on it by chance."""

import os
import subprocess
import sys

import pytest
from support import detaudit, line_with, script

from detaudit.trace.plan import Hold, HoldKind, Plan, Run
from detaudit.trace.walks import SetWalk, read_walks, walks_file
from detaudit.workloads.hash_seeds import unmoved_sets, with_chosen_seed


def order_under(seed, members):
    variables = {**os.environ, "PYTHONHASHSEED": str(seed)}
    program = f"print(*set({members!r}))"
    return subprocess.check_output([sys.executable, "-S", "-c", program], env=variables, text=True).split()


def walked(store, run, *orders):
    walks = (SetWalk(sys.executable, "main", True, 8, members) for members in orders)
    walks_file(store, run).write_bytes(b"".join(walk.encoded() for walk in walks))


@pytest.fixture
def second_run(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    return Run(number=1, folder="", store=str(tmp_path))


@pytest.mark.parametrize("members", [["a", "b"], ["b", "a"], ["née", "猫"], ["cat", "dog", "eel"]])
def test_the_chosen_seed_gives_the_set_another_first_member(tmp_path, second_run, members):
    walked(tmp_path, 0, members)
    seed = with_chosen_seed(second_run).plan.chosen_seed.number
    assert order_under(seed, members)[0] != members[0]


def test_the_runs_of_a_round_get_other_seeds_and_try_none_twice(tmp_path, second_run, monkeypatch):
    walked(tmp_path, 0, ["a", "b"])
    tried = []
    run = subprocess.run

    def counted(*args, env, **kwargs):
        tried.append(env["PYTHONHASHSEED"])
        return run(*args, env=env, **kwargs)

    monkeypatch.setattr(subprocess, "run", counted)
    chosen = {with_chosen_seed(second_run).plan.chosen_seed.number for _ in range(3)}
    assert len(chosen) == 3
    assert len(tried) == len(set(tried))


def test_no_seed_is_chosen_without_a_set_or_against_one_that_is_set_or_held(tmp_path, second_run, monkeypatch):
    assert with_chosen_seed(second_run) == second_run
    walked(tmp_path, 0, ["a", "b"])
    held = Run(plan=Plan(holds=frozenset([Hold(HoldKind.HASH_SEED)])), number=1, folder="", store=str(tmp_path))
    assert with_chosen_seed(held) == held
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    assert with_chosen_seed(second_run) == second_run


def test_a_set_is_unmoved_until_a_later_run_begins_it_otherwise(tmp_path):
    walked(tmp_path, 0, ["a", "b"], ["c", "d"], ["only", "here"])
    walked(tmp_path, 1, ["b", "a"], ["c", "d"])
    walked(tmp_path, 2, ["a", "b"], ["d", "c"])
    assert unmoved_sets(tmp_path, 2) == read_walks(tmp_path, 0)[1:2]
    assert unmoved_sets(tmp_path, 3) == []


def audit(folder, text, *flags, **variables):
    path = folder / "program.py"
    path.write_text(f"import os, subprocess, sys\nlabels = 'no yes no'.split()\n{text}\n")
    return path, detaudit(folder, "script", "--runs", "2", *flags, path, **variables)


@pytest.mark.long
def test_a_set_of_two_is_named_and_proved(tmp_path):
    path, answer = audit(tmp_path, "classes = list(set(labels))\nprint(classes.index('yes'))")
    assert answer.brief("cause", "line") == [("hash-order", line_with(path, "set("))], answer
    assert answer.report["explained"]


WALKS = {
    "loop": "for label in {*labels}: print(label)",
    "pop": "print(set(labels).pop())",
    "frozen": "print('-'.join(frozenset(labels)))",
    "in a library": "import json; print(json.dumps(set(labels), default=list))",
    "in a child": "subprocess.run([sys.executable, '-c', 'print(*set(\"ab\"))'], env=dict(os.environ))",
    "one of many": "\n".join(f"order{n} = list(set(['x{n}', 'y{n}']))" for n in range(12)) + "\nprint(order7)",
}


@pytest.mark.long
@pytest.mark.parametrize("way", WALKS)
def test_two_runs_differ_however_the_set_is_walked(tmp_path, way):
    for _ in range(3):
        _, answer = audit(tmp_path, WALKS[way], "--quick")
        assert answer.status == 1, answer


@pytest.mark.long
@pytest.mark.parametrize(("order", "status"), [("list", 1), ("sorted", 0)])
def test_the_order_of_saved_lines_counts_beside_a_time_and_a_cache(tmp_path, order, status):
    program = f"""import time
open("cache").read() if os.path.exists("cache") else open("cache", "w").write("filled")
print(*{order}(set(labels)), sep="\\n", file=open("tags.txt", "w"))
print(time.perf_counter())"""
    _, answer = audit(tmp_path, program, "--quick")
    assert answer.status == status, answer


CURVES = "('sin', 'cos', 'tanh', 'sigmoid', 'exp2', 'neg', 'abs', 'sinc')"
BESIDE_A_TIME = f"""
    torch.manual_seed(0)
    started = time.perf_counter()
    print(torch.tensor([time.perf_counter() - started]).item())
    x = torch.rand(4)
    for name in set({CURVES}):
        x = x + 0.1 * getattr(torch, name)(x)
    nn.Identity()(x)
"""
BEFORE_A_POOL = f"""
    from concurrent.futures import ThreadPoolExecutor
    torch.manual_seed(0)
    model, x = nn.Linear(4, 4), torch.rand(4)
    for name in set({CURVES}):
        x = x + 0.1 * getattr(torch, name)(x)
    model.bias.data.copy_(x)
    with ThreadPoolExecutor(2) as pool, torch.no_grad():
        list(pool.map(model, torch.ones(4, 4)))
"""
SAVED_BY_A_THREAD = f"""
    import threading
    def export():
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(4, 4)), torch.rand(4)
        for name in set({CURVES}):
            x = x + 0.1 * getattr(torch, name)(x)
        model[0].bias = nn.Parameter(x)
        torch.save(model, "model.pt")
    threading.Thread(target=export).start()
"""
HARD_TO_FOLLOW = {"beside a time": BESIDE_A_TIME, "before a pool": BEFORE_A_POOL, "in a thread": SAVED_BY_A_THREAD}


@pytest.mark.long
@pytest.mark.parametrize("way", HARD_TO_FOLLOW)
def test_a_set_is_named_though_the_first_difference_to_count_does_not_lead_to_it(tmp_path, way):
    path, answer = script(tmp_path, HARD_TO_FOLLOW[way], preloaded="held")
    assert answer.brief("cause", "line") == [("hash-order", line_with(path, "set("))], answer


@pytest.mark.parametrize("variables", [{}, {"PYTHONHASHSEED": "random"}])
def test_a_sorted_set_passes_and_the_program_does_not_see_the_seed(tmp_path, variables):
    _, answer = audit(tmp_path, "print(sorted(set(labels)), os.environ.get('PYTHONHASHSEED'))", **variables)
    assert (answer.status, answer.report["runs"]) == (0, 2), answer


def test_a_hash_seed_that_the_user_has_set_is_kept(tmp_path):
    _, answer = audit(tmp_path, WALKS["loop"], PYTHONHASHSEED="3")
    assert answer.status == 0, answer
