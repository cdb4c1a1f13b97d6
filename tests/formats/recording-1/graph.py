import sys

import accelerator
import torch

device, gpu = accelerator.install(), torch.toy
torch.manual_seed(0)
model = torch.nn.Linear(2, 1, bias=False).to(device)
torch.nn.init.ones_(model.weight)
x, optimizer = torch.ones(1, 2, device=device), torch.optim.SGD(model.parameters(), lr=0.5)


def step():
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()


step()
with gpu.graph(graph := gpu.CUDAGraph()):
    step()
for value in (1, 2, int(sys.argv[1])):
    x.fill_(value)
    graph.replay()
    print(model.weight.tolist())
step()
