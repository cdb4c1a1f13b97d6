"""The programs that `audits.py` measures. Each is a template, in which `SIZE` stands for how much work it does."""

from typing import NamedTuple


class Job(NamedTuple):
    # This says what the size counts.
    unit: str
    # The large size is ten times this.
    small: int
    text: str


# A model's file can be audited with `run`. As a program it makes five plain passes, as many as that audit makes.
_MODEL = """
import nets, torch
from torch import nn

def get_model():
    {build}
    return model

def get_inputs():
    return [torch.randn({shape})]

def one_pass():
    torch.manual_seed(0)
    model = get_model()
    output = model(*get_inputs())
    output.square().mean().backward()
    return output

if __name__ == "__main__":
    for _ in range(5):
        one_pass()
"""
_DEEP = "model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)) for _ in range(SIZE // 2)))"
_FAULT = """
    model[len(model) // 2].register_forward_hook(lambda module, inputs, output: varies(output))"""
_VARIES = """
import os, torch

@torch.library.custom_op("bench::varies", mutates_args=())
def varies(x: torch.Tensor) -> torch.Tensor:
    return x * (1 + int.from_bytes(os.urandom(2), "big") * 2.0**-23)

varies.register_autograd(lambda ctx, gradient: gradient)
"""
# Each layer has 10 MB of weights.
_WIDE = "model = nn.Sequential(*(nn.Linear(1581, 1581) for _ in range(SIZE // 10)))"
_TRAINING = """
import nets, torch
torch.manual_seed(0)
model, _ = nets.transformer()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for step in range(SIZE):
    optimizer.zero_grad()
    loss = model(torch.randn(2, 16, 64)).square().mean()
    loss.backward()
    optimizer.step()
print(loss.item())
"""
_CHECKPOINT = """
import torch
torch.manual_seed(0)
model = torch.nn.ParameterList(torch.rand(2_500_000) for _ in range(SIZE // 10))
torch.save(model.state_dict(), "best.pt")
"""
# Each line has 100 bytes.
_PRINTING = """
import torch
for line in range(SIZE * 10_000):
    print(f"line {line:9} of the log, with a loss of {1 / (line + 1):.8f} and some more words to fill it up".ljust(99))
"""
_FILES = """
import os, torch
os.makedirs("out", exist_ok=True)
for number in range(SIZE):
    with open(f"out/{number}.txt", "w") as file:
        file.write(f"sample {number}")
"""
_APPENDS = """
import torch
for number in range(SIZE):
    with open("log.txt", "a") as file:
        file.write(f"step {number}\\n")
"""
_LOADER = """
import torch
torch.manual_seed(0)

class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return torch.full([3, 32, 32], float(index)) + torch.randn(3, 32, 32)

model = torch.nn.Conv2d(3, 8, 3)
for batch in torch.utils.data.DataLoader(Noisy(), batch_size=16, shuffle=True, num_workers=2):
    model.zero_grad()
    loss = model(batch).mean()
    loss.backward()
print(loss.item())
"""

IMPORT = Job("", 0, "import torch\nprint(torch.ones(1).item())\n")
DEEP = Job("layers", 100, _MODEL.format(build=_DEEP, shape="8, 64"))
FAULTY = Job("layers, one faulty", 100, _VARIES + _MODEL.format(build=_DEEP + _FAULT, shape="8, 64"))
WIDE = Job("MB of weights", 100, _MODEL.format(build=_WIDE, shape="2, 1581"))
RESNET = Job(
    "images through ResNet-18", 1, _MODEL.format(build="model, _ = nets.resnet18()", shape="SIZE, 3, 224, 224")
)
TRAINING = Job("training steps", 30, _TRAINING)
CHECKPOINT = Job("MB saved over", 100, _CHECKPOINT)
PRINTING = Job("MB printed", 10, _PRINTING)
FILES = Job("new files", 1000, _FILES)
APPENDS = Job("appends", 1000, _APPENDS)
LOADER = Job("samples from 2 workers", 1000, _LOADER)

# These files lie beside each job, and call it in other ways.
CALLERS = {
    "with_api.py": """
import detaudit, job
detaudit.assert_identical(job.get_model(), job.get_inputs())
""",
    "test_job.py": """
import job, pytest

@pytest.mark.detaudit
def test_one_pass():
    job.one_pass().sum().item()
""",
    "with_debug_mode.py": """
import runpy
from torch.utils._debug_mode import DebugMode
with DebugMode(record_nn_module=True, record_stack_trace=True), DebugMode.log_tensor_hashes(hash_inputs=True):
    runpy.run_path("job.py", run_name="__main__")
""",
}
