"""Faults inside captured graphs, beside their clean twins."""

import json

import pytest
from device_programs import audit, plain, program
from support import line_with

pytestmark = [pytest.mark.gpu, pytest.mark.late]

WHOLE_STEP = """
    class Middle(nn.Module):
        def forward(self, x):
            if "racy" in sys.argv and gpu.is_current_stream_capturing():
                x = nn.functional.softshrink(x, 0)
                x = nn.functional.hardshrink(x, 0)
            return nn.functional.dropout(x, 0.25)

    model = nn.Sequential(nn.Linear(16, 16), Middle(), nn.Linear(16, 2)).to(device)
    x, optimizer = torch.zeros(8, 16, device=device), torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    side, graph = gpu.Stream(), gpu.CUDAGraph()
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        step()
    gpu.current_stream().wait_stream(side)
    with gpu.graph(graph):
        loss = step()
    batches = torch.randn(4, 8, 16)
    if "unseeded" in sys.argv:
        torch.manual_seed(time.time_ns())
    for batch in batches:
        x.copy_(batch)
        graph.replay()
        print(loss.item())
"""


def test_each_replay_of_a_training_step_is_a_step_whose_results_are_compared(tmp_path):
    answer = audit(program(tmp_path, WHOLE_STEP), dynamo=True)
    coverage = answer.report["coverage"]
    assert (answer.status, coverage["steps"], coverage["not_compared"], answer.report["remarks"]) == (0, 5, [], [])
    assert coverage["results"] >= 5 * (1 + 4 + 4)  # the output, the gradients and the parameters


@pytest.mark.parametrize("steps", [2, 3])
def test_steps_stop_after_a_replay_and_never_inside_the_capture(tmp_path, steps):
    answer = audit(program(tmp_path, WHOLE_STEP), flags=["--steps", steps], dynamo=True)
    assert (answer.status, answer.report["coverage"]["steps"]) == (0, steps), answer


@pytest.mark.long
def test_ops_that_vary_only_in_replays_are_named_and_held_inside_the_graph(tmp_path):
    path = program(tmp_path, WHOLE_STEP)
    answer = audit(path, "racy", dynamo=True)
    assert answer.brief("cause", "op", "module", "phase", "step", "line", "confirmed") == [
        ("kernel", "aten.softshrink", "1", "forward", 1, line_with(path, "softshrink"), True),
        ("kernel", "aten.hardshrink_backward", "1", "backward", 1, line_with(path, "hardshrink"), True),
    ], answer
    assert answer.report["explained"]
    assert all(finding["size"]["differing"] for finding in answer.findings)


def test_a_generator_that_differs_at_a_replay_is_not_taken_for_a_kernel(tmp_path):
    path = program(tmp_path, WHOLE_STEP)
    answer = audit(path, "unseeded", dynamo=True)
    assert answer.brief("cause", "line", "confirmed") == [("random-state", line_with(path, "dropout"), True)], answer


def test_a_replay_that_does_not_wait_for_its_input_is_a_missing_wait(tmp_path):
    text = """
    x, graph, side = torch.zeros(8, device=device), gpu.CUDAGraph(), gpu.Stream()
    with gpu.graph(graph):
        y = x + 1
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        x.fill_(5)
    if "steady" in sys.argv:
        gpu.current_stream().wait_stream(side)
    graph.replay()
    print(y.tolist())
    """
    path = program(tmp_path, text)
    (finding,) = audit(path).findings
    assert (finding["cause"], finding["line"]) == ("stream-race", line_with(path, "replay"))
    assert [each["frame"]["line"] for each in finding["related"]] == [line_with(path, "fill_")]
    assert audit(path, "steady").status == 0


MODELS = """
    import json, detaudit
    from detaudit.trace import writer
    from detaudit.record.values import fingerprints
    fingerprints.DEVICE_BATCH, writer.FLUSH_AFTER_S = 2, 0  # every event asks for a flush

    class Graphed(nn.Module):
        '''Captures its body, which has a branch on another stream, at each call or else at the first.'''
        def __init__(self, middle, anew=True):
            super().__init__()
            self.first, self.middle, self.aside = nn.Linear(8, 8), middle, nn.Tanh()
            self.graph, self.anew = None, anew

        def forward(self, x):
            if self.anew or not self.graph:
                self.first(x)
                self.x, self.graph = x.clone(), gpu.CUDAGraph()
                with gpu.graph(self.graph):
                    side.wait_stream(gpu.current_stream())
                    with gpu.stream(side):
                        aside = self.aside(self.x)
                    y = self.middle(self.first(self.x))
                    gpu.current_stream().wait_stream(side)
                    self.y = y + aside
            self.graph.replay()
            return self.y * 1

    side, x = gpu.Stream(), torch.randn(4, 8).to(device)
    for model in (Graphed(nn.ReLU()), Graphed(planted.ForwardKernel()), Graphed(nn.ReLU(), anew=False)):
        with torch.no_grad():
            model.to(device)(x)
            report = detaudit.run(model, x, runs=2, loop="forward")
        origins = [row.module for row in report.layers if row.status == "origin"]
        findings = [[f.cause, f.module, f.confirmed] for f in report.findings]
        left_out = [each for each in report.coverage.not_compared if not each.startswith("hash order")]
        print(json.dumps([report.verdict, findings, origins, left_out]))
"""


def test_layers_inside_a_models_graph_are_told_apart_and_flushing_spoils_no_capture(tmp_path):
    clean, racy, kept = map(json.loads, plain(program(tmp_path, MODELS)).splitlines())
    assert clean == ["identical", [], [], []]
    assert racy == ["diverged", [["kernel", "middle", True]], ["middle"], []]
    assert kept == ["identical", [], [], ["ops inside a CUDA graph that was captured before the run"]]
