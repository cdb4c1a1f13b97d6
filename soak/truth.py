"""Finds out, without detaudit, whether plain runs of a program print and save the same, apart from its labels."""

import sys
from pathlib import Path

from soak.forking import forking_plain
from soak.launch import environment, launch, prepare
from soak.program import FILE, Program
from soak.saved import contents, on_screen


class GeneratorError(Exception):
    """The program is not what the generator meant it to be, so no audit of it can be judged."""


def plain_run(
    program: Program, scratch: Path, env: dict[str, str], timeout: float, log: str = "run"
) -> dict[str, object]:
    result = launch([sys.executable, FILE], scratch, env, timeout, log)
    if result.status is None:
        raise GeneratorError("a plain run timed out")
    if result.status or "Traceback" in result.err:  # a thread's exception leaves the status at 0
        raise GeneratorError(f"a plain run failed: {last_line(result.err)}")
    errors = result.err.replace(str(scratch), "")  # a warning names the program's file
    return {
        "stdout": on_screen(result.out, program.labels),
        "stderr": on_screen(errors, program.labels),
        **contents(scratch / "work", program.labels),
    }


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def differing(runs: list[dict[str, object]]) -> list[str]:
    names = {name for run in runs for name in run}
    return sorted(name for name in names if any(run.get(name) != runs[0].get(name) for run in runs))


def confirm(program: Program, scratch: Path, timeout: float, preload: bool = False) -> None:
    """Raises GeneratorError unless plain runs differ exactly if a fault was planted."""

    def run_in(name: str, hash_seed: int | None, *, late: bool = False) -> dict[str, object]:
        is_used = (scratch / name).exists()
        if not is_used:
            prepare(scratch / name, program)
        env = environment(scratch / name, late=late)
        if preload and hash_seed:
            env = forking_plain(program, env, hash_seed)
        return plain_run(program, scratch / name, env, timeout, "again" if is_used else "run")

    # A missing wait shows only between a run whose queued work is done at once and one in which it is put off.
    runs = [run_in("plain1", 1), run_in("plain2", 2, late=True)]
    if program.cached:
        runs.append(run_in("plain2", 1))
    if program.faults and not differing(runs):
        runs.append(run_in("plain3", None))  # two runs can agree by chance
    varies = differing(runs)
    if program.faults and not varies:
        raise GeneratorError(f"{len(runs)} plain runs agree")
    if varies and not program.faults:
        raise GeneratorError(f"plain runs of a clean program differ in {', '.join(varies)}")
