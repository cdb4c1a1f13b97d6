"""Children are compared whatever they are called and however they are started, or else they are named."""

import pytest
from preload import lasting_file
from support import TRAIN, detaudit, line_with, script, write

from detaudit.compare.account import Fate
from detaudit.terms import Role

STAGE = "import gc, torch\ngc.freeze()\ntorch.manual_seed(0)\nprint(torch.randn(2).tolist())\n"


def two_runs(folder, text, *words, **options):
    """The first origin with no proof, for a fraction of the launches."""
    path = write(folder, text, "train.py")
    options["OMP_NUM_THREADS"] = "1"
    for name in "12":
        assert detaudit(folder, "record", "--overwrite", "-o", name, path, *words, **options).status == 0
    return path, detaudit(folder, "diff", "1", "2")


@pytest.mark.long
def test_a_child_that_loads_what_its_parent_saved_is_not_blamed_for_the_parents_fault(tmp_path):
    program = """
    import multiprocessing
    def work():
        torch.manual_seed(0)
        train(nn.Linear(8, 8), torch.ones(2, 8) + torch.load("shift.pt"))
    count = 1 + int.from_bytes(os.urandom(3), "big") % 10**6
    torch.save(torch.ones(10**6)[:count].sum() / 10**6, "shift.pt")
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    """
    path, answer = script(tmp_path, TRAIN + program, preloaded=True, OMP_NUM_THREADS="1")
    assert answer.brief("cause", "line") == [("outside-input", line_with(path, "urandom"))], answer
    assert answer.report["explained"]


@pytest.mark.long
def test_a_worker_with_a_new_name_in_each_run_is_compared(tmp_path):
    program = """
    import multiprocessing
    def work():
        torch.manual_seed(0)
        model = nn.Linear(8, 8)
        shift = random.random() if sys.argv[1:] else 0
        train(model, torch.ones(2, 8) + shift)
    worker = multiprocessing.Process(target=work, name=f"trainer-{os.getpid()}")
    worker.start()
    worker.join()
    print(torch.ones(2).tolist())
    """
    path, answer = two_runs(tmp_path, TRAIN + program, "faulty", preloaded=True)
    assert answer.brief("cause", "line") == [("random-state", line_with(path, "random.random"))], answer
    clean = script(tmp_path, TRAIN + program)[1]
    assert clean.status == 0 and clean.report["coverage"]["processes"] == 2, clean


@pytest.mark.long
def test_bytes_that_enter_in_a_loaders_worker_are_named_there_and_not_where_the_batch_arrives(tmp_path):
    program = """
    def sample(_):
        return torch.frombuffer(bytearray(os.urandom(8)), dtype=torch.uint8) / 255
    torch.manual_seed(0)
    train(nn.Linear(8, 8), torch.utils.data.DataLoader(range(2), num_workers=1, collate_fn=sample))
    """
    path, answer = two_runs(tmp_path, TRAIN + program, preloaded=True)
    assert answer.brief("cause", "line") == [("outside-input", line_with(path, "urandom"))], answer


@pytest.mark.long
def test_what_a_fork_server_loads_is_compared_though_it_is_killed(tmp_path):
    table = """
    import os, time, torch
    ROWS = torch.ones(2, 8) + (int.from_bytes(os.urandom(2), "big") if "FAULTY" in os.environ else 1)
    print(torch.ones(2).tolist())
    """
    program = """
    import os, torch
    from multiprocessing import forkserver, get_context
    def work():
        import table
        print((table.ROWS * 2).tolist())
    if __name__ == "__main__":
        forkserver.set_forkserver_preload(["table"])
        (worker := get_context("forkserver").Process(target=work)).start()
        worker.join()
        os.kill(forkserver._forkserver._forkserver_pid, 9)  # as the end of a run may
    """
    loaded = write(tmp_path, table, "table.py")
    answer = two_runs(tmp_path, program, FAULTY="1")[1]
    assert answer.brief("cause", "line") == [("outside-input", line_with(loaded, "urandom"))], answer
    clean = two_runs(tmp_path, program)[1]
    assert clean.status == 0 and clean.report["coverage"]["processes"] == 2, clean


@pytest.mark.long
def test_a_value_is_held_whichever_worker_gets_the_task(tmp_path):
    program = """
    import multiprocessing
    def task(number):
        time.sleep(os.urandom(1)[0] / 9000)
        return torch.full((2,), number) + int.from_bytes(os.urandom(2), "big")
    with multiprocessing.Pool(3) as pool:
        print(torch.cat(pool.map(task, range(9), 1)).tolist())
    """
    path, answer = script(tmp_path, program, preloaded=True, PYTHONHASHSEED="0")
    assert answer.brief("line") == [(line_with(path, "from_bytes"),)] and answer.report["explained"], answer


