import uuid

import torch
from torch import nn


class Salt(nn.Module):
    def forward(self, x):
        salt = uuid.uuid4().int % 99991
        return x + torch.tensor(salt)


def get_model():
    return nn.Sequential(nn.Linear(8, 4), Salt())
