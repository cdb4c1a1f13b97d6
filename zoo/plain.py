"""Repeat and compare without detaudit: the answer that its verdicts are held against."""

import copy
import hashlib
import random
from collections.abc import Mapping

import numpy as np
import torch


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def results(case, model, inputs):
    """One seeded run. It changes the model and inputs."""
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    if case.step:
        return list(tensors_in(case.step(model, *inputs)))
    outputs = list(tensors_in(model(**inputs) if isinstance(inputs, dict) else model(*inputs)))
    roots = [output for output in outputs if output.requires_grad]
    torch.autograd.backward(roots, [torch.randn_like(root) for root in roots])
    return outputs + [parameter.grad for parameter in model.parameters() if parameter.grad is not None]


def distinct_results(case, model, inputs, runs):
    """How many different results `runs` runs give, each from a copy of the same start."""
    digests = set()
    for _ in range(runs):
        digest = hashlib.sha1()
        for tensor in results(case, *copy.deepcopy((model, inputs))):
            digest.update(tensor.detach().cpu().contiguous().numpy())
        digests.add(digest.digest())
    return len(digests)
