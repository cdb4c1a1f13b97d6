"""How many launches an audit of a program takes, and how many plain runs it lasts. Linux only.

python benchmarks/launches.py [origins] [long_job] [sources] [zoo] [WORD ...]

`zoo` needs the zoo's libraries, and runs only when named. Other words choose among the rows.
"""

import itertools
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from commands import DETAUDIT, cost

ROOT = Path(__file__).parents[1]
SMALL_JOB = """
import os, random, uuid, numpy as np, torch
from torch import nn
with open(os.environ["LAUNCHES"], "a") as launches:
    launches.write("x")
@torch.library.custom_op("bench::varies", mutates_args=())
def varies(x: torch.Tensor) -> torch.Tensor:
    return x * (1 + int.from_bytes(os.urandom(2), "big") * 2.0**-23)
varies.register_autograd(lambda ctx, gradient: gradient)
torch.manual_seed(0)
{before}
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 32), nn.Linear(32, 4)
    def forward(self, x):
        x = self.first(x)
        {inside}
        return self.last(x)
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in torch.randn(5, 16, 8):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
print(loss.item())
"""
# Each fault has a line before the model, and a line inside it.
KERNEL = ("", "x = varies(x)")
NUMPY = ("", "x = x + torch.from_numpy(np.random.default_rng().normal(size=32)).float()")
RANDOM = ("", "x = x * random.uniform(0.5, 1.5)")
SET = ("order = [len(word) for word in {'a' * n for n in range(1, 33)}]", "x = x + torch.tensor(order) / 32")
UUID = ("salt = uuid.uuid4().int % 9973 / 9973", "x = x * torch.tensor(salt)")
PID = ("pid = os.getpid() / 1e4", "x = x + torch.tensor(pid)")
ORIGINS = {
    "none": ([], []),
    "a kernel": ([KERNEL], []),
    "two generators and two kernels": ([NUMPY, KERNEL, RANDOM, KERNEL], []),
    "a set and a uuid4": ([SET, UUID], []),
    "a set, a uuid4 and a process id": ([SET, UUID, PID], []),
    "a set, with --fix": ([SET], ["--fix"]),
}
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
COUNTING = 'with open(os.environ["LAUNCHES"], "a") as launches:\n    launches.write("x")\n'
# An audit would put a file on a disk back.
LAUNCHES = Path(f"/proc/{os.getpid()}/fd/{os.memfd_create('launches')}")
WORDS = [word for word in sys.argv[1:] if word not in ("origins", "long_job", "sources", "zoo")]


def row(name, folder, command, flags=(), status=1, between=lambda: None):
    """Time an audit between two plain runs. `between` puts the folder back after a plain run."""
    if not all(word in name for word in WORDS):
        return
    program = [sys.executable, *command] if command[0].endswith(".py") else command
    before = cost(folder, *program)
    between()
    LAUNCHES.write_text("")
    audit = cost(folder, *DETAUDIT, "script", *flags, "--", *command, status=status)
    log = (folder / "log").read_text()
    launches = LAUNCHES.stat().st_size or _launches_in(log)
    assert status == 0 or "--quick" in flags or "runs are identical" in log, log
    plain = (before.seconds + cost(folder, *program).seconds) / 2
    print(
        f"{name}: {launches} launches, {audit.seconds / plain:.1f} times a run of {plain:.1f} s, "
        f"{audit.mib / before.mib:.1f} times its memory",
        flush=True,
    )


def _launches_in(log):
    """Count the launches of a program that does not count its own. A long run is announced several times."""
    return len(list(itertools.groupby(re.findall(r"^(.*: run \d+)/", log, re.MULTILINE))))


def origins(folder):
    for name, (faults, flags) in ORIGINS.items():
        before = "\n".join(line for line, _ in faults)
        inside = "\n        ".join(line for _, line in faults)
        (folder / "job.py").write_text(SMALL_JOB.format(before=before, inside=inside))
        row(f"origins: {name}", folder, ["job.py"], flags, status=int(bool(faults)))


def long_job(folder):
    shutil.copy(Path(__file__).with_name("training.py"), folder)
    baseline = ["--baseline", "known.json"]
    row("late fault, to the proof", folder, ["training.py"], [*baseline, "--update-baseline"], status=0)
    row("late fault, --quick", folder, ["training.py"], ["--quick"])
    row("late fault, accepted by a baseline", folder, ["training.py"], baseline, status=0)
    row("no late fault", folder, ["training.py", "clean"], status=0)


def sources(folder):
    for name, code in BEFORE_THE_ENTRY.items():
        # An id that is only printed would be a label, so the value goes through a model.
        entry = "print(torch.nn.Identity()(torch.tensor(float(salt))).item())"
        text = f"import os, uuid, numpy as np, torch\n{COUNTING}{code}\n{entry}\n"
        (folder / "job.py").write_text(text)
        row(f"{name} before the entry", folder, ["job.py"])


def zoo(folder):
    sys.path += [str(ROOT / "zoo"), str(ROOT / "tests" / "helpers")]
    import whole_jobs

    for job in whole_jobs.JOBS:
        if not job.seed:
            continue
        scratch = folder / job.name
        scratch.mkdir()
        os.environ.update(whole_jobs.environment(scratch))

        def lay_out(job=job, scratch=scratch):
            shutil.rmtree(scratch / "work", ignore_errors=True)
            job.lay_out(scratch, seeded=False)

        lay_out()
        row(f"{job.name} with one seed taken out", scratch / "work", list(job.command), between=lay_out)


if __name__ == "__main__":
    os.environ["LAUNCHES"] = str(LAUNCHES)
    parts = {part.__name__: part for part in (origins, long_job, sources, zoo)}
    for chosen in [word for word in sys.argv[1:] if word in parts] or list(parts)[:-1]:
        with tempfile.TemporaryDirectory() as scratch:
            parts[chosen](Path(scratch))
