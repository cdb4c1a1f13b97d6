"""Plants a last-bit fault in one layer of a model, leaving every name as it was."""

import copy
import os
import random
from dataclasses import dataclass

import plain
import planted
import torch
import torch.nn.functional as F

SEED = int(os.environ.get("ZOO_SEED", "0"))
RUNS = 3


class ScribbledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return scribbled(gradient)


def scribbled(x):
    out = x.clone()
    planted.scribble(out)
    return out


@dataclass(frozen=True)
class Fault:
    layer: str
    phase: str
    cause: str  # `kernel`: an ATen kernel varies; `extension`: a write through a raw pointer

    causes = ("kernel", "extension")

    def prepare(self):
        planted.keep_racy_kernels()

    def spoil(self, x):
        if self.cause == "kernel":
            return F.softshrink(x, 0) if self.phase == "forward" else F.hardshrink(x, 0)
        return scribbled(x) if self.phase == "forward" else ScribbledGradient.apply(x)

    def plant(self, model, method="forward"):
        self.prepare()
        layer = model.get_submodule(self.layer)
        sound = type(layer)

        def faulty(layer, *args, **kwargs):
            return self.spoil(getattr(super(subclass, layer), method)(*args, **kwargs))

        # A subclass, unlike a patched instance, survives `deepcopy`.
        layer.__class__ = subclass = type(sound.__name__, (sound,), {method: faulty, "__module__": sound.__module__})
        return model


def candidates(case, model, inputs):
    """The layers, containers too, that run and return a float32 tensor too large for its noise to repeat."""
    if case.method != "forward":
        return [""]
    model, inputs = copy.deepcopy((model, inputs))
    fits = {}

    def note(name, out):
        large = isinstance(out, torch.Tensor) and out.dtype == torch.float32 and out.numel() >= 64
        fits[name] = fits.get(name, True) and large

    for name, layer in model.named_modules():
        layer.register_forward_hook(lambda _, __, out, name=name: note(name, out))
    plain.results(case, model, inputs)
    return [name for name, fit in fits.items() if name and fit]


def choose(name, case, phase, kind=Fault):
    """A seeded random fault that is seen, without detaudit, to change the results of every run."""
    model, inputs = case.build()
    layers = candidates(case, model, inputs)
    random.Random(f"{SEED} {name} {phase}").shuffle(layers)
    causes = random.Random(f"{SEED} {name}").sample(kind.causes, 2)
    for layer in layers:
        fault = kind(layer, phase, causes[phase == "backward"])
        if plain.distinct_results(case, fault.plant(copy.deepcopy(model), case.method), inputs, RUNS) == RUNS:
            return fault
    raise LookupError(f"no {phase} fault in any of {len(layers)} layers of {name} reaches a result")
