"""Collectives on a stream of their own, as NCCL's are."""

import pytest
from rank_programs import assert_proven, assert_whole_pass, audit
from support import line_with

pytestmark = [pytest.mark.gpu, pytest.mark.late]

FAULTS = """
    def main(rank):
        x, y = torch.randn(2, 64, device=device).clone().unbind()
        gathered = torch.zeros(64 * dist.get_world_size(), device=device)
        dist.all_reduce(x)  # No delay outlasts the setting up of NCCL.
        work = dist.all_gather_single(gathered, x, async_op=True)
        if not faults:
            work.wait()
        early = gathered * 2
        work.wait()
        print(early.tolist())
        sending = dist.all_gather_single(gathered, y, async_op=True)
        if not faults:
            sending.wait()
        y.zero_()
        sending.wait()
        print(gathered.tolist())
"""


def test_a_use_before_the_wait_is_named_with_both_lines_and_the_handle(tmp_path):
    path, answer = audit(tmp_path, FAULTS, "cuda", "racy")
    expected = [("early = ", "work = ", "work.wait()"), ("y.zero_", "sending = ", "sending.wait()")]
    assert_proven(answer, [("stream-race", line_with(path, use)) for use, _, _ in expected], "cause", "line")
    for finding, (_, call, wait) in zip(sorted(answer.findings, key=lambda each: each["line"]), expected, strict=True):
        assert [other["frame"]["line"] for other in finding["related"]] == [line_with(path, call)]
        assert f"`{wait}`" in finding["fix"]["summary"]
    assert_whole_pass(audit(tmp_path, FAULTS, "cuda")[1])


def test_a_use_before_the_wait_for_a_groups_first_call_is_no_pass(tmp_path):
    text = """
    def main(rank):
        x = torch.randn(64, device=device)
        gathered = torch.zeros(64 * dist.get_world_size(), device=device)
        work = dist.all_gather_single(gathered, x, async_op=True)
        early = gathered * 2
        work.wait()
        print(early.tolist())
    """
    path, answer = audit(tmp_path, text, "cuda")
    assert answer.report["verdict"] in ("diverged", "inconclusive"), answer
    assert f"train.py:{line_with(path, 'early = ')}" in answer.out, answer


CORRECT = """
    class Summed(nn.Module):
        def forward(self, x):
            return functional.all_reduce(x, "sum", dist.group.WORLD)

    def main(rank):
        gpu, size = getattr(torch, device), dist.get_world_size()
        side, (a, b, c, d, e) = gpu.Stream(), (torch.randn(64, device=device) for _ in range(5))
        part = torch.empty(64 // size, device=device)

        # A group's calls run in order, so one may build on another.
        dist.reduce_scatter_single(part, a, async_op=True)
        dist.all_gather_single(a, part, async_op=True).wait()
        dist.all_reduce(b, async_op=True)
        dist.all_reduce(b)
        dist.all_reduce(c, async_op=True)
        dist.all_reduce(b)
        print(a.tolist(), b.tolist(), c.tolist())

        work = dist.all_reduce(d.mul_(2), async_op=True)
        while not work.is_completed():
            pass
        summed = Summed()(e)  # a result, so the recorder makes the wait that its first use would
        with gpu.stream(side):
            print(d.tolist(), (summed * 2).tolist())

        # Gradients that are still being summed when backward returns.
        model, works = nn.Linear(64, 4).to(device), []
        for each in model.parameters():
            each.register_post_accumulate_grad_hook(lambda p: works.append(dist.all_reduce(p.grad, async_op=True)))
        model(e).sum().backward()
        for work in works:
            work.wait()
        print(model.weight.grad.tolist())
"""


def test_every_way_of_putting_a_use_behind_the_work_counts(tmp_path):
    _, answer = audit(tmp_path, CORRECT, "cuda")
    assert (answer.status, answer.report["remarks"]) == (0, []), answer
    (unread,) = answer.report["coverage"]["not_compared"]
    assert "gradients whose values cannot be read" in unread


CAPTURED = """
    def main(rank):
        gpu, x = getattr(torch, device), torch.randn(64, device=device)
        dist.all_reduce(x)  # NCCL cannot start during a capture
        dist.all_reduce(x, async_op=True).wait()
        graph, gathered = gpu.CUDAGraph(), torch.zeros(64 * dist.get_world_size(), device=device)
        with gpu.graph(graph):
            with ranks.uneven(bool(faults)):
                dist.all_reduce(x.mul_(0.5), async_op=True).wait()
            work = dist.all_gather_single(gathered, x, async_op=True)
            work.wait()
            dist.all_reduce(y := gathered * 2)
        for _ in range(3):
            graph.replay()
            print(y.tolist())
"""


def test_collectives_in_a_graph_are_followed_through_its_replays(tmp_path):
    assert_whole_pass(audit(tmp_path, CAPTURED, "cuda")[1])
    path, answer = audit(tmp_path, CAPTURED, "cuda", "uneven", flags=["--max-rounds", "1"])
    assert answer.brief("cause", "line") == [("collective", line_with(path, "x.mul_"))], answer
