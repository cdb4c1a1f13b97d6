"""The Triton kernel without a GPU: run in Triton's interpreter, and compiled ahead of time."""

import json
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from detaudit.record.values.hashing import launch, plain
from detaudit.record.values.hashing.device import Hasher

triton = pytest.importorskip("triton")

from detaudit.record.values.hashing import kernel  # noqa: E402


class Interpreted:
    """Stands in for a compiled kernel, whose arguments are all int64."""

    launches = 0

    def __init__(self, wide=False):
        self.kernel = kernel.wide_hash_kernel if wide else kernel.hash_kernel

    def __getitem__(self, grid):
        Interpreted.launches += 1
        return lambda *arguments, stream: self.kernel[grid](*arguments)


class Idle:
    def __getitem__(self, grid):
        return lambda *arguments, stream: None


def interpret():
    """Drive the interpreted kernel through the real launcher and hasher, with host memory for the device's."""
    from detaudit.record.values.hashing import device

    cpu = torch.device("cpu")
    torch._C._cuda_getDevice = lambda: None
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch.cuda.device = lambda device: nullcontext()
    kernel.build = Interpreted
    kernel.GROUPS = 3  # the interpreter is slow
    device.BATCH = 30
    notices = []
    fast, slow = Hasher(cpu, notices.append), Hasher(cpu, notices.append)
    fast._launcher = device._load_kernel(cpu, notices.append)
    seen = {"uses_kernel": fast.uses_kernel, "notices": list(notices)}

    block = kernel.BLOCK
    data = torch.randint(256, (4 * block,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    sizes = [1, 7, 8, 9, block // 4 + 1, block - 1, block, block + 1, 2 * block + 20]
    tensors = [data[start : start + size] for size in sizes for start in (0, 1, 4, 7, 8)]
    tensors += [data.view(torch.complex64)[1:9], data[:24].float().view(2, 3, 4).permute(2, 0, 1), data[3] > 0]
    seen["expected"] = [pending.value() for pending in slow.submit_many(tensors)]
    seen["together"] = [pending.value() for pending in fast.submit_many(tensors)]
    seen["alone"] = [pending.value() for pending in [fast.submit(tensor) for tensor in tensors[::4]]]
    seen["fetches"] = fast.fetches

    def launched(count):
        before = Interpreted.launches
        hashes = [pending.value() for pending in fast.submit_many(tensors[:count])]
        return [Interpreted.launches - before, hashes == seen["expected"][:count]]

    seen["launches"] = [launched(count) for count in (8, 9, 17, 24, 25)]

    kernel.build = lambda wide=False: Idle() if wide else Interpreted()
    fast._launcher = device._load_kernel(cpu, notices.append)
    seen["without_wide"] = launched(17)

    plain.SHIFTS = (32, 29, 32, 28)
    seen["wrong_kernel_refused"] = device._load_kernel(cpu, notices.append) is None
    seen["refusal"] = notices[-1]
    return seen


@pytest.fixture(scope="module")
def seen():
    # Triton chooses between interpreting and compiling when it is imported.
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_kernel_passes_its_start_up_check(seen):
    assert seen["notices"] == []
    assert seen["uses_kernel"]


def test_the_kernel_agrees_with_the_plain_version(seen):
    assert seen["together"] == seen["expected"]
    assert seen["alone"] == seen["expected"][::4]
    assert seen["fetches"] == 2


def test_many_tensors_share_one_wide_launch(seen):
    assert seen["launches"] == [[1, True], [2, True], [1, True], [1, True], [2, True]]


def test_a_wide_kernel_that_disagrees_leaves_its_work_to_the_other(seen):
    assert seen["without_wide"] == [3, True]


def test_a_kernel_that_disagrees_is_refused_with_a_notice(seen):
    assert seen["wrong_kernel_refused"]
    assert "results differ" in seen["refusal"]


@pytest.mark.parametrize("wide", [False, True])
def test_the_kernel_compiles_for_sm_90_with_wide_loads_and_one_atomic(monkeypatch, tmp_path, wide):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled = kernel.build(triton.backends.compiler.GPUTarget("cuda", 90, 32), wide=wide)
    assert compiled.asm["cubin"]
    assert 8 * len(re.findall(r"\.param ", compiled.asm["ptx"])) <= 4096
    assert re.search(r"ld\.global\S*\.(v2\.b64|v4\.b32)", compiled.asm["ptx"])
    assert len(re.findall(r"(?:atom|red)\.global", compiled.asm["ptx"])) == 1


def test_the_direct_launch_passes_what_triton_itself_would(monkeypatch):
    from triton.backends.nvidia.driver import CudaLauncher

    if not triton.__version__.startswith(("3.6.", "3.7.", "3.8.")):
        pytest.skip("other versions take the ordinary launch")
    monkeypatch.setattr(triton.runtime.driver, "_active", object())  # the real one needs a GPU
    calls = []
    launcher = object.__new__(CudaLauncher)
    vars(launcher).update(
        {name: name for name in ("launch_cooperative_grid", "launch_pdl", "arg_annotations", "kernel_signature")},
        **{f"{kind}_scratch_{what}": 0 for kind in ("global", "profile") for what in ("size", "align")},
        launch=lambda *arguments: calls.append(arguments),
        gsan_enabled=False,
    )
    compiled = SimpleNamespace(run=launcher, function="function", packed_metadata="metadata")
    launcher(5, 1, 1, 77, "function", "metadata", None, None, None, 10, 20, 30)
    launch._direct(compiled)(5, 77, (10, 20, 30))
    assert calls[1] == calls[0]

    monkeypatch.setattr(triton, "__version__", "3.9.0")
    with pytest.raises(NotImplementedError, match=r"3\.9\.0"):
        launch._direct(compiled)


if __name__ == "__main__":
    print(json.dumps(interpret()))
