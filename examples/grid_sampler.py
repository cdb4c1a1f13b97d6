"""A 1-D grid sampler with its own backward pass, which adds into shared cells in no fixed order.

Only the last bits of the gradient differ, so its spec sets a tolerance.
"""

import torch
from torch import nn


class GridSample1d(torch.autograd.Function):
    """Interpolates `table` linearly at `positions`, which run from 0 to 1."""

    @staticmethod
    def forward(ctx, table, positions):
        scaled = positions * (len(table) - 1)
        left = scaled.long().clamp(0, len(table) - 2)
        weight = scaled - left
        ctx.save_for_backward(table, left, weight)
        return torch.lerp(table[left], table[left + 1], weight)

    @staticmethod
    def backward(ctx, grad):
        table, left, weight = ctx.saved_tensors
        cells, shares = torch.cat([left, left + 1]), torch.cat([grad * (1 - weight), grad * weight])
        grad_table = torch.zeros_like(table).put_(cells, shares, accumulate=True)
        return grad_table, grad * (table[left + 1] - table[left]) * (len(table) - 1)


class Sampler(nn.Module):
    def forward(self, table, positions):
        return GridSample1d.apply(table, positions)


class Wavetable(nn.Module):
    def __init__(self, length=2048):
        super().__init__()
        self.table = nn.Parameter(torch.randn(length))
        self.sampler = Sampler()
        self.limiter = nn.Tanh()

    def forward(self, positions):
        return self.limiter(self.sampler(self.table, positions))


def get_inputs():
    return [torch.rand(500_000)]
