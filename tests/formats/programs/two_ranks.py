import sys
import tempfile

import torch
import torch.distributed as dist

change = sys.argv[1]


def main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    x = torch.full((2,), 3.0 if change == "input" and rank == 1 else 2.0)
    dist.all_reduce(x)
    y = torch.nn.ReLU()(x)
    torch.save({"y": y, "rank": rank}, f"rank{rank}.pt")
    dist.destroy_process_group()


with tempfile.TemporaryDirectory() as folder:
    torch.multiprocessing.start_processes(main, [folder], 2, start_method="fork")
