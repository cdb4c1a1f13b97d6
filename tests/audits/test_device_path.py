"""The accelerator path, on a device written in Python: backward has its own thread, and syncs are counted."""

import json
import subprocess
import sys

import pytest
from support import environment, write

pytestmark = pytest.mark.needs("accelerator")

PROGRAM = """
    import json, tempfile, threading
    import accelerator, detaudit
    from detaudit.trace.plan import Depth, Plan, Run
    from detaudit.workloads.child.worker import record
    device = accelerator.install()
    planted.keep_racy_kernels()
    torch.manual_seed(0)
    x = torch.randn(16, 32).to(device)
    facts = {}

    def audit(name, *layers, **options):
        report = detaudit.run(nn.Sequential(*layers), x, runs=2, **options)
        findings = sorted([f.module, f.phase, f.cause, f.line] for f in report.findings)
        rows = [[row.module, row.phase] for row in report.layers if row.status == "origin"]
        facts[name] = [report.verdict, findings, rows, report.explained, report.environment["device"]]

    def linear():
        return nn.Linear(32, 32).to(device)

    audit("clean", linear(), nn.Dropout(), nn.ReLU(inplace=True), linear(), depth="ops")
    audit("clean steps", linear(), nn.Dropout(), linear(), depth="steps", loop="train", steps=6)
    audit("zoomed", linear(), planted.BackwardKernel(), linear(), depth="steps")
    audit("backward", linear(), planted.BackwardKernel(), linear())
    audit("two devices", linear(), planted.Call(torch.Tensor.cpu), planted.BackwardKernel(), nn.Linear(32, 4))
    audit("generator", linear(), planted.Call(lambda x: (torch.seed(), x + torch.rand_like(x))[1]))
    facts["threads"] = len(accelerator.counts.threads)

    for depth in Depth:
        for steps in (1, 6):
            model = nn.Sequential(linear(), nn.Tanh(), linear())
            def work(recorder):
                recorder.watch(model, (), {})
                for _ in range(steps):
                    model(x).square().mean().backward()
            before = accelerator.counts.syncs
            with tempfile.TemporaryDirectory() as folder:
                record(Run(plan=Plan(depth=depth), folder=folder, store=folder), work)
            facts[f"syncs {depth} {steps}"] = accelerator.counts.syncs - before
    print(json.dumps(facts))
"""


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("device")
    variables = environment(folder, CUDA_VISIBLE_DEVICES="")
    done = subprocess.run([sys.executable, write(folder, PROGRAM)], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", ["clean", "clean steps"])
def test_a_clean_model_passes_on_the_device(facts, name):
    assert facts[name] == ["identical", [], [], False, "toy:0"]


@pytest.mark.parametrize(("name", "module"), [("backward", "1"), ("zoomed", "1"), ("two devices", "2")])
def test_a_backward_fault_keeps_its_module_and_line_on_the_device_thread(facts, name, module):
    import planted
    from support import line_with

    line = line_with(planted.BackwardKernel, "hardshrink")
    assert facts[name][:4] == ["diverged", [[module, "backward", "kernel", line]], [[module, "backward"]], True]
    assert facts["threads"] > 1


def test_the_devices_own_generator_is_followed(facts):
    assert [finding[:3] for finding in facts["generator"][1]] == [["1", "forward", "random-state"]]
    assert facts["generator"][3]


@pytest.mark.parametrize("depth", ["steps", "layers", "ops"])
def test_synchronisations_do_not_grow_with_the_ops(facts, depth):
    assert 1 <= facts[f"syncs {depth} 6"] == facts[f"syncs {depth} 1"] <= 3
