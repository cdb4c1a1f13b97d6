"""What attention leaves unwritten is saved for its backward pass. `diff` has no search to show that harmless."""

import pytest
from support import detaudit, write

from detaudit.terms import GRAPH

# These ops have the names and the scratch memory of flash-attn's. Inductor generates nothing but their calls.
PROGRAM = """
    Tensor = torch.Tensor

    @torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=())
    def forward(q: Tensor) -> tuple[Tensor, Tensor]:
        return q * 2, torch.from_numpy(planted.noise(q.shape))

    @torch.library.custom_op("flash_attn::_flash_attn_backward", mutates_args=())
    def backward(dout: Tensor, softmax_lse: Tensor) -> Tensor:
        return planted.jittered(dout) if "racy" in sys.argv else dout * 1

    forward.register_fake(lambda q: (torch.empty_like(q), torch.empty_like(q)))
    backward.register_fake(lambda dout, softmax_lse: torch.empty_like(dout))

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q):
            out, sums = forward(q)
            ctx.save_for_backward(sums)
            return out

        @staticmethod
        def backward(ctx, dout):
            return backward(dout, *ctx.saved_tensors)

    def attend(q):
        return Attention.apply(q)

    q = torch.linspace(1, 2, 256, requires_grad=True)
    (torch.compile(attend) if "compiled" in sys.argv else attend)(q).square().sum().backward()
"""


@pytest.mark.long
@pytest.mark.parametrize(("way", "op"), [("eager", "flash_attn._flash_attn_backward"), ("compiled", GRAPH)])
def test_only_the_backward_pass_is_blamed_for_its_race(tmp_path, way, op):
    path = write(tmp_path, PROGRAM, "train.py")
    for name in ("first", "second", "racy"):
        answer = detaudit(tmp_path, "record", "-o", name, path, name, way, preloaded=True, dynamo=True)
        assert answer.status == 0, answer
    same, other = (detaudit(tmp_path, "diff", "first", name) for name in ("second", "racy"))
    assert same.status == 0 and not same.report["remarks"], same
    assert other.brief("op", "phase") == [(op, "backward")], other
