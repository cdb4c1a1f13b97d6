"""Follows docs/walkthrough.md as a reader would. Set UPDATE_GOLDEN=1 to rewrite the output on the page."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml
from preload import with_preload
from support import ROOT, environment

PAGE = ROOT / "docs" / "walkthrough.md"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PROGRAMS = {"python": [sys.executable], "detaudit": [sys.executable, "-m", "detaudit"]}
VARYING = {
    r"(loss|max abs)\s+\d[\d.e+-]*": r"\1 N",
    r"\d+ threads?\b": "N threads",
    r"torch\s+\d[\w.+]*": "torch N",
    # A fast run gets no slowdown, which moves the line break in the rest of that sentence.
    r"(?s)(runs are identical;)(?: a run takes [\d.]+\s+times\s+as\s+long;)?(.*?rounding)": (
        lambda found: " ".join((found[1] + found[2]).split())
    ),
}


def steady_lines(text):
    for pattern, replacement in VARYING.items():
        text = re.sub(pattern, replacement, text)
    return text.splitlines()


class Reader:
    """Acts on a block of the page by its language, and returns what that block should hold."""

    def __init__(self, script, variables):
        self.script, self.variables = script, variables
        self.status = None
        self.passed = set()  # since the last edit

    def follow(self, block):
        language, text = block.groups()
        act = {"console": self.type, "diff": self.edit, "yaml": self.gate}[language]
        return f"```{language}\n{act(text)}```"

    def type(self, text):
        commands = re.findall(r"^\$ (.*)", text, re.MULTILINE)
        outputs = [self.run(command) for command in commands]
        assert len(set(outputs)) == len(outputs), "the page repeats a command to show that its output differs"
        return "".join(f"$ {command}\n{output}" for command, output in zip(commands, outputs, strict=True))

    def run(self, command):
        if command == "echo $?":
            return f"{self.status}\n"
        program, *words = shlex.split(command)
        done = subprocess.run(
            [*PROGRAMS[program], *words],
            cwd=self.script.parent,
            env=self.variables,
            capture_output=True,
            text=True,
            timeout=600,
        )
        self.status = done.returncode
        assert self.status == 0 or (program, self.status) == ("detaudit", 1), done.stdout + done.stderr
        if self.status == 0:
            self.passed.add(command)
        return done.stdout

    def edit(self, text):
        """Each line that goes is followed by the one that takes its place."""
        lines, changes = self.script.read_text().split("\n"), text.splitlines()
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            assert old[0] + new[0] == "-+" and lines.count(old[1:]) == 1, old
            lines[lines.index(old[1:])] = new[1:]
        self.script.write_text("\n".join(lines))
        self.passed.clear()
        return text

    def gate(self, text):
        assert {step["run"] for step in yaml.safe_load(text)} <= self.passed
        return text


@pytest.mark.long
def test_the_walkthrough_is_true(tmp_path, work):
    page = PAGE.read_text()
    (example,) = re.findall(r"\]\((\.\./examples/.*?)\)", page)
    shutil.copy(PAGE.parent / example, work)
    variables = with_preload(environment(tmp_path, COLUMNS="80", OMP_NUM_THREADS="1"), held_only=True)
    seen = BLOCK.sub(Reader(work / os.path.basename(example), variables).follow, page)
    if os.environ.get("UPDATE_GOLDEN"):
        PAGE.write_text(seen)
    assert steady_lines(seen) == steady_lines(PAGE.read_text())
