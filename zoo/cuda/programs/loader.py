"""A loader with workers and pinned memory, whose batches are copied ahead on a side stream.

With `faulty`, nothing waits for the copy. With `slow`, the copy queues behind other work, so that a GPU shows this too.
"""

import sys

import torch
import torch.nn.functional as F
from planting import print_weights
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision.transforms import v2

SIZE = (3, 12, 12)
BUSY_CYCLES = 200_000_000


def prefetched(loader):
    """Yields each batch's pictures in one of two buffers, while the next batch's are copied into the other."""
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    buffers = torch.zeros(2, loader.batch_size, *SIZE, device="cuda")
    ready = None
    for number, (pictures, labels) in enumerate(loader):
        side.wait_stream(main)
        with torch.cuda.stream(side):
            if "slow" in sys.argv:
                torch.cuda._sleep(BUSY_CYCLES)
            copied = buffers[number % 2].copy_(pictures, non_blocking=True)
        if ready:
            yield ready
        ready = copied, labels.cuda(non_blocking=True)
        if "faulty" not in sys.argv:
            main.wait_stream(side)
    yield ready


torch.manual_seed(0)
torch.backends.cudnn.deterministic = True
augment = v2.Compose([v2.ToImage(), v2.RandomCrop(SIZE[1:], 2), v2.ToDtype(torch.float32, scale=True)])
data = datasets.FakeData(16, SIZE, 4, augment)
loader = DataLoader(data, 4, shuffle=True, num_workers=2, pin_memory=True, multiprocessing_context="fork")
model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(400, 4)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(2):
    for pictures, labels in prefetched(loader):
        centred = pictures - 0.5
        optimizer.zero_grad()
        F.cross_entropy(model(centred), labels).backward()
        optimizer.step()
print_weights(model.parameters())
