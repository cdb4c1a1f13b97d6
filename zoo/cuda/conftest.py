"""Stops the zoo's CUDA part where there is no device, since skipping all of it would look like a pass."""

import sys
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parent / "programs"))


@pytest.fixture(scope="session", autouse=True)
def _repeatable_cudnn():
    if not torch.cuda.is_available():
        pytest.exit("torch finds no CUDA device; `make zoo-cuda` runs on the simulated runtime", returncode=2)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        yield
