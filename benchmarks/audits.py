"""What each command costs from start to answer, as a multiple of its job's plain run. Linux only.

python benchmarks/audits.py [--small | --large] [WORD ...]

With words, only the rows whose names hold all of them are measured. Each job has a small size, and one ten times that.
A command grows no faster than its job if its ratios are no higher at the large size.
"""

import argparse
import functools
import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import jobs
from commands import DETAUDIT, Cost, cost
from jobs import Job

PROGRAMS = {"python": [sys.executable], "detaudit": DETAUDIT}


class Command(NamedTuple):
    line: str
    status: int = 0
    # These commands leave the files that this one reads.
    needs: tuple["Command", ...] = ()


class Row(NamedTuple):
    label: str
    job: Job
    command: Command

    @property
    def name(self):
        if not self.job.small:
            return self.label
        return f"{self.label}: {self.job.small:,} or {10 * self.job.small:,} {self.job.unit}"


PLAIN = Command("python job.py")
DEBUG_MODE = Command("python with_debug_mode.py")
RUN = Command("detaudit run job.py --device cpu")
SCRIPT = Command("detaudit script job.py")
RECORD = Command("detaudit record -o first job.py")
DIFF = Command("detaudit diff first second", needs=(RECORD, Command("detaudit record -o second job.py")))
FAILING_RUN = Command(f"{RUN.line} --json saved.json", status=1)
PYTEST = Command("python -m pytest -p no:cacheprovider test_job.py")

ROWS = [
    Row("script: only imports torch", jobs.IMPORT, SCRIPT),
    Row("--help: beside that", jobs.IMPORT, Command("detaudit --help")),
    Row("run", jobs.RESNET, RUN),
    Row("run", jobs.DEEP, RUN),
    Row("record", jobs.DEEP, RECORD),
    Row("DebugMode", jobs.DEEP, DEBUG_MODE),
    Row("run --vary batch", jobs.DEEP, Command(f"{RUN.line} --vary batch --allow rounding")),
    Row("run --forecast", jobs.DEEP, Command(f"{RUN.line} --forecast cuda")),
    Row("Python API", jobs.DEEP, Command("python with_api.py")),
    Row("pytest plugin", jobs.DEEP, PYTEST),
    Row("run", jobs.FAULTY, FAILING_RUN),
    Row("run --fix", jobs.FAULTY, Command(f"{RUN.line} --fix", status=1)),
    Row("report", jobs.FAULTY, Command("detaudit report saved.json --verbose", needs=(FAILING_RUN,))),
    *(
        Row(
            f"report --{name}", jobs.FAULTY, Command(f"detaudit report saved.json --{name} drawn", needs=(FAILING_RUN,))
        )
        for name in ("json", "html", "junit", "sarif", "markdown")
    ),
    Row("run", jobs.WIDE, RUN),
    Row("script", jobs.TRAINING, SCRIPT),
    Row("record --depth steps", jobs.TRAINING, Command("detaudit record --depth steps -o steps job.py")),
    Row("record", jobs.TRAINING, RECORD),
    Row("diff", jobs.TRAINING, DIFF),
    Row("script", jobs.CHECKPOINT, SCRIPT),
    Row("script", jobs.PRINTING, SCRIPT),
    Row("record", jobs.PRINTING, RECORD),
    Row("script", jobs.FILES, SCRIPT),
    Row("script", jobs.APPENDS, SCRIPT),
    Row("script", jobs.LOADER, SCRIPT),
]


class Bench:
    """A folder with one job at one size. Each command is run there only once."""

    def __init__(self, folder: Path, job: Job, size: int):
        self._folder = folder
        (folder / "job.py").write_text(job.text.replace("SIZE", str(size)))
        for name, text in jobs.CALLERS.items():
            (folder / name).write_text(text)
        self.measure = functools.cache(self._measure)

    def _measure(self, command: Command) -> Cost:
        for needed in command.needs:
            self.measure(needed)
        # A job that writes new files must not find those of its plain run.
        shutil.rmtree(self._folder / "out", ignore_errors=True)
        program, *words = shlex.split(command.line)
        return cost(self._folder, *PROGRAMS[program], *words, status=command.status)


def cells(bench: Bench, command: Command) -> str:
    plain = bench.measure(PLAIN)
    measured = bench.measure(command)
    time = measured.seconds / plain.seconds
    memory = measured.mib / plain.mib
    return f"{plain.seconds:7.1f} s {plain.mib:5.0f} MiB {time:6.2f} {memory:6.2f}"


def print_table(rows: list[Row], factors: list[int], scratch: str) -> None:
    @functools.cache
    def bench_for(job: Job, size: int) -> Bench:
        return Bench(Path(tempfile.mkdtemp(dir=scratch)), job, size)

    width = max(len(row.name) for row in rows)
    headings = [f"{f'plain, {factor} x the size':>19} {'time':>6} {'memory':>6}" for factor in factors]
    print(" " * width, *headings, sep=" | ")
    for row in rows:
        benches = [bench_for(row.job, row.job.small * factor) for factor in factors]
        print(row.name.ljust(width), *(cells(bench, row.command) for bench in benches), sep=" | ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", dest="factors", action="store_const", const=[1], default=[1, 10])
    parser.add_argument("--large", dest="factors", action="store_const", const=[10])
    parser.add_argument("words", nargs="*")
    arguments = parser.parse_args()
    rows = [row for row in ROWS if all(word in row.name for word in arguments.words)]
    if not rows:
        parser.error("no row has these words; the rows are\n" + "\n".join(row.name for row in ROWS))
    with tempfile.TemporaryDirectory() as scratch:
        print_table(rows, arguments.factors, scratch)


if __name__ == "__main__":
    main()
