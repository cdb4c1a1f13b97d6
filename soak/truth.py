"""Finds out, without detaudit, whether plain runs of a program print and save the same."""

import sys
from pathlib import Path

from soak.launch import environment, launch, prepare
from soak.program import FILE, Program
from soak.saved import contents


class GeneratorError(Exception):
    """The program is not what the generator meant it to be, so no audit of it can be judged."""


def plain_run(scratch: Path, timeout: float, log: str = "run", *, late: bool = False) -> dict[str, object]:
    result = launch([sys.executable, FILE], scratch, environment(scratch, late=late), timeout, log)
    if result.status is None:
        raise GeneratorError("a plain run timed out")
    if result.status or "Traceback" in result.err:  # a thread's exception leaves the status at 0
        raise GeneratorError(f"a plain run failed: {last_line(result.err)}")
    return {"stdout": result.out, **contents(scratch / "work")}


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def differing(runs: list[dict[str, object]]) -> list[str]:
    names = {name for run in runs for name in run}
    return sorted(name for name in names if any(run.get(name) != runs[0].get(name) for run in runs))


def confirm(program: Program, scratch: Path, timeout: float) -> None:
    """Raises GeneratorError unless plain runs differ exactly if a fault was planted."""

    def from_empty(name: str, *, late: bool = False) -> dict[str, object]:
        prepare(scratch / name, program)
        return plain_run(scratch / name, timeout, late=late)

    # A missing wait shows only between a run whose queued work is done at once and one in which it is put off.
    runs = [from_empty("plain1"), from_empty("plain2", late=True)]
    if program.cached:
        runs.append(plain_run(scratch / "plain2", timeout, "again"))
    if program.faults and not differing(runs):
        runs.append(from_empty("plain3"))  # two runs can agree by chance
    varies = differing(runs)
    if program.faults and not varies:
        raise GeneratorError(f"{len(runs)} plain runs agree")
    if varies and not program.faults:
        raise GeneratorError(f"plain runs of a clean program differ in {', '.join(varies)}")
