"""Every result of a script is accounted for. Each rule that sets a difference aside has a real fault beside it."""

import pytest
from support import detaudit, write

from detaudit.compare.account import Fate
from detaudit.diff import diff

PROGRAM = """
    import threading
    from concurrent.futures import ThreadPoolExecutor, as_completed
    run, faults = int(sys.argv[1]), sys.argv[2:]
    def varied(fault):
        return run * (fault in faults)
    torch.manual_seed(0)
    model, rows = nn.Linear(4, 1), torch.randn(4, 4)

    warm_up = model(torch.full((4,), float(run)))
    if "used warm-up" in faults:
        rows += warm_up.detach() * 0

    shuffle = torch.Generator().manual_seed(run)
    for batch in torch.utils.data.DataLoader(rows, 2, shuffle="shuffled" in faults, generator=shuffle):
        model(batch).sum().backward()

    def warm_up_too():
        output = model(torch.full((4,), float(run)))
        if "used in a thread" in faults:
            output * 0
    helper = threading.Thread(target=warm_up_too)
    helper.start()
    helper.join()
    scores = [model(row).item() for row in list(rows)[:: (-1) ** varied("order beside a thread")]]

    def task(index):
        turns[index].wait()
        return rows[index] + varied("pooled value")
    turns, sums = [threading.Event(), threading.Event()], []
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(task, index) for index in (0, 1)]
        turns[run].set()
        for future in as_completed(futures):
            sums.append(future.result().tolist())
            turns[1 - run].set()
    print(scores, sums if "printed order" in faults else sorted(sums))

    def draw(turn, after):
        turn.wait()
        drawn[turn] = torch.rand(1).item()
        after.set()
    drawn, events = {}, [threading.Event() for _ in range(3)]
    threads = [threading.Thread(target=draw, args=events[index : index + 2]) for index in (run, 1 - run)]
    for thread in threads:
        thread.start()
    events[0].set()
    for thread in threads:
        thread.join()
    print([drawn[events[index]] for index in ((run, 1 - run) if "printed by thread" in faults else (0, 1))])

    torch.save({"weight": model.weight, "time": time.time(), "elapsed": 0.5 + varied("saved number")}, "model.pt")
    if run:
        model.bias.tolist()
    if varied("lone save"):
        torch.save(model.bias, "bias.pt")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("account")
    write(folder, PROGRAM, "train.py")
    return folder


def recorded(folder, *words, preloaded=True, shared=()):
    """Run 1 has the clock of the run 0 that has the `shared` faults."""
    path = folder / "-".join(["preloaded" if preloaded else "new", *words])
    if not path.exists():
        clock = ["--clock-from", recorded(folder, "0", *shared, preloaded=preloaded)] if words[0] == "1" else []
        assert detaudit(folder, "record", "-o", path, *clock, "train.py", *words, preloaded=preloaded).status == 0
    return path


@pytest.mark.long
@pytest.mark.parametrize("preloaded", [False, True])
def test_a_pass_lists_what_it_set_aside_and_the_counts_add_up(folder, preloaded):
    answer = detaudit(
        folder, "diff", recorded(folder, "0", preloaded=preloaded), recorded(folder, "1", preloaded=preloaded)
    )
    assert answer.status == 0, answer
    account = answer.report["coverage"]["account"]
    skipped = {Fate(each["reason"]): each for each in account["not_compared"]}
    assert set(skipped) == {Fate.UNUSED, Fate.UNSHOWN} and account["differing"] == 0
    assert account["total"] == account["equal"] + sum(each["count"] for each in account["not_compared"])
    assert all(fate.value in " ".join(answer.out.split()) for fate in skipped)


@pytest.mark.parametrize("fault", ["order beside a thread", "pooled value", "saved number", "lone save"])
def test_a_fault_beside_a_harmless_difference_fails(folder, fault):
    report = diff(recorded(folder, "0"), recorded(folder, "1", fault))
    assert report.verdict == "diverged" and report.coverage.account.differing


@pytest.mark.parametrize("use", ["used warm-up", "used in a thread", "shuffled", "printed order", "printed by thread"])
def test_a_harmless_difference_counts_once_it_is_used(folder, use):
    assert diff(recorded(folder, "0", use), recorded(folder, "1", use, shared=[use])).verdict == "diverged"
