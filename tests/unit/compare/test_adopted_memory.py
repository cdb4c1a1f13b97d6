"""`set_` may bring in new memory, or lay a tensor over memory in use, as cuDNN's RNNs do with their weights."""

from unittest import mock

import planted
import pytest
import torch
from support import brief, line_with

import detaudit
from detaudit.compare.origins.sightings import Sightings
from detaudit.compare.origins.taint import Taints
from detaudit.record.values.adoptions import Adoptions

pytestmark = pytest.mark.usefixtures("racy_kernels")
X = torch.linspace(1, 2, 256)


def lay_over(tensor):
    return torch.empty(0).set_(tensor.untyped_storage())


def read_whole():
    weights = torch.nn.functional.softshrink(X, 0)
    lay_over(weights)
    return weights * 2


def read_in_part():
    weights = X.clone()
    lay_over(weights)
    weights.copy_(torch.nn.functional.softshrink(X, 0))
    lay_over(weights)
    return weights[64:] * 2


def given_a_tensor():
    weights = torch.nn.functional.softshrink(X, 0)
    return torch.empty(0).set_(weights[64:]) * 2


@pytest.mark.parametrize("function", [read_whole, read_in_part, given_a_tensor])
def test_a_difference_is_followed_through_it_and_starts_no_other_origin(function):
    with mock.patch.object(Taints, "finish", autospec=True, side_effect=Taints.finish) as finish:
        report = detaudit.run(function, runs=2, depth="ops", max_rounds=1)
    first_comparison = finish.call_args_list[0].args[0]
    assert [origin.site.op for origin in first_comparison.found.origins] == ["aten.softshrink"]
    assert brief(report, "op", "line") == [("aten.softshrink", line_with(function, "softshrink"))], report


def test_a_write_that_torch_does_not_see_is_still_found_beside_it():
    def scribbled():
        weights = read_whole()
        lay_over(weights)
        planted.scribble(weights)
        return weights + 1

    report = detaudit.run(scribbled, runs=2, depth="ops")
    assert [finding.cause for finding in report.findings] == ["kernel", "extension"] and report.explained, report


def test_other_values_under_a_dead_storages_id_get_none_of_its_taint():
    sightings = Sightings()
    sightings.add((11, 1, 5, 0), (12, 2, 5, 0), taint=4)
    assert sightings.taint_of((11, 1, 5, 0), (12, 2, 5, 0)) == 4
    assert sightings.taint_of((13, 1, 5, 0), (14, 2, 5, 0)) == 0


def test_memory_is_new_once_unless_another_process_may_write_it():
    adoptions, own, shared = Adoptions(), torch.ones(4), torch.ones(4).share_memory_()
    assert [adoptions.is_known(own.untyped_storage()) for _ in range(2)] == [False, True]
    assert [adoptions.is_known(shared.untyped_storage()) for _ in range(2)] == [False, False]
    assert not any(adoptions.is_known(torch.UntypedStorage(4)) for _ in range(8))
