import sys

import torch

torch.manual_seed(0)
model = torch.nn.Linear(2, 1, bias=False)
torch.nn.init.ones_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), 0.5)
for step in range(4):
    optimizer.zero_grad()
    # Small whole numbers add up alike on every processor.
    model(torch.randint(8, (2,)).float() + (step == int(sys.argv[1]))).sum().backward()
    optimizer.step()
