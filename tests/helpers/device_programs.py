"""Runs one program on the test accelerator, with work that lands early or late, and on CUDA."""

import subprocess
import sys

import pytest
from support import detaudit, environment, write

# `gpu` is `torch.cuda` or its stand-in.
PRELUDE = """
    import accelerator
    kind = os.environ["DEVICE"]
    device = torch.device("cuda") if kind == "cuda" else accelerator.install(late=kind == "late")
    gpu = getattr(torch, device.type)
    planted.keep_racy_kernels()
    torch.manual_seed(0)
"""
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def name_of(kind):
    return "cuda" if kind == "cuda" else "toy"


def _variables(kind):
    return {"DEVICE": kind} if kind == "cuda" else {"DEVICE": kind, "CUDA_VISIBLE_DEVICES": ""}


def program(folder, text):
    return write(folder, PRELUDE + text, "train.py")


def audit(path, kind, *words, flags=(), command="script", dynamo=False):
    runs = ["--runs", "2"] * (command == "script")
    options = {"preloaded": kind != "cuda", "dynamo": dynamo, **_variables(kind)}
    return detaudit(path.parent, command, *runs, *flags, path, *words, **options)


def plain(path, kind, *words):
    """What the program prints without detaudit."""
    variables = environment(path.parent, **_variables(kind))
    done = subprocess.run([sys.executable, path, *words], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
