"""Runs programs that change files. They import no torch unless they say so."""

import os
import textwrap
import time

from detaudit.spec.load import load_specs
from detaudit.trace.plan import Run
from detaudit.workloads.script import ScriptWorkload

IMPORTS = "import glob, io, os, shutil, subprocess, sys, tempfile, threading, time\nfrom pathlib import Path\n"
IMPORTS += "import multiprocessing; multiprocessing.set_start_method('fork')\n"


def write_program(folder, text):
    (folder / "train.py").write_text(IMPORTS + textwrap.dedent(text))


class Program:
    """For tests that have the `work` fixture."""

    def __init__(self, root, text, **keys):
        self.folder, self._scratch = root / "work", root / "scratch"
        write_program(self.folder, text)
        (spec,) = load_specs(None, {"script": ["train.py"], "timeout": 100, **keys})
        self._scratch.mkdir()
        self.workload = ScriptWorkload(spec, self._scratch)

    def run(self):
        traces = self._scratch / f"run{len(os.listdir(self._scratch))}"
        traces.mkdir()
        self.workload.run(Run(plan=self.workload.plan, folder=str(traces), store=str(traces)))
        return [os.path.relpath(path, self.folder) for path in self.workload.carried]

    @property
    def remarks(self):
        return "\n".join(self.workload.footprint.remarks())


def tree(folder):
    """Everything about a folder that a rewind must bring back."""
    return {
        str(path.relative_to(folder)): os.readlink(path)
        if path.is_symlink()
        else (path.stat().st_mode, path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns))
        for path in folder.rglob("*")
    }


def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
