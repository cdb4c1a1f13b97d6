import numpy as np
import torch
from torch import nn


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.from_numpy(np.random.default_rng().random(x.shape, np.float32))


def get_model(width):
    return nn.Sequential(nn.Linear(8, width), Noise(), nn.Linear(width, 3))
