"""Runs the real command on files that a test writes."""

import inspect
import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from preload import with_preload, with_preloaded_command

HELPERS = Path(__file__).parent
ROOT = HELPERS.parents[1]
# Only a new interpreter heeds these variables.
READ_AT_START = ("PYTHONPATH", "PYTHONIOENCODING", "PYTHONUTF8", "PYTHONWARNINGS", "LANG", "LC_ALL")
# Searching torch's objects for garbage, while it loads and at the exit, is much of a short program's time.
IMPORTS = (
    "import atexit, gc, os, random, sys, time; gc.set_threshold(20_000); atexit.register(gc.freeze)\n"
    "import numpy as np, planted, torch\n"
    # Python 3.14 has another default, under which a program needs a guard around its main part.
    "from torch import nn; gc.freeze(); torch.multiprocessing.set_start_method('fork', force=True)\n"
)
# Updates by hand, since building a torch optimizer costs each run seconds of imports.
TRAIN = """
    def train(model, batches):
        for batch in batches:
            model.zero_grad()
            model(batch).square().mean().backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.1 * parameter.grad
        print(sum(parameter.sum() for parameter in model.parameters()).item())
"""


@dataclass
class Answer:
    status: int
    out: str
    err: str
    report: dict | None

    def __repr__(self):
        return f"exit {self.status}\n{self.out}\n{self.err[-1500:]}"

    @property
    def findings(self):
        return self.report["findings"]

    def brief(self, *fields):
        return [tuple(finding[field] for field in fields) for finding in self.findings]


def environment(folder, **variables):
    (folder / "tmp").mkdir(exist_ok=True)
    path = os.pathsep.join(filter(None, [str(HELPERS), str(ROOT), os.environ.get("PYTHONPATH")]))
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONHASHSEED", "GITHUB_ACTIONS")}
    return {**inherited, "PYTHONPATH": path, "TMPDIR": str(folder / "tmp"), "GLOO_SOCKET_IFNAME": "lo", **variables}


def detaudit(folder, command, *words, preloaded=True, dynamo=False, **variables):
    """Run in `folder`, asking for JSON if the command reports.

    `preloaded` is True for the command and its runs, "held" for the command and the runs whose hash seed is held,
    "command" for the command alone, and False for neither. `preload.py` says which tests need new interpreters.
    """
    saved = folder / "report.json"
    reports = command in ("run", "script", "diff")
    if reports:
        saved.unlink(missing_ok=True)
    flags = ["--json", saved] * reports
    if command == "run" and not {"--device", "--config"} & set(words):
        flags += ["--device", "cpu"]
    if any(name in variables for name in READ_AT_START):
        preloaded = False
    variables = environment(folder, **variables)
    if preloaded:
        variables = with_preloaded_command(variables)
    if preloaded in (True, "held") and command in ("run", "script", "record"):
        variables = with_preload(variables, dynamo=dynamo, held_only=preloaded == "held")
    done = subprocess.run(
        [sys.executable, "-m", "detaudit", command, *map(str, (*flags, *words))],
        cwd=folder,
        env=variables,
        capture_output=True,
        text=True,
        timeout=400,
    )
    report = json.loads(saved.read_text()) if reports and saved.exists() else None
    return Answer(done.returncode, done.stdout, done.stderr, report)


def write(folder, text, name="net.py"):
    path = folder / name
    path.write_text((IMPORTS if name.endswith(".py") else "") + textwrap.dedent(text))
    return path


def script(folder, text, *words, flags=(), **variables):
    path = write(folder, text, "train.py")
    return path, detaudit(folder, "script", "--runs", "2", *flags, path, *words, **variables)


def line_with(where, text):
    """The number of the one line with `text`, in a file or in the source of a class or function."""
    lines, start = (where.read_text().split("\n"), 1) if isinstance(where, Path) else inspect.getsourcelines(where)
    (number,) = [number for number, line in enumerate(lines, start) if text in line]
    return number


def brief(report, *fields):
    return [tuple(getattr(finding, field) for field in fields) for finding in report.findings]