def test_a_pool_that_ends_its_workers_passes_and_its_times_are_labels(tmp_path):
    program = """
    import multiprocessing, threading
    torch.manual_seed(0)
    model = nn.Linear(8, 8)
    def score(scale):
        return model(torch.ones(8) * scale).sum().item()
    score(0)
    trainer = threading.Thread(target=lambda: (train(model, torch.ones(2, 8)), print(time.perf_counter())))
    trainer.start()
    trainer.join()
    with multiprocessing.Pool(2) as pool:
        print(pool.map(score, range(4)), file=open("scores.txt", "w"))
    print(time.perf_counter(), file=open("time.txt", "w"))
    """
    answer = script(tmp_path, TRAIN + program)[1]
    assert answer.status == 0 and answer.report["coverage"]["steps"] == 2, answer
    skipped = answer.report["coverage"]["account"]["not_compared"]
    assert {(each["role"], Fate(each["reason"])) for each in skipped} == {
        (Role.PRINTED, Fate.LABEL),
        (Role.FILE, Fate.LABEL),
    }


@pytest.mark.long
def test_a_stage_with_an_environment_of_its_own_is_recorded(tmp_path):
    stage = tmp_path / "stage.py"
    (tmp_path / "train.py").write_text(
        "import subprocess, sys\nsubprocess.run([sys.executable, 'stage.py'], env={'PYTHONPATH': 'src'}, check=True)\n"
    )
    stage.write_text(STAGE.replace("manual_seed(0)", "seed()"))
    for name in "12":
        assert detaudit(tmp_path, "record", "-o", name, "train.py").status == 0
    answer = detaudit(tmp_path, "diff", "1", "2")
    assert answer.brief("file", "line") == [("stage.py", line_with(stage, "randn"))], answer
    stage.write_text(STAGE)
    assert detaudit(tmp_path, "script", "--runs", "2", "train.py").status == 0


@pytest.mark.parametrize("first", ["safetensors.torch", "numpy, torch.utils.data", "torch.distributed.checkpoint"])
@pytest.mark.long
def test_any_order_of_imports_works(tmp_path, first):
    (tmp_path / "train.py").write_text(
        f"import {first}\nimport safetensors.torch, torch\nsafetensors.torch.save_file({{'w': torch.ones(2)}}, 'w')\n"
    )
    assert detaudit(tmp_path, "record", "-o", "run", "train.py", preloaded="command").status == 0
    answer = detaudit(tmp_path, "diff", "run", "run")
    assert answer.status == 0 and answer.report["coverage"]["results"] == 2, answer  # the tensor, and its file


@pytest.mark.long
def test_batches_that_arrive_in_any_order_are_blamed_on_the_loader(tmp_path):
    program = """
    from pathlib import Path
    from torch.utils.data import DataLoader
    class Rows:
        def __len__(self):
            return 2
        def __getitem__(self, index):
            while not loader.in_order and index == late and not Path(taken).exists():
                time.sleep(0.01)
            return torch.randn(8, generator=torch.Generator().manual_seed(index))
    def batches():
        for batch in loader:
            Path(taken).touch()
            yield batch
    # A count of the runs that detaudit does not put back decides which batch is late.
    late = int(os.popen("echo >> $RUNS; wc -l < $RUNS").read()) % 2
    taken = f"tmp/taken-{os.getpid()}"
    torch.manual_seed(0)
    loader = DataLoader(Rows(), num_workers=2, in_order=not sys.argv[1:])
    train(nn.Linear(8, 8), batches())
    """
    runs = str(lasting_file())
    path, answer = script(tmp_path, TRAIN + program, "faulty", RUNS=runs)
    assert answer.brief("cause", "line") == [("op-order", line_with(path, "loader = "))], answer
    assert answer.report["explained"] and "in_order" in answer.findings[0]["fix"]["summary"]
    assert script(tmp_path, TRAIN + program, RUNS=runs)[1].status == 0


def test_unwritten_memory_that_a_collective_does_read_is_named(tmp_path):
    program = """
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    total = torch.empty(4)
    torch.distributed.all_reduce(total)
    print(total.tolist())
    """
    path, answer = script(tmp_path, program, preloaded=True)
    assert answer.brief("cause", "line") == [("uninitialized-memory", line_with(path, "empty"))], answer


@pytest.mark.long
def test_distributed_tensors_pass_and_a_fault_names_only_its_own_line(tmp_path):
    program = """
    import tempfile
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    def main(rank, folder):
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
        torch.manual_seed(0)
        mesh = init_device_mesh("cpu", (2,))
        split, sharded = (nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)) for _ in range(2))
        parallelize_module(split, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(sharded, mesh=mesh)
        optimizer = torch.optim.SGD([*split.parameters(), *sharded.parameters()], lr=0.1, foreach=False)
        for _ in range(2):
            x = torch.randn(8, 16)
            if rank == 1 and sys.argv[1:]:
                x = x + random.random()
            sharded(split(x)).square().mean().backward()
            optimizer.step()
        dist.barrier()
        dist.destroy_process_group()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(main, [folder], nprocs=2, start_method="fork")
    """
    path, answer = two_runs(tmp_path, program, "faulty", preloaded=True)
    assert answer.brief("rank", "line") == [(1, line_with(path, "random.random"))], answer
    clean = two_runs(tmp_path, program)[1]
    assert clean.status == 0 and not clean.report["coverage"]["not_compared"], clean
