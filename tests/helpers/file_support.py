"""Runs programs that change files. They import no torch unless they say so."""

import os
import re
import signal
import subprocess
import tempfile
import textwrap
import time
from pathlib import Path

from detaudit.spec.load import load_specs
from detaudit.trace.plan import Run
from detaudit.workloads.script import ScriptWorkload
from detaudit.written.output import OutputReader

IMPORTS = "import glob, io, os, shutil, subprocess, sys, tempfile, threading, time\nfrom pathlib import Path\n"
IMPORTS += "import multiprocessing; multiprocessing.set_start_method('fork')\n"
IMPORTS += """
def pause():
    import signal
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    print("paused", os.getpid(), flush=True)
    signal.sigwait([signal.SIGUSR1])
"""


def write_program(folder, text):
    (folder / "train.py").write_text(IMPORTS + textwrap.dedent(text))


class Program:
    """Tests get one from the fixture `start`. Its runs are made one by one, as an audit would make them."""

    def __init__(self, root, text, policy):
        self.folder = root / "work"
        self.notices = []
        self._scratch = Path(tempfile.mkdtemp(dir=root))
        write_program(self.folder, text)
        (spec,) = load_specs(None, {"script": ["train.py"], "timeout": 100})
        self.workload = ScriptWorkload(spec, self._scratch, policy, notice=self.notices.append)

    def run(self, *, warm=False, during_pause=None):
        """Return the files of earlier runs that it found. `during_pause` acts while the program is in `pause()`."""
        traces = tempfile.mkdtemp(dir=self._scratch)
        self.workload.rewind(self.workload.files.created if warm else ())
        resumed = []

        def meanwhile():
            for pid in re.findall(r"paused (\d+)\n", self.output)[len(resumed) :]:
                during_pause()
                resumed.append(pid)
                os.kill(int(pid), signal.SIGUSR1)

        self.workload.run(Run(plan=self.workload.plan, folder=traces, store=traces), meanwhile)
        return self.names(self.workload.files.found)

    def names(self, paths):
        return [os.path.relpath(path, self.folder) for path in paths]

    def close(self):
        self.workload.close()

    @property
    def output(self):
        return OutputReader(self.workload.log).news().decode()

    @property
    def remarks(self):
        return "\n".join(self.workload.audit_files.remarks())


def someone_else(command):
    """Run a shell that is no part of any audit."""
    subprocess.run(command, shell=True, check=True)


def kept_files(root):
    """The content of each original that is kept, by its name."""
    found = (path for path in (root / "originals").rglob("*") if path.is_file())
    return {path.name: path.read_bytes() for path in found if not path.name.startswith(".claims")}


def kept_in(text):
    """The content of the one original that a message names."""
    return Path(re.search(r"the original is kept as\s+(\S+)", text)[1]).read_text()


def make_files(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"old {name}")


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
