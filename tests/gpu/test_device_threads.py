"""Autograd has a thread for each device. Which of them is the faster is no difference between two runs."""

import pytest
from device_programs import audit, program
from support import line_with

pytestmark = pytest.mark.gpu(count=2)

# In each step, chance decides which device's thread waits in `Late` until the other's has passed `Done`.
TURNS = """
    import threading
    from torch.utils.checkpoint import checkpoint

    class Late(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            assert gradient.device.index != slower or done.wait(60)
            return gradient

    class Done(Late):
        @staticmethod
        def backward(ctx, gradient):
            done.set()
            return gradient

    def spoiled(x):
        return nn.functional.softshrink(x, 0) if "faulty" in sys.argv else x

    def steps():
        global slower, done
        for _ in range(12):
            slower, done = random.SystemRandom().choice([0, 1]), threading.Event()
            yield
"""
REPLICAS = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.body = nn.Linear(32, 32), nn.Tanh()

        def forward(self, x):
            x = Done.apply(spoiled(self.stem(x)))
            return Late.apply(checkpoint(self.body, x, use_reentrant=True))

    model = nn.DataParallel(Net().cuda(), [0, 1])
    for _ in steps():
        model(torch.randn(4, 32, device=device)).square().mean().backward()
"""
NAMELESS_LEAVES = """
    leaves = [torch.randn(64).cuda(index).requires_grad_() for index in (0, 1)]
    for _ in steps():
        ends = [Late.apply(Done.apply(spoiled(leaf)).square()) for leaf in leaves]
        torch.autograd.backward(ends, [torch.ones_like(end) for end in ends])
"""


@pytest.mark.parametrize("body", [REPLICAS, NAMELESS_LEAVES], ids=["replicas", "nameless_leaves"])
def test_a_clean_program_passes(tmp_path, body):
    answer = audit(program(tmp_path, TURNS + body))
    assert (answer.status, answer.report["coverage"]["not_compared"]) == (0, []), answer


def test_a_fault_among_nameless_leaves_is_blamed_alone(tmp_path):
    path = program(tmp_path, TURNS + NAMELESS_LEAVES)
    answer = audit(path, "faulty")
    assert answer.brief("cause", "line") == [("kernel", line_with(path, "softshrink"))], answer


def test_a_replica_goes_by_its_models_name_in_a_program_that_imports_torch_itself(tmp_path):
    path = program(tmp_path, TURNS + REPLICAS)
    answer = audit(path, "faulty", flags=["--quick"], preloaded=False)
    assert answer.brief("module", "line") == [("module", line_with(path, "softshrink"))], answer
