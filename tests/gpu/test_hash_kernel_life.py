"""Building and unloading the hash kernel are the recorder's own business, and must not show in the program's run."""

import gc

import pytest
import torch
from device_programs import program
from support import detaudit

from detaudit.record.values.hashing.device import Hasher
from detaudit.trace.reader import Trace

pytestmark = pytest.mark.gpu
triton = pytest.importorskip("triton")

# As with a library's `fit()`, one line both starts to use the device and starts the workers.
ONE_LINE = """
    print(torch.randn(4, device=device).sum().item(), list(torch.utils.data.DataLoader(range(2), num_workers=1)))
"""


def test_a_dropped_hasher_unloads_no_kernel(monkeypatch):
    collected = []
    gc.collect()
    monkeypatch.setattr(triton.compiler.CompiledKernel, "__del__", lambda kernel: collected.append(kernel.name), False)
    hasher = Hasher(torch.device("cuda"), pytest.fail)
    assert hasher.uses_kernel
    del hasher
    gc.collect()
    assert collected == []


@pytest.mark.long
def test_a_run_that_finds_tritons_cache_cold_is_like_the_next(tmp_path):
    path = program(tmp_path, ONE_LINE)
    launches = []
    for name in ("cold", "warm"):
        answer = detaudit(
            tmp_path, "record", "-o", name, path, preloaded=False, TRITON_CACHE_DIR=str(tmp_path / "triton")
        )
        assert answer.status == 0 and "originals" not in answer.err and "Exception ignored" not in answer.err, answer
        launches.append({Trace(file).header.launch for file in (tmp_path / name).glob("*.jsonl")})
    assert list((tmp_path / "triton").rglob("*.cubin"))
    assert launches[0] == launches[1] and len(launches[0]) == 2
