"""A training program with more steps than are recorded op by op, and the ways in which tests run it."""

import textwrap

from preload import lasting_file
from support import detaudit, write

STEPS = 40
FEW_EVENTS = 200
LATE = 30  # long after the first steps
ENTROPY = "int.from_bytes(os.urandom(3), 'big') / 2**24"
PROGRAM = """
with open(os.environ["LAUNCHES"], "a") as launches:
    launch = launches.tell()
    launches.write("x")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
from detaudit.record.pace import depths
{limit}
for _ in range(depths.FIRST_EVENTS):  # so that the first steps are as few as they can be
    torch.ones(1)
{optimizer}
{before}
for step in range({steps}):
    x = torch.randn(8, 4)
{each}
    model.zero_grad()
    loss = (model(x) - x).square().mean()
    loss.backward()
    {update}
{after}
"""
WITH_OPTIMIZER = {"optimizer": "optimizer = torch.optim.SGD(model.parameters(), 0.1)", "update": "optimizer.step()"}
BY_HAND = {"optimizer": "", "update": "for each in model.parameters(): each.data -= 0.1 * each.grad"}
CHECKSUM = "print([parameter.tolist() for parameter in model.parameters()])"


class Job:
    """`late` runs in each step from `LATE` on, and `each` in all.

    Unless the job is `full_size`, its first steps need only `FEW_EVENTS`, which spares each launch a third of its time.
    Updating `by_hand` spares a new interpreter the imports of an optimizer.
    """

    def __init__(self, folder, *, before="", late="", each="", after="", steps=STEPS, full_size=False, by_hand=False):
        limit = "" if full_size else f"depths.FIRST_EVENTS = {FEW_EVENTS}"
        lines = textwrap.dedent(each)
        if late:
            lines += f"\nif step >= {LATE}:\n{textwrap.indent(textwrap.dedent(late), '    ')}"
        parts = {"before": before, "after": after or CHECKSUM}
        parts = {name: textwrap.dedent(text) for name, text in parts.items()}
        parts |= BY_HAND if by_hand else WITH_OPTIMIZER
        self.folder, self._launches = folder, lasting_file()
        self.path = write(
            folder,
            PROGRAM.format(each=textwrap.indent(lines, "    "), steps=steps, limit=limit, **parts),
            "train.py",
        )
        self.variables = {"LAUNCHES": str(self._launches)}

    @property
    def launches(self):
        return self._launches.stat().st_size

    def forget_launches(self):
        self._launches.write_text("")

    def run(self, command, *flags, preloaded=True, **variables):
        self.forget_launches()
        words = (command, *flags, "train.py")
        return detaudit(self.folder, *words, preloaded=preloaded, dynamo=True, **self.variables, **variables)

    def audit(self, *flags, **settings):
        return self.run("script", *flags, **settings)
