import io
import pickle
import statistics
import sys

import numpy as np
import torch

change = sys.argv[1]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(4.0))
        self.register_buffer("mask", torch.ones(4), persistent=False)

    def forward(self, x):
        y = x * self.weight
        return {"y": y, "is_positive": bool(y.sum() > 0), "name": "net"}


model = Net()
model(torch.full((4,), 3.0 if change == "input" else 2.0))["y"].sum().backward()
print(model.weight.grad.tolist(), statistics.fmean(torch.ones(1)))
scores = torch.tensor([1.0, 3.0 if change == "tensor" else 2.0])
epoch = 4 if change == "number" else 3
torch.save({"weight": model.weight.detach(), "scores": scores, "epoch": epoch, "name": "run"}, "checkpoint.pt")
torch.save(model, io.BytesIO())
torch.save({"model": model, "weight": model.weight}, io.BytesIO())
pickle.dump([model.mask, 0.5], io.BytesIO())
pickle.dumps(model.mask)
np.save(io.BytesIO(), np.arange(3))
