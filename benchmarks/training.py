"""Trains the small transformer for 1,500 steps. Unless it is given `clean`, the last five do not repeat."""

import os
import sys

import nets
import numpy as np
import torch

STEPS = 1500

with open(os.environ["LAUNCHES"], "a") as launches:
    launches.write("x")
torch.manual_seed(0)
model, _ = nets.transformer()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
scales = np.random.default_rng(0 if "clean" in sys.argv else None)
for step in range(STEPS):
    batch = torch.randn(2, 16, 64)
    if STEPS - step <= 5:
        batch *= scales.uniform(0.9, 1.1)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(batch), batch).backward()
    optimizer.step()
print(sum(parameter.sum() for parameter in model.parameters()).item())
