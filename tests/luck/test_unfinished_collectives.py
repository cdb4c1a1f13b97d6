"""A result is hashed only once the collective that fills it has been waited for, at any depth."""

import pytest
from rank_programs import audit
from support import line_with

# The ranks take turns, so that the sum is still to come when rank 0 ends its backward pass. What the gradient holds
# until then differs from run to run, as it would by timing.
LATE_SUM = """
    def main(rank):
        model, works, other = nn.Linear(16, 16, bias=False), [], dist.new_group()
        part = torch.rand(16, 16)

        def average(parameter):
            work = dist.all_reduce(parameter.grad, async_op=True)
            works.append(work.get_future().then(lambda done: done.value()[0].div_(2)) if "future" in faults else work)

        model.weight.register_post_accumulate_grad_hook(average)
        shift = torch.tensor(float(int.from_bytes(os.urandom(2), "big")))
        dist.broadcast(shift, 0)
        shift = shift if rank == 0 or "faulty" in faults else -shift
        model.weight.register_hook(lambda gradient: torch.ones(16, 16) + shift)
        if rank == 1:
            dist.barrier(other)
        model(part).sum().backward()
        if rank == 0:  # its gradient has been recorded by now
            dist.barrier(other)
        works[0].wait()
"""


@pytest.mark.long
@pytest.mark.parametrize(("depth", "how"), [("steps", "handle"), ("layers", "future"), ("ops", "future")])
def test_a_gradient_counts_as_it_is_after_the_wait(tmp_path, depth, how):
    flags = ["--depth", depth, "--quick"]
    clean = audit(tmp_path, LATE_SUM, "cpu", how, flags=flags)[1]
    assert clean.status == 0, clean
    faulty = audit(tmp_path, LATE_SUM, "cpu", how, "faulty", flags=flags)[1]
    assert faulty.status == 1 and [each["role"] for each in faulty.report["results"]] == ["gradient"], faulty


# Rank 1 joins the sum only after rank 0 has used it, so every run reads the same unfinished values.
EARLY_USE = """
    def main(rank):
        x, other = torch.ones(8), dist.new_group()
        if rank == 1 and "early" in faults:
            dist.recv(torch.zeros(1), 0, group=other)
        summing = dist.all_reduce(x, async_op=True)
        if "barrier" in faults:
            dist.barrier()
        elif rank == 1 or "early" not in faults:
            summing.wait()
        doubled = x * 2
        if rank == 0 and "early" in faults:
            dist.send(torch.zeros(1), 1, group=other)
        summing.wait()
        print(doubled.tolist())
"""


@pytest.mark.long
def test_a_use_before_the_wait_on_gloo_is_no_pass_though_the_runs_agree(tmp_path):
    path, answer = audit(tmp_path, EARLY_USE, "cpu", "early")
    assert answer.status == 3, answer
    message = answer.report["failure"]["message"]
    assert f"`mul` at train.py:{line_with(path, 'doubled =')}" in message and "`summing.wait()`" in message
    for way in ("wait", "barrier"):
        assert (clean := audit(tmp_path, EARLY_USE, "cpu", way)[1]).status == 0, clean


def test_a_group_that_is_written_in_python_can_leave_a_method_to_torch(tmp_path):
    text = """
    class Own(dist.ProcessGroup):
        pass

    def main(rank):
        try:
            Own(rank, 2).allreduce([torch.ones(2)])
        except RuntimeError as error:
            print("it has no backend")
            assert "recursion" not in str(error)
    """
    assert (answer := audit(tmp_path, text, "cpu")[1]).status == 0, answer
