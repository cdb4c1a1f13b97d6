"""Programs whose difference begins in Python. Each marks with `# source` the lines that a finding must be on."""

import importlib.util
import itertools
import re
import sys
import textwrap
from pathlib import Path

import torch
from support import IMPORTS

import detaudit

LIBRARIES = str(Path(__file__).with_name("site-packages"))
HEAD = (
    f"{IMPORTS}import itertools, queue, tempfile, threading, uuid; from concurrent import futures\n"
    f"sys.path.append({LIBRARIES!r}); import elsewhere\n"
)
X = torch.linspace(1, 2, 12)
_numbers = itertools.count()


class Program:
    """A file with a `function(x)`."""

    def __init__(self, folder, text):
        self.folder, self.text = folder, textwrap.dedent(text)
        self.path = folder / f"program_{next(_numbers)}.py"
        self.path.write_text(HEAD + self.text)
        spec = importlib.util.spec_from_file_location(self.path.stem, self.path)
        self.module = sys.modules[self.path.stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.module)

    def audit(self, **options):
        return detaudit.run(self.module.function, X, **{"runs": 3, **options})

    def repeats(self):
        """Do plain calls agree?"""
        return len({repr(self.module.function(X).tolist()) for _ in range(8)}) == 1

    def lines(self, mark="source"):
        return marked(self.path, mark)

    def edited(self, fix):
        return Program(self.folder, with_edits(self.text, fix.edits, HEAD.count("\n")))


def marked(path, mark="source"):
    return [number for number, line in enumerate(path.read_text().split("\n"), 1) if line.endswith(f"# {mark}")]


def with_edits(text, edits, offset=0):
    """Do to the text what a reader is told to. It lacks the first `offset` lines of its file."""
    lines, top = text.split("\n"), []
    for where, code in (edit.values() if isinstance(edit, dict) else (edit.where, edit.code) for edit in edits):
        if old := re.fullmatch(r"in place of `(.*)` at .*:(\d+)", where):
            index = int(old[2]) - 1 - offset
            assert old[1] in lines[index]
            lines[index] = lines[index].replace(old[1], code)
        else:
            assert where.startswith("at the top")
            top.append(code)
    return "\n".join(top + lines)
