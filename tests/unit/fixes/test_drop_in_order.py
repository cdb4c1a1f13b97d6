"""The drop-ins repeat exactly, and use no op whose result depends on thread order."""

import pytest
import torch
import torch.nn.functional as F
from drop_in_calls import CROWDED, LOSSES, Call, Ops, close, threads

from detaudit import fixes

pytestmark = pytest.mark.usefixtures("one_thread")


def distinct_results(call, module, runs):
    results = (call.run(module) for _ in range(runs))
    return len({tuple(t.detach().cpu().numpy().tobytes() for t in (*out, *grads)) for out, grads in results})


@pytest.mark.parametrize("label", CROWDED)
def test_repeats_exactly(label, device, record_property):
    call = CROWDED[label].to(device, torch.float32)
    runs = 3 if device == "cpu" else 30
    with threads(2):
        assert distinct_results(call, fixes, runs) == 1
        close(call.run(fixes)[1], call.run(F)[1], call, 1e-4)
    if device == "cuda":
        # Only noted: no test may depend on a race showing.
        record_property("distinct results of torch's op", distinct_results(call, F, runs))


@pytest.mark.parametrize("label", CROWDED)
def test_works_under_torchs_deterministic_flag(label, device):
    call = CROWDED[label].to(device, torch.float32)
    expected = call.run(F)[1]
    torch.use_deterministic_algorithms(True)
    try:
        close(call.run(fixes)[1], expected, call, 1e-4)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("label", CROWDED)
def test_dispatches_no_op_that_races(label, device):
    call = CROWDED[label].to(device, torch.float32)
    if call.name not in LOSSES:
        call.tensors = [tensor[:1] for tensor in call.tensors]
    with Ops() as control:
        call.run(F)
    with Ops() as ops:
        call.run(fixes)
        leaves = call.leaves()
        grads = torch.autograd.grad(call.function(fixes)(*leaves).square().sum(), leaves[0], create_graph=True)
        grads[0].square().sum().backward()
    with fixes.apply(), Ops() as applied:
        call.run(F)
    assert control.racy
    assert not ops.racy | applied.racy


@pytest.mark.parametrize("mode", ["bilinear", "area"])
def test_the_first_call_shows_the_same_ops_as_later_ones(mode):
    call = Call("interpolate", [torch.zeros(1, 1, 83, 89)], {"size": (97, 101), "mode": mode})
    with Ops() as first:
        call.run(fixes)
    with Ops() as second:
        call.run(fixes)
    assert first.seen == second.seen
