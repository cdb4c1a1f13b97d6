"""Two ranks on NCCL, under `ddp` or `fsdp2`. With `faulty`, a kernel races in the second rank's backward pass."""

import sys
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from planting import InBackward, print_weights, residue
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def shifted(gradient):
    return gradient + residue(gradient.device, "faulty" in sys.argv and dist.get_rank() == 1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Dropout(0.1))
        self.head = nn.Linear(32, 4)
        self.spare = nn.Sequential(nn.Linear(32, 3), nn.Linear(3, 2))  # never called, as a pooler often is not

    def forward(self, x):
        return self.head(InBackward.apply(self.body(x), shifted))


def replicated(model):
    return DistributedDataParallel(model, device_ids=[dist.get_rank()], find_unused_parameters=True)


def sharded(model):
    for part in (model.body, model.head, model):
        fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32))
    return model


def train(rank, folder):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(64, 16), torch.randint(4, (64,)))
    sampler = DistributedSampler(data)
    is_sharded = "fsdp2" in sys.argv
    model = sharded(Net().cuda()) if is_sharded else replicated(Net().cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for x, labels in DataLoader(data, batch_size=16, sampler=sampler, pin_memory=True):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x.cuda(non_blocking=True)).float(), labels.cuda(non_blocking=True))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        total = loss.detach().clone()
        dist.all_reduce(total)
        if rank == 0:
            print(f"epoch {epoch}: loss {total.item() / 2:.4f}")
    weights = {name: value.full_tensor() if is_sharded else value for name, value in model.state_dict().items()}
    if rank == 0:
        torch.save(weights, "weights.pt")
        print_weights(weights.values())
    dist.destroy_process_group()


with tempfile.TemporaryDirectory() as folder:
    torch.multiprocessing.start_processes(train, [folder], nprocs=2, start_method="fork")
