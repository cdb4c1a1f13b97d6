"""The rasterizer example: faces at equal depth are caught, and its sort is the fix."""

import importlib.util
import os

import numpy as np
import pytest
import torch
from support import ROOT, brief
from support import detaudit as command

import detaudit


def load(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / f"examples/{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def example(monkeypatch, one_thread):
    """The example, with a small picture."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    module = load("rasterizer")
    vars(module).update(HEIGHT=8, WIDTH=24, ROWS=2, COLUMNS=3)
    return module


def in_any_order(lists, pixel):
    """As the GPU's kernel: it writes unseen by torch, and the fragments arrive in another order at each call."""
    rows, pixels = lists.numpy(), pixel.numpy()
    for number in np.frombuffer(os.urandom(8 * len(pixel)), np.uint64).argsort():
        row = rows[pixels[number]]
        row[(row >= 0).sum()] = number


def test_the_order_of_arrival_is_caught_and_the_sort_is_the_fix(example):
    inputs = example.get_inputs()
    in_order = detaudit.assert_identical(example.get_model(), inputs, runs=2, loop="forward")
    assert in_order.verdict == "identical"
    example.append = in_any_order
    report = detaudit.run(example.get_model(), inputs, runs=2, loop="forward")
    assert brief(report, "module", "phase", "cause") == [("rasterizer", "forward", "extension")] and report.explained
    for depth in ("auto", "ops"):
        detaudit.assert_identical(example.fixed(), inputs, runs=2, loop="forward", depth=depth)


def test_the_gpus_kernel_gathers_the_same_faces_in_tritons_interpreter(example, monkeypatch):
    pytest.importorskip("triton.language")  # before the variable is set, which would change it for other tests
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    rasterizer, (triangles,) = example.TieFreeRasterizer(2), example.get_inputs()
    expected = rasterizer(triangles[:-1])
    example.append = load("atomic_slots").append
    assert all(map(torch.equal, rasterizer(triangles[:-1]), expected)) and (expected.pix_to_face[..., 0] >= 0).all()


@pytest.mark.gpu
@pytest.mark.not_simulated("Triton's compiled kernels")
def test_the_race_is_caught_on_cuda_and_the_sort_is_the_fix(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = load("rasterizer")
    rasterizer, triangles = example.Rasterizer(), example.get_inputs()[0].cuda()
    first = rasterizer(triangles).pix_to_face
    assert any(not torch.equal(rasterizer(triangles).pix_to_face, first) for _ in range(5)), "plain runs repeat"

    flags = "--config", ROOT / "configs/rasterizer.yaml", "--device", "cuda"
    racy = command(tmp_path, "run", *flags, preloaded=False)
    assert racy.brief("module", "cause") == [("rasterizer", "extension")] and racy.report["explained"], racy
    fixed = command(tmp_path, "run", *flags, f"{ROOT}/examples/rasterizer.py:fixed")
    assert fixed.report["verdict"] == "identical", fixed
