"""An op that takes only the shape of a tensor is not at fault when that differs."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import detaudit
from detaudit.causes.origin import Symptom
from detaudit.diagnose.replays import Replays

pytestmark = pytest.mark.usefixtures("racy_kernels")
SIZES = itertools.count(1)
X = torch.linspace(1, 2, 256)


def in_this_thread(work):
    return work()


def in_a_pool(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@pytest.mark.parametrize("where", [in_this_thread, in_a_pool])
@pytest.mark.parametrize("make", [torch.ones_like, torch.rand_like])
def test_only_the_racing_op_beside_it_is_a_kernel_at_fault(make, where):
    def function():
        return where(lambda: (make(X[: next(SIZES)]), torch.nn.functional.softshrink(X, 0)))

    with mock.patch.object(Replays, "learn", autospec=True, side_effect=Replays.learn) as learn:
        detaudit.run(function, runs=2, depth="ops", max_rounds=1)
    first_comparison = learn.call_args_list[0].args[2]
    kernels = [origin.site.op for origin in first_comparison.origins if origin.symptom is Symptom.KERNEL]
    assert kernels == ["aten.softshrink"]
