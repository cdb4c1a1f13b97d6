"""Collectives on gloo, and the same programs on NCCL. The recorder must add no wait, and blame no innocent rank."""

import pytest
import ranks
from rank_programs import assert_proven, assert_whole_pass, audit
from support import line_with

pytestmark = pytest.mark.late

TRAINING = """
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
    def net():
        return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 15)).to(device)
    def ddp(*hook, **options):
        model = nn.parallel.DistributedDataParallel(net(), **options)
        if hook:
            model.register_comm_hook(*hook)
        return model
    def fsdp1(**options):
        here = torch.empty(0, device=device).device
        return FullyShardedDataParallel(net(), device_id=here, use_orig_params=True, **options)
    def fsdp2(**options):
        model, mesh = net(), init_device_mesh(device, (dist.get_world_size(),))
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=mesh, **options)
        return model
    def train(model, backward, steps=1 if faults else 2):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(steps):
            optimizer.zero_grad()
            loss = model(torch.randn(8, 16, device=device)).square().mean()
            with ranks.uneven(bool(faults)):
                backward(loss)
            optimizer.step()
    def main(rank):
        train(ddp(bucket_cap_mb=0.0005), lambda loss: loss.backward())  # buckets
        train(fsdp1(), lambda loss: loss.backward())  # first FSDP
        train(fsdp2(), lambda loss: loss.backward())  # second FSDP
        if not faults:
            train(fsdp2(offload_policy=CPUOffloadPolicy(device != "cpu")), torch.Tensor.backward)
            train(ddp(gradient_as_bucket_view=True, find_unused_parameters=True), torch.Tensor.backward)
            train(ddp(None, fp16_compress_hook), torch.Tensor.backward)
            compress = PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
            train(ddp(compress, powerSGD_hook), torch.Tensor.backward, steps=3)
            if device == "cuda":  # it pins memory
                train(fsdp1(cpu_offload=CPUOffload(True)), torch.Tensor.backward)
"""


@pytest.mark.long
def test_ddp_and_fsdp_pass_with_nothing_left_out(tmp_path, device):
    assert_whole_pass(audit(tmp_path, TRAINING, device)[1])


@pytest.mark.gpu
def test_an_uneven_reduction_is_named_in_ddp_and_fsdp(tmp_path):
    path, answer = audit(tmp_path, TRAINING, "cuda", "uneven")
    ops = {"# buckets": "c10d.allreduce_", "# first FSDP": "c10d.allreduce_"}  # on one rank, FSDP shards nothing
    if ranks.count("cuda") > 1:  # the second reduces in a backward node, which goes by its forward line, or at the end
        ops |= dict.fromkeys(["# first FSDP", "loss = ", "# second FSDP"], "c10d._reduce_scatter_base_")
    expected = [("collective", op, line_with(path, text)) for text, op in ops.items()]
    assert_proven(answer, expected, "cause", "op", "line")


CALLS = """
    class Start(nn.Module):
        def forward(self, x):
            self.work = dist.all_reduce(x, async_op=True)
            return x
    class Overlap(nn.Module):
        def __init__(self):
            super().__init__()
            self.start = Start()
        def forward(self, x):
            y = self.start(x)
            self.start.work.wait()
            return y * 2
    def average(state, bucket):
        total = bucket.buffer() / 2
        summing = dist.all_reduce(total, async_op=True).get_future()
        if dist.get_rank() == 0:
            summing.wait()  # so that the callback runs at once here, and on the backend's thread elsewhere
        return summing.then(lambda done: bucket.buffer().copy_(done.value()[0]))
    def main(rank):
        model = nn.parallel.DistributedDataParallel(nn.Linear(16, 16).to(device))
        model.register_comm_hook(None, average)
        size, world = dist.get_world_size(), dist.group.WORLD
        a, b, c, d, e, f, g, h = (torch.randn(64, device=device) for _ in range(8))
        halves, part = torch.randn(2, 64, device=device), torch.empty(64 // size, device=device)
        with ranks.uneven(bool(faults)):
            dist.all_reduce(a)
            works = [dist.all_reduce(half, async_op=True) for half in halves]
            future = dist.all_reduce(b, async_op=True).get_future()
            c = functional.all_reduce(c, "sum", world)
            d = functional.wait_tensor(torch.ops._c10d_functional.all_reduce(d, "sum", world.group_name))
            dist.reduce_scatter_single(part, e)
            with dist._coalescing_manager():
                dist.all_reduce(f)
                dist.all_reduce(g)
            h = Overlap()(h)
            model(torch.randn(8, 16, device=device)).square().mean().backward()
        works[0].wait()
        halves[0] *= 2
        works[1].wait()
        future.wait()
        # These only pass a difference on.
        gathered = torch.empty(64 * size, device=device)
        dist.all_gather_single(gathered, a)
        dist.broadcast(b, 0)
        both = functional.all_gather_single(part, 0, world)
        dist.all_gather_object([None] * size, time.time())
        print([each.tolist() for each in (gathered, halves, b, c, d, both, f, g, h)])
"""


