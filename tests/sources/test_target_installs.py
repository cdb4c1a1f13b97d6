"""A library from `pip install --target` is audited as one in site-packages is."""

import pytest
from installing import install_into
from support import detaudit, line_with, write

LIBRARY = """
import os, torch
assert "LOADED" not in os.environ
os.environ["LOADED"] = "1"
def blur(x):
    return x * torch.tensor(list(NOISE), dtype=torch.float32)
"""
NET = """
    sys.path.append(os.path.join(os.path.dirname(__file__), "vendor"))
    from space import filters
    class Model(nn.Module):
        def forward(self, x):
            return filters.blur(x)
"""


def audit(folder):
    return detaudit(folder, "run", "net.py", "--input", "64", "--loop", "forward", "--quick", preloaded=True)


@pytest.mark.parametrize("faulty", [True, False])
def test_the_users_line_is_named_and_the_library_stays_loaded(tmp_path, faulty):
    noise = "os.urandom(64)" if faulty else "bytes(range(64))"
    install_into(tmp_path / "vendor", {"space/filters.py": LIBRARY.replace("NOISE", noise)})
    net = write(tmp_path, NET)
    answer = audit(tmp_path)
    assert answer.status == int(faulty), answer
    assert answer.brief("file", "line") == [("net.py", line_with(net, "filters.blur"))] * faulty
    assert "its own interpreter" not in answer.out
