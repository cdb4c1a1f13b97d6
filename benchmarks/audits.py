"""What a whole audit costs, from command to answer, beside a plain script. Linux only.

python benchmarks/audits.py [answer] [long_job] [scaling] [recording] [startup] [sources] [files] [gpt2]

`gpt2` needs transformers, and runs only when named.
"""

import os
import re
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from commands import DETAUDIT, cost

FAULT = """
@torch.library.custom_op("bench::varies", mutates_args=())
def varies(x: torch.Tensor) -> torch.Tensor:
    return x * (1 + int.from_bytes(os.urandom(2), "big") * 2.0**-23)
varies.register_autograd(lambda ctx, gradient: gradient)
"""
MODEL = """
import os, sys, nets, torch
from torch import nn
{fault}
def build():
    {build}
def get_model():
    global x
    model, x = build()
    {plant}
    return model
def get_inputs():
    return [x]
if __name__ == "__main__":
    torch.manual_seed(0)
    model = get_model()
    for _ in range(int(sys.argv[1])):
        model.zero_grad()
        output = model(x.requires_grad_(x.is_floating_point()))
        getattr(output, "logits", output).square().mean().backward()
"""
SMALL_IMAGES = """
import nets, torch
model, _ = nets.resnet18()
optimizer = torch.optim.SGD(model.parameters())
for _ in range(100):
    optimizer.zero_grad()
    model(torch.randn(2, 3, 32, 32)).square().mean().backward()
    optimizer.step()
"""
# Each ends with a number that varies, which then enters torch.
BEFORE_THE_ENTRY = {
    "nothing": "salt = uuid.uuid4().int % 9973",
    "1 GiB of arrays": """
data = np.concatenate([np.full((64, 1024, 512), shard, np.float32) for shard in range(8)])
sums = [float(block.sum()) for block in data]
salt = uuid.uuid4().int % 9973 + data[7].mean()
""",
    "a million turns of a loop": """
def feature(turn):
    return turn * 31 % 17
rows = []
for turn in range(1_000_000):
    rows.append(feature(turn) + 0.5)
salt = uuid.uuid4().int % 9973 + rows[-1]
""",
    "a million calls of the source": """
salt = 0
for turn in range(1_000_000):
    salt += os.urandom(1)[0] % 3
""",
}


def model_file(folder, name, build, faulty_layer=None):
    plant = f"model.get_submodule({faulty_layer!r}).register_forward_hook(lambda m, i, o: varies(o))"
    text = MODEL.format(build=build, fault=FAULT if faulty_layer else "", plant=plant if faulty_layer else "")
    (folder / name).write_text(text)
    return name


def audit(folder, file, *flags, status=0):
    return cost(folder, *DETAUDIT, "run", file, "--device", "cpu", *flags, status=status)


def answer(folder):
    clean = model_file(folder, "clean.py", "return nets.resnet18()")
    faulty = model_file(folder, "faulty.py", "return nets.resnet18()", "8.path.1")
    turns = [
        (cost(folder, sys.executable, clean, 5), audit(folder, clean), audit(folder, faulty, status=1))
        for _ in range(3)
    ]
    plain = statistics.median(turn[0].seconds for turn in turns)
    print(f"ResNet-18, plain script of 5 steps: {plain:.1f} s, {turns[0][0].mib:.0f} MiB")
    for index, name in ((1, "clean audit"), (2, "audit with one origin")):
        seconds, memory = (statistics.median(turn[index][i] / turn[0][i] for turn in turns) for i in (0, 1))
        print(f"  {name}: {seconds:.2f} times the time, {memory:.2f} times the memory")


def long_job(folder):
    """Each audit is timed between two plain runs."""
    program = shutil.copy(Path(__file__).with_name("training.py"), folder)
    launches = Path(f"/proc/{os.getpid()}/fd/{os.memfd_create('launches')}")  # a file on a disk would be put back
    os.environ["LAUNCHES"] = str(launches)
    audits = {
        "late fault, to the proof": (["--baseline", "known.json", "--update-baseline", program], 0),
        "late fault, --quick": (["--quick", program], 1),
        "late fault, accepted by a baseline": (["--baseline", "known.json", program], 0),
        "clean, three runs": ([program, "clean"], 0),
    }
    plain = cost(folder, sys.executable, program).seconds
    for name, (words, status) in audits.items():
        launches.write_text("")
        audited, count = cost(folder, *DETAUDIT, "script", *words, status=status), launches.stat().st_size
        before, plain = plain, cost(folder, sys.executable, program).seconds
        print(f"{name}: {count} launches, {2 * audited.seconds / (before + plain):.1f} times a run of {plain:.1f} s")


