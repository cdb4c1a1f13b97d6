"""Takes one program through its plain runs, its audit and the judge."""

import json
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from soak.forking import forking
from soak.judge import Error, Wrong, judge
from soak.launch import environment, launch, prepare
from soak.program import FILE, Program
from soak.truth import GeneratorError, confirm

TIMEOUT = 600


@dataclass(frozen=True)
class Outcome:
    program: Program
    errors: list[Error]
    seconds: float

    def __str__(self) -> str:
        faults = " + ".join(map(str, self.program.faults)) or "clean"
        head = f"{self.program.number:4} {'WRONG' if self.errors else 'right'} {self.seconds:5.1f} s  {faults}"
        return " | ".join([head, self.program.parts, *map(str, self.errors)])


def audit(program: Program, scratch: Path, timeout: float, preload: bool) -> list[Error]:
    work = prepare(scratch, program)
    path = scratch / "report.json"
    command = [sys.executable, "-m", "detaudit", "script", "--runs", "2", "--json", str(path), FILE]
    env = environment(scratch, late=program.late)
    status = launch(command, scratch, forking(program, env) if preload else env, timeout).status
    try:
        report = json.loads(path.read_text())
    except (FileNotFoundError, json.JSONDecodeError):
        report = None
    errors = judge(program.faults, status, report)
    if left := sorted(each.name for each in work.iterdir() if each.name != FILE):
        errors.append(Error(Wrong.LEFT_FILES, ", ".join(left)))
    return errors


def trial(program: Program, keep: Path | None = None, timeout: float = TIMEOUT, preload: bool = False) -> Outcome:
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="soak-") as name:
        scratch = Path(name)
        try:
            confirm(program, scratch, timeout, preload)
        except GeneratorError as error:
            errors = [Error(Wrong.GENERATOR, str(error))]
        else:
            errors = audit(program, scratch / "audit", timeout, preload)
        outcome = Outcome(program, errors, time.monotonic() - began)
        if errors and keep:
            save(outcome, scratch, keep / str(program.number))
    return outcome


def save(outcome: Outcome, scratch: Path, folder: Path) -> None:
    # Temporary folders can hold sockets, which cannot be copied.
    shutil.copytree(scratch, folder, ignore=shutil.ignore_patterns("tmp"), dirs_exist_ok=True)
    (folder / FILE).write_text(outcome.program.listing())
    (folder / "outcome.txt").write_text(f"{outcome}\n")
