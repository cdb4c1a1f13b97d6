"""What a full answer of `--vary` costs, beside one plain pass of both sides. Linux only.

python benchmarks/variants.py [NAME...]

Start-up is left out: it is what the plain script takes to import torch and build the model.
"""

import re
import sys
import tempfile
from pathlib import Path

from commands import DETAUDIT, cost

MODEL = """
import time, nets, torch
def get_model():
    return {model}
def get_inputs():
    return {inputs}
def padded(left):
    mask = torch.arange(128) < torch.tensor([[128], [120], [96], [64]])
    return [torch.randint(50257, (4, 128)), (mask.flip(1) if left else mask).long()]
def batch(model, inputs):
    with torch.no_grad():
        whole = model(*inputs)
        for row in range(len(whole)):
            model(*(x[row : row + 1, inputs[1][row].bool() if inputs[1:] else slice(None)] for x in inputs))
def flags(model, inputs):
    for enabled in (True, False):
        torch.backends.mkldnn.enabled = enabled
        model.zero_grad()
        model(*(x.requires_grad_(x.is_floating_point()) for x in inputs)).square().mean().backward()
if __name__ == "__main__":
    model, inputs = get_model(), get_inputs()
    started = time.perf_counter()
    {sides}(model, inputs)
    print("pass", time.perf_counter() - started)
"""
IMAGES = "[torch.randn(8, 3, 224, 224)]"
# The model, its inputs, the change, and the exit status under `--allow rounding`.
CASES = {
    "resnet18": ("nets.resnet18()[0].eval()", IMAGES, "batch", 0),
    "resnet18-training-mode": ("nets.resnet18()[0]", IMAGES, "batch", 1),
    "resnet18-backward": ("nets.resnet18()[0].eval()", IMAGES, "flags.mkldnn_enabled=false", 0),
    "gpt2": ("nets.GPT2()", "padded(left=False)", "batch", 0),
    "gpt2-left-padding": ("nets.GPT2()", "padded(left=True)", "batch", 1),
}


def main(names):
    for name in names or CASES:
        model, inputs, change, status = CASES[name]
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            (folder / "net.py").write_text(MODEL.format(model=model, inputs=inputs, sides=change.partition(".")[0]))
            plain = cost(folder, sys.executable, "net.py")
            one_pass = float(re.search(r"pass (\S+)", (folder / "log").read_text())[1])
            flags = "--device", "cpu", "--quiet", "--vary", change, "--allow", "rounding"
            audit = cost(folder, *DETAUDIT, "run", "net.py", *flags, status=status)
            answer = (folder / "log").read_text().partition("\n")[0].partition(" (1 ")[0]
        times = (audit.seconds - (plain.seconds - one_pass)) / one_pass
        print(f"{name}: a pass of both sides takes {one_pass:.2f} s and {plain.mib:,.0f} MiB")
        print(
            f"  the answer takes {times:.1f} times as long, and {audit.mib / plain.mib:.2f} times the memory: {answer}"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
