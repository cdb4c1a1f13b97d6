"""Each GPU has a global generator of its own."""

import device_programs
import pytest
import torch
from support import detaudit as command

import detaudit

pytestmark = pytest.mark.gpu(count=2)

RESUMING = """
    model, start = nn.Linear(4, 4).to(device), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if "resume" in sys.argv:
        weights, states, start = torch.load("last.pt")
        model.load_state_dict(weights)
        gpu.set_rng_state_all(states if "all" in sys.argv else states[:1])
    shift = torch.ones(4, device="cuda:1")
    for step in range(start, 5):
        optimizer.zero_grad()
        model((shift + torch.randn(2, 4, device="cuda:1")).to(device)).square().mean().backward()
        optimizer.step()
        if step == 1:
            torch.save([model.state_dict(), gpu.get_rng_state_all(), 2], "last.pt")
"""


def states():
    return [state.tolist() for state in torch.cuda.get_rng_state_all()]


def test_the_generator_of_a_gpu_that_holds_no_input_is_put_back():
    before = states()
    assert detaudit.run(lambda: torch.randn(4, device="cuda:1"), []).verdict == "identical"
    assert states() == before


def test_an_unseeded_generator_on_that_gpu_is_still_found():
    def draw():
        generator = torch.Generator("cuda:1")
        generator.seed()
        return torch.randn(4, device="cuda:1", generator=generator)

    assert [finding.cause for finding in detaudit.run(draw, []).findings] == ["random-state"]


@pytest.mark.long
def test_a_resumed_run_that_lacks_the_generator_of_the_second_gpu(tmp_path):
    path = device_programs.program(tmp_path, RESUMING)
    whole, lacking = (
        command(tmp_path, "script", "--vary", f"args={words}", path, preloaded=True, dynamo=True)
        for words in ("resume all", "resume")
    )
    assert whole.status == 0, whole
    assert lacking.brief("cause") == [("lost-state",)] and "the generator of cuda:1" in lacking.out, lacking
    assert "get_rng_state_all" in lacking.out
