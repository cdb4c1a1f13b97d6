"""A loader's workers are forked after the program has used CUDA, which refuses every call from them."""

import pytest
from support import line_with, script

pytestmark = pytest.mark.gpu

LOADER = """
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            row = torch.randn(4).numpy() + np.random.default_rng({seed}).random(4, np.float32)
            return torch.from_numpy(row)

    torch.manual_seed(0)
    {first_use}
    rows = torch.cat(list(torch.utils.data.DataLoader(Rows(), 2, num_workers=1)))
    print(nn.Linear(4, 4).cuda()(rows.cuda()).sum().item())
"""
# Pinning starts CUDA without `torch.cuda` knowing of it.
FIRST_USES = {"kernel": 'torch.ones(4, device="cuda")', "pinning": "torch.ones(4).pin_memory()"}


@pytest.mark.parametrize("first_use", FIRST_USES.values(), ids=list(FIRST_USES))
def test_a_worker_may_hand_a_tensor_to_numpy(tmp_path, first_use):
    _, answer = script(tmp_path, LOADER.format(seed=0, first_use=first_use), preloaded=True)
    assert answer.status == 0, answer


def test_a_fault_in_such_a_worker_is_found(tmp_path):
    path, answer = script(tmp_path, LOADER.format(seed=None, first_use=FIRST_USES["kernel"]), preloaded=True)
    assert answer.brief("cause", "line") == [("random-state", line_with(path, "default_rng"))], answer