def scaling(folder):
    """Start-up is the same at any size, so time is linear if each unit added costs about the same."""
    for name, sizes in (("runs", (5, 25, 50)), ("steps", (10, 50, 100)), ("layers", (200, 1000, 2000))):
        costs = []
        for size in sizes:
            given = {"runs": 5, "steps": 10, "layers": 200, name: size}
            build = f"return nn.Sequential(*(nn.LayerNorm(64) for _ in range({given['layers']}))), torch.randn(32, 64)"
            file = model_file(folder, "deep.py", build)
            costs.append(audit(folder, file, "--runs", given["runs"], "--steps", given["steps"]))
        slopes = [(costs[i + 1].seconds - costs[i].seconds) / (sizes[i + 1] - sizes[i]) * 1000 for i in (0, 1)]
        shown = ", ".join(
            f"{size}: {each.seconds:.1f} s {each.mib:.0f} MiB" for size, each in zip(sizes, costs, strict=True)
        )
        print(f"{name} {shown}; each one added costs {slopes[0]:.1f} ms, then {slopes[1]:.1f} ms")


def recording(folder):
    file = model_file(folder, "small.py", "return nets.transformer()")
    for depth, steps in (("ops", 150), ("ops", 1500), ("steps", 1500), ("steps", 15000)):
        flags = "--depth", depth, "--overwrite"
        recorded = max(cost(folder, *DETAUDIT, "record", *flags, "-o", f"{steps}{name}", file, steps) for name in "ab")
        compared = cost(folder, *DETAUDIT, "diff", f"{steps}a", f"{steps}b")
        size = sum(path.stat().st_size for path in (folder / f"{steps}a").iterdir()) / 2**20
        print(
            f"small transformer, {steps} steps at the depth of {depth}: "
            f"record {recorded.seconds:.1f} s {recorded.mib:.0f} MiB, "
            f"diff {compared.seconds:.1f} s {compared.mib:.0f} MiB, {size:.1f} MiB on disk"
        )
    (folder / "resnet.py").write_text(SMALL_IMAGES)
    cost(folder, *DETAUDIT, "record", "--depth", "steps", "-o", "resnet", "resnet.py")
    print(f"ResNet-18 at the depth of steps: {(folder / 'resnet/main.jsonl').stat().st_size / 100:.0f} bytes a step")


def startup(folder):
    (folder / "wrong.yaml").write_text("rnus: 3\n")
    for words, status in ((["--help"], 0), (["run", "--config", "wrong.yaml"], 2)):
        seconds = statistics.median(cost(folder, *DETAUDIT, *words, status=status).seconds for _ in range(9))
        print(f"detaudit {' '.join(words)}: {seconds:.2f} s")


def sources(folder):
    for name, code in BEFORE_THE_ENTRY.items():
        text = f"import os, uuid, numpy as np, torch\n{code}\nprint(torch.tensor(float(salt)).item())\n"
        (folder / "job.py").write_text(text)
        plain = cost(folder, sys.executable, "job.py")
        audited = cost(folder, *DETAUDIT, "script", "--runs", 2, "job.py", status=1)
        log = (folder / "log").read_text()
        launches = len(set(re.findall(r"^(.*: run \d+)/", log, re.MULTILINE)))
        assert "note: confirmed" in log and "for the same" in log, log
        print(
            f"{name} before the entry: plain {plain.seconds:.1f} s, {plain.mib:.0f} MiB; audit {launches} launches, "
            f"{audited.seconds / plain.seconds:.1f} times as long, {audited.mib / plain.mib:.1f} times the memory"
        )


WRITERS = {
    "nothing": "",
    "5,000 new files": "os.makedirs('out', exist_ok=True); [open(f'out/{n}', 'w').write('x') for n in range(5000)]",
    "5,000 appends": "[open('log', 'a').write('x') for _ in range(5000)]",
    "500 MB saved over": "torch.save(torch.zeros(125 * 10**6), 'best.pt')",
    "500 MB replaced by a rename": "torch.save(torch.zeros(125 * 10**6), 'new.pt'); os.replace('new.pt', 'best.pt')",
}


def files(folder):
    """The plain run comes first, and so leaves files for the audit to keep. It makes the new ones anew."""
    for name, line in WRITERS.items():
        (folder / "job.py").write_text(f"import os, torch\n{line}\nprint(torch.ones(1).item())")
        ratios = []
        for _ in range(3):
            plain = cost(folder, sys.executable, "job.py").seconds
            shutil.rmtree(folder / "out", ignore_errors=True)
            ratios.append(cost(folder, *DETAUDIT, "script", "job.py").seconds / plain)
        print(f"{name}: a clean audit takes {statistics.median(ratios):.1f} times a run of {plain:.1f} s")


def gpt2(folder):
    build = "import transformers as t; return t.GPT2LMHeadModel(t.GPT2Config()), torch.randint(50257, (1, 128))"
    file = model_file(folder, "gpt2.py", build, "transformer.h.6.mlp.c_fc")
    plain, audited = cost(folder, sys.executable, file, 1), audit(folder, file, status=1)
    print(f"GPT-2, 128 tokens: plain step {plain.mib:.0f} MiB, with a fault {audited.mib / plain.mib:.2f} times that")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (answer, long_job, scaling, recording, startup, sources, files, gpt2)}
    for chosen in sys.argv[1:] or list(parts)[:-1]:
        with tempfile.TemporaryDirectory() as scratch:
            parts[chosen](Path(scratch))
