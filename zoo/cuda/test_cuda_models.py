"""Models on CUDA, audited in this process: sound at both depths, then with a fault."""

from contextlib import contextmanager
from dataclasses import asdict, replace

import catalogue
import faults
import plain
import planting
import pytest
import torch
from catalogue import Case, images
from judging import expect_only, expect_pass
from torch import nn

import detaudit


class DeviceFault(faults.Fault):
    causes = ("kernel", "random-state")

    def prepare(self):
        """These faults are made of torch's own kernels."""

    def spoil(self, x):
        return self.change(x) if self.phase == "forward" else planting.InBackward.apply(x, self.change)

    def change(self, x):
        return x + (planting.residue(x.device) if self.cause == "kernel" else planting.noise(x))


def on_device(case):
    def make():
        model, inputs = case.make()
        return model.cuda(), [tensor.cuda() for tensor in inputs]

    return replace(case, make=make)


def segmenter():
    import torchvision
    from torchvision.models.segmentation import fcn

    features = torchvision.models.mobilenet_v3_small().features[:4]
    backbone = torchvision.models._utils.IntermediateLayerGetter(features, {"3": "out"})
    return fcn.FCN(backbone, fcn.FCNHead(24, 4)), [images(32)]


def upsampling_victim():
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(4, 4, 3), nn.Tanh()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4 * 14 * 14, 10)), [images(8), torch.tensor([1, 2])]


CLASSIFIERS = {name: on_device(catalogue.CASES[name]) for name in ("resnet18", "mobilenet_v3_small", "torchvision_vit")}
# These race of their own accord, in the backward of the one bilinear resize that the named module makes.
UPSAMPLERS = {
    "fcn": (on_device(Case(segmenter)), ""),
    "pgd_through_upsample": (on_device(Case(upsampling_victim, catalogue.pgd)), "1"),
}


def audit(case, model, inputs, **options):
    report = detaudit.run(*((case.step, [model, *inputs]) if case.step else (model, inputs)), **options)
    return asdict(report), str(report)


def expect_to_repeat(case, depth):
    model, inputs = case.build()
    assert plain.distinct_results(case, model, inputs, runs=2) == 1, "the model itself does not repeat"
    expect_pass(*audit(case, model, inputs, runs=2, depth=depth))


@contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("depth", ["auto", "ops"])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_passes(name, depth):
    expect_to_repeat(CLASSIFIERS[name], depth)


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_planted_fault_is_traced_to_its_layer(name, phase):
    case = CLASSIFIERS[name]
    fault = faults.choose(name, case, phase, DeviceFault)
    model, inputs = case.build()
    answer = audit(case, fault.plant(model), inputs, runs=faults.RUNS)
    expect_only(*answer, module=fault.layer, phase=phase, cause=fault.cause)


@pytest.mark.parametrize("depth", ["auto", "ops"])
@pytest.mark.parametrize("name", UPSAMPLERS)
def test_an_upsampler_passes_with_deterministic_algorithms(name, depth):
    with deterministic_algorithms():
        expect_to_repeat(UPSAMPLERS[name][0], depth)


@pytest.mark.parametrize("name", UPSAMPLERS)
def test_the_backward_of_an_upsampler_is_blamed(name):
    case, module = UPSAMPLERS[name]
    model, inputs = case.build()
    assert plain.distinct_results(case, model, inputs, runs=10) > 1, "the kernel does not race"
    answer = audit(case, model, inputs, runs=faults.RUNS)
    expect_only(*answer, module=module, phase="backward", cause="kernel", op="aten.upsample_bilinear2d_backward")