@pytest.mark.long
def test_each_way_of_calling_and_waiting_is_named_at_its_line(tmp_path, device):
    path, answer = audit(tmp_path, CALLS, device, "uneven")
    ops = {
        "all_reduce(a)": "c10d.allreduce_",
        "works = ": "c10d.allreduce_",
        "future = ": "c10d.allreduce_",
        "c = functional": "_c10d_functional.all_reduce",
        "d = functional": "_c10d_functional.all_reduce",
        "reduce_scatter_single": "c10d._reduce_scatter_base_",
        "_coalescing_manager": "c10d.allreduce_coalesced_",
        "self.work = ": "c10d.allreduce_",
        "summing = ": "c10d.allreduce_",
    }
    expected = [("collective", op, line_with(path, text)) for text, op in ops.items()]
    assert_proven(answer, expected, "cause", "op", "line")
    assert ("start", line_with(path, "self.work = ")) in answer.brief("module", "line")
    assert audit(tmp_path, CALLS, device)[1].status == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=2))])
@pytest.mark.long
def test_a_fault_on_another_rank_is_neither_blamed_on_the_collective_nor_hidden_by_its_hold(tmp_path, device):
    """Each is in the part that goes to rank 0, so rank 0 sends the same in each run and alone gets a difference."""
    program = """
    def main(rank):
        planted.keep_racy_kernels()
        x, parts = torch.randn(2, 64, device=device), torch.zeros(3, 1, 64, device=device)
        if rank == 1:
            x[0] = nn.functional.softshrink(x[0], 0)
        dist.reduce_scatter_single(parts[2], x)
        for turn in range(2):
            x = torch.randn(2, 64, device=device)
            if rank == 1 and turn == 1:
                x[0] *= torch.tensor(planted.noise(64), device=device)
            with ranks.uneven():
                dist.reduce_scatter_single(parts[turn], x)
        if rank == 0:
            print([part.tolist() for part in parts])
    """
    path, answer = audit(tmp_path, program, device)
    expected = {"softshrink": ("kernel", 1), "planted.noise": ("outside-input", 1), "parts[turn]": ("collective", 0)}
    assert_proven(answer, [(*each, line_with(path, text)) for text, each in expected.items()], "cause", "rank", "line")


@pytest.mark.long
def test_ranks_that_call_in_different_orders_are_not_made_to_wait(tmp_path):
    """On gloo only: NCCL does not promise that these orders are free of deadlock."""
    program = """
    class Pass(nn.Module):
        def forward(self, x):
            return x
    class Ring(nn.Module):
        def __init__(self):
            super().__init__()
            self.hand_on = Pass()
        def forward(self, rank, groups):
            peer, (a, b, c, d, mine), theirs = 1 - rank, torch.randn(5, 64).clone().unbind(), torch.empty(3, 64)
            # Waiting for any of these calls on the spot would wait for a rank that is itself waiting.
            with ranks.uneven(bool(faults)):
                calls = [(a, groups[0]), (b, groups[1])][:: 1 if rank else -1]
                works = [dist.all_reduce(x, group=group, async_op=True) for x, group in calls]
            calls = [(c, groups[0]), (d, groups[1])][:: 1 if rank else -1]
            sums = [self.hand_on(functional.all_reduce(x, "sum", group)) for x, group in calls]
            works.append(dist.irecv(theirs[0], peer))
            self.hand_on(theirs)
            works.append(dist.isend(mine, peer))
            batch = [dist.P2POp(dist.irecv, theirs[1], peer, tag=1), dist.P2POp(dist.isend, mine * 2, peer, tag=1)]
            for work in works + dist.batch_isend_irecv(batch):
                work.wait()
            dist.send(a, peer) if rank else dist.recv(theirs[2], peer)
            return a, b, theirs[: 3 - rank], sums[0] - sums[1]
    def main(rank):
        Ring()(rank, [dist.new_group(), dist.new_group()])
    """
    path, answer = audit(tmp_path, program, "cpu", "uneven")
    assert_proven(answer, [("collective", line_with(path, "works = "))], "cause", "line")
