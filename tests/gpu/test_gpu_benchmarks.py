"""The timings of `make gpu-check` run at a tiny size. Only their counts are judged."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import gpu_host
import gpu_steps

pytestmark = [pytest.mark.gpu, pytest.mark.long, pytest.mark.only_simulated("count launches")]


def test_an_op_takes_little_more_than_one_launch_and_seldom_waits_or_allocates():
    row = gpu_host.measure("transformer", turns=1, autocast=True)
    assert 1 <= row["launches"] < 1.15
    assert row["waits"] < 0.01 and row["allocations"] < 0.01


def test_the_results_of_a_step_share_launches():
    row = gpu_steps.measure("gpt2", turns=1, tiny=True)
    assert set(gpu_steps.VARIANTS) - set(row) == {"plain"}
    added = row["added launches"]
    assert added["steps"] < 10 < added["layers"] < added["ops"]
