"""Functions that are compiled with `backend="cudagraphs"`, whose graphs own a pool of memory and reuse it."""

import pytest
from device_programs import audit, program
from support import detaudit, line_with

pytestmark = pytest.mark.gpu

# Each model's gradients are left over while the other trains, and by then their memory has been taken back.
TWO_MODELS = """
    class Net(nn.Linear):
        def forward(self, x):
            x = super().forward(x).tanh()
            if "racy" in sys.argv:
                x = x.index_add(0, ids, terms)
            return x.sin()

    ids, terms = torch.randint(4, (4096,), device=device), torch.randn(4096, 8, device=device)
    models = [Net(8, 8).cuda() for _ in range(2)]
    pairs = [(torch.compile(m, backend="cudagraphs"), torch.optim.SGD(m.parameters(), 0.1)) for m in models]
    for step in range(3):
        for model, optimizer in pairs:
            optimizer.zero_grad()
            loss = model(torch.randn(4, 8, device=device) + ("odd" in sys.argv and step == 2)).square().mean()
            loss.backward()
            optimizer.step()
    print(loss.item())
"""


def test_a_clean_program_passes(tmp_path):
    answer = audit(program(tmp_path, TWO_MODELS), dynamo=True)
    assert answer.status == 0 and "without its CUDA graphs" in answer.report["remarks"][0], answer


def test_a_racy_kernel_in_such_a_graph_is_named_at_its_line(tmp_path):
    path = program(tmp_path, TWO_MODELS)
    answer = audit(path, "racy", dynamo=True)
    assert answer.brief("cause", "op", "line") == [("kernel", "aten.index_add", line_with(path, "index_add"))], answer
    assert answer.report["explained"]


def test_gradients_whose_memory_was_taken_back_are_passed_over_and_the_rest_is_compared(tmp_path):
    path = program(tmp_path, TWO_MODELS)
    for name in ("first", "second", "odd"):
        answer = detaudit(tmp_path, "record", "-o", name, "--depth", "steps", path, name, preloaded=True, dynamo=True)
        assert answer.status == 0, answer
    same, other = (detaudit(tmp_path, "diff", "first", name) for name in ("second", "odd"))
    assert (same.status, same.report["coverage"]["not_compared"]) == (0, []), same
    assert (other.status, other.report["first_step"]) == (1, 4), other
