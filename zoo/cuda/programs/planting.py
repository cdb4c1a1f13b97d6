"""Faults that are real on a GPU as on the simulated runtime, each of which is sound unless asked to be faulty."""

import hashlib

import torch

BINS = 8


def residue(device, faulty=True):
    """What rounding leaves of large terms that cancel. Whole numbers leave nothing, in any order."""
    terms = 3000 * torch.arange(2048, device=device).sin()
    terms = torch.cat([terms, -terms]) if faulty else torch.cat([terms, -terms]).round()
    bins = torch.arange(len(terms), device=device) % BINS
    return torch.zeros(BINS, device=device).index_add_(0, bins, terms).norm()


def noise(like, faulty=True):
    generator = torch.Generator(like.device).manual_seed(0)
    if faulty:
        generator.seed()
    return 0.05 * torch.randn(like.shape, generator=generator, device=like.device, dtype=like.dtype)


class InBackward(torch.autograd.Function):
    """Passes `x` on, and its gradient through `change`."""

    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.change(gradient), None


def print_weights(tensors):
    """Prints the line by which plain runs are compared."""
    digest = hashlib.sha1()
    for tensor in tensors:
        assert tensor.isfinite().all(), "weights that have overflowed would hide any fault"
        digest.update(tensor.detach().cpu().contiguous().numpy())
    print("weights", digest.hexdigest(), flush=True)
