"""Audits under a torch that lacks some of its private names."""

import os

import planted
import pytest
import torch
from device_programs import plain
from support import HELPERS, ROOT, brief, detaudit, script, write
from torch import nn

from detaudit import run

X = torch.ones(8, 4)
PROGRAM = "print(nn.Linear(4, 4)(torch.ones(4)).sum().item())"


def without(folder, *names):
    """The variables under which every audited process has such a torch from its start."""
    (site := folder / "site").mkdir()
    lines = ["import sys", "if sys.orig_argv[1:3] != ['-m', 'detaudit']:", "    import torch"]
    (site / "sitecustomize.py").write_text("\n".join([*lines, *(f"    del {name}" for name in names)]))
    return {"PYTHONPATH": os.pathsep.join(map(str, (site, HELPERS, ROOT)))}


@pytest.mark.parametrize("command", ["run", "script", "record"])
@pytest.mark.long
def test_no_run_is_recorded_without_the_names_that_recording_needs(tmp_path, command):
    names = "torch._C._storage_id", "torch._guards._TLS", "torch.utils._python_dispatch.TorchDispatchMode"
    words = {"run": ["--input", "4"], "script": [], "record": ["-o", "saved"]}[command]
    path = write(tmp_path, f"model = nn.Linear(4, 4)\n{PROGRAM}")
    answer = detaudit(tmp_path, command, *words, path, **without(tmp_path, *names))
    message = answer.report["failure"]["message"] if answer.report else answer.err
    assert answer.status == 3 and all(f"`{name}`" in message for name in names), answer
    assert "itself failed" not in answer.out + answer.err


@pytest.mark.long
def test_a_program_that_catches_the_error_does_not_pass(tmp_path):
    program = f"""
        {PROGRAM}
        try:
            list(torch.utils.data.DataLoader(range(2)))
        except Exception:
            pass
    """
    _, answer = script(tmp_path, program, **without(tmp_path, "torch.utils.data._utils.worker._worker_loop"))
    assert answer.status == 3 and "`torch.utils.data._utils.worker._worker_loop`" in answer.out, answer


def loads(x):
    return nn.Linear(4, 4)(next(iter(torch.utils.data.DataLoader(x))))


NEEDED = {
    "torch._C._storage_id": None,
    "torch.utils.data._utils.worker._worker_loop": (loads, {}),
    "torch._C._get_sdp_priority_order": (nn.Linear(4, 4), {"forecast": "cuda"}),
    "torch._C._is_fwd_grad_enabled": (nn.Linear(4, 4), {"vary": "batch"}),
    "torch._prims_common.clone_preserve_strides": (lambda x: torch.compile(torch.sin, backend="eager")(x), {}),
}
SPARE = (
    "torch.autograd.function._SingleLevelFunction",
    "torch._C._distributed_c10d._resolve_process_group",
    "torch.nn._reduction.legacy_get_string",
)


@pytest.mark.parametrize("name", NEEDED)
def test_an_audit_that_needs_a_missing_name_is_inconclusive(name, monkeypatch):
    target, options = NEEDED[name] or (nn.Linear(4, 4), {})
    assert run(target, X, **options, allow=["rounding"]).verdict.exit_status == 0
    monkeypatch.delattr(name)
    report = run(target, X, **options, allow=["rounding"])
    assert report.verdict == "inconclusive" and f"lacks `{name}`" in report.failure.message


@pytest.mark.parametrize("name", [*SPARE, *list(NEEDED)[1:4]])
def test_an_audit_that_can_do_without_names_it_and_still_tells_a_fault(name, monkeypatch, racy_kernels):
    assert not any(name in remark for remark in run(nn.Linear(4, 4), X).remarks)
    monkeypatch.delattr(name)
    clean = run(nn.Linear(4, 4), X)
    assert clean.verdict == "identical" and any(f"`{name}`" in remark for remark in clean.remarks)
    faulty = run(nn.Sequential(nn.Linear(4, 32), planted.BackwardKernel()), X)
    assert brief(faulty, "cause", "module", "phase") == [("kernel", "1", "backward")] and faulty.explained


@pytest.mark.gpu
def test_an_older_torch_is_mentioned_only_if_several_threads_go_backward_on_a_device(tmp_path):
    program = """
        import detaudit.features, threading
        detaudit.features.SAFE_LEADERS.names["torch._C"] = "_gone"  # a newer torch needs the true name itself
        def backward():
            torch.ones(2).cuda().requires_grad_().sin().sum().backward()
        def step(threads):
            backward()
            for thread in [threading.Thread(target=backward) for _ in range(threads)]:
                thread.start()
                thread.join()
            return torch.ones(2)
        for threads in (0, 1):
            report = detaudit.run(step, threads, runs=2)
            print(report.verdict, any("_gone" in remark for remark in report.remarks))
    """
    assert plain(write(tmp_path, program)) == "identical False\nidentical True\n"
