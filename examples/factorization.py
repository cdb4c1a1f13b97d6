"""Non-negative matrix factorization with multiplicative updates, in a loop of its own.

The gradient of the Kullback-Leibler divergence is a difference of two positive terms. Each takes one
backward pass through the same graph, and their ratio rescales a factor. It has no race.
"""

import torch
from torch import nn

BINS, FRAMES = 96, 128


class Factorization(nn.Module):
    def __init__(self, rank=8):
        super().__init__()
        self.spectra = nn.Parameter(torch.rand(BINS, rank) + 0.1)
        self.activations = nn.Parameter(torch.rand(rank, FRAMES) + 0.1)
        self.turn = 0

    def forward(self):
        return self.spectra @ self.activations


def get_inputs():
    return {"spectrogram": torch.rand(BINS, 4) @ torch.rand(4, FRAMES) + 0.01}


def step(model, spectrogram):
    factor = (model.spectra, model.activations)[model.turn % 2]
    model.turn += 1
    fit = model()
    (pull,) = torch.autograd.grad(fit, factor, spectrogram / fit.detach(), retain_graph=True)
    (push,) = torch.autograd.grad(fit, factor, torch.ones_like(fit))
    factor.data.mul_(pull / push)
    return (spectrogram * (spectrogram / fit).log() - spectrogram + fit).sum().detach()
