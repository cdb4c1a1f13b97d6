"""Trains a small classifier, and prints another loss each time. docs/walkthrough.md finds out why."""

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
np.random.seed(0)

labels = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen", "owl", "pig", "ram", "yak"] * 4
classes = list(set(labels))
features = torch.randn(len(labels), 16)
targets = torch.tensor([classes.index(label) for label in labels])

rng = np.random.default_rng()
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, len(classes)))

for _ in range(5):
    noise = torch.from_numpy(rng.normal(0, 0.1, features.shape)).float()
    loss = nn.functional.cross_entropy(model(features + noise), targets)
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.5 * parameter.grad

print(f"loss {loss.item():.8f}")
