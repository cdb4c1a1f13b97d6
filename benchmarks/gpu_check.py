"""Everything that needs a CUDA device, in under 8 minutes whatever hangs. Needs no network.

    python benchmarks/gpu_check.py [RESULTS.json] [-k TESTS] [--seconds N] [--lanes N]

The tests marked `gpu` run side by side, with the checks of the tables. The timings get what time is left, with the
device to themselves. The results file is rewritten whenever there is news, and is whole at any moment. The exit status
is 1 if anything failed, crashed, was cut or was not started. This process never imports torch, which could hang too.
"""

import argparse
import faulthandler
import json
import os
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from lanes import Job, Lanes, Row

ROOT = Path(__file__).resolve().parents[1]
PARTS = (sys.executable, str(ROOT / "benchmarks" / "gpu_parts.py"))
SECONDS, SECONDS_TO_KILL = 450, 20
ITEM_SECONDS = 300
MOST_LANES = 14
TABLES, TIMINGS = ("forecast", "scratch"), ("hash_kernel", "steps", "host", "drop_ins")
# The most important first. Whole audits are slow, so few share a process; the last two folders have many quick tests.
TESTS_IN_A_JOB = {"gpu": 2, "audits": 2, "commands": 2, "slow": 60, "unit": 60}
FINE = ("passed", "skipped")


class Results:
    """The results file, and a line on the terminal for each outcome."""

    def __init__(self, path: Path) -> None:
        self._path, self._started = path, time.monotonic()
        self.items: dict[str, Row] = {}
        self.finished = False
        self.take([])

    def rows(self, item: str) -> list[Row]:
        rows: list[Row] = self.items.get(item, {}).get("rows", [])
        return rows

    @property
    def counts(self) -> Counter[str]:
        return Counter(entry["outcome"] for entry in self.items.values())

    def expect(self, jobs: Sequence[Job]) -> Sequence[Job]:
        """List the items before they run, so that the file never looks more complete than it is."""
        self.items |= {item: {"outcome": "not started"} for job in jobs for item in job.items}
        self.take([])
        return jobs

    def take(self, news: list[Row]) -> None:
        seconds = round(time.monotonic() - self._started)
        for row in news:
            entry = self.items.setdefault(row["item"], {})
            entry |= {"outcome": "running"} | {key: row[key] for key in ("outcome", "seconds", "text") if key in row}
            if "row" in row:
                entry.setdefault("rows", []).append(row["row"])
            if entry["outcome"] not in ("running", "not started"):
                print(f"{seconds:3} s  {entry['outcome']:8}{row['item']}", flush=True)
        [machine] = self.rows("machine") or [{}]
        summary = {"schema_version": 2, **machine, "finished": self.finished, "seconds": seconds, "counts": self.counts}
        partial = self._path.with_name(f"{self._path.name}.partial")
        partial.write_text(json.dumps(summary | {"items": self.items}, indent=1) + "\n")
        partial.replace(self._path)

    def close(self) -> int:
        """Say what went wrong, and return the exit status."""
        self.finished = True
        self.take([])
        problems = {item: entry for item, entry in self.items.items() if entry["outcome"] not in FINE}
        for item, entry in problems.items():
            print(f"{entry['outcome'].upper()}: {item}  {entry.get('text', '').strip().partition(chr(10))[0][:100]}")
        [machine] = self.rows("machine") or [{}]
        counts = ", ".join(f"{count} {outcome}" for outcome, count in self.counts.most_common())
        print(f"{machine.get('gpu') or 'no GPU'}, torch {machine.get('torch')}: {counts}; see {self._path}")
        return int(bool(problems))


def parts(*names: str) -> list[Job]:
    return [Job((*PARTS, "part"), (name,)) for name in names]


def jobs_of(tests: Sequence[Row]) -> list[Job]:
    """The files of a folder take turns, so that the first tests of each subject run before the last of any."""
    files: dict[str, list[Row]] = defaultdict(list)
    for test in tests:
        files[test["test"].partition("::")[0]].append(test)
    ranked = []
    for file, own in files.items():
        folder = next((name for name in Path(file).parts if name in TESTS_IN_A_JOB), "audits")
        size, rest = TESTS_IN_A_JOB[folder], [test["test"] for test in own if not test["long"]]
        groups = [[test["test"]] for test in own if test["long"]]
        groups += [rest[start : start + size] for start in range(0, len(rest), size)]
        ranked += [((size, turn, list(TESTS_IN_A_JOB).index(folder)), group) for turn, group in enumerate(groups)]
    return [Job((*PARTS, "tests"), tuple(group)) for _, group in sorted(ranked)]


def collect(lanes: Lanes, results: Results, *options: str, beside: Sequence[Job] = ()) -> list[Job]:
    """The jobs of all tests under `tests` that are marked `gpu`."""
    lanes.run(results.expect([*beside, Job((*PARTS, "collect", *options), ("tests",))]), 2)
    return jobs_of(results.items["tests"].pop("rows", []))


def check(lanes: Lanes, results: Results, width: int, only: str | None) -> None:
    tests = collect(lanes, results, *(("-k", only) if only else ()), beside=parts("machine"))
    together = results.expect(tests if only else [*parts(*TABLES), *tests])
    alone = results.expect([] if only else parts(*TIMINGS))
    if not any(machine["gpu"] for machine in results.rows("machine")):
        results.items = {"machine": results.items["machine"]}
        if results.items["machine"]["outcome"] == "passed":
            results.take([{"item": "machine", "outcome": "failed", "text": "torch finds no CUDA device"}])
        return
    lanes.run(together, width)
    lanes.run(alone, 1)


def main() -> int:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="?", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("-k", metavar="TESTS", help="run only these tests, as pytest's -k")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="after which all is cut")
    parser.add_argument("--lanes", type=int, default=max(1, min(MOST_LANES, cores - 2)), help="processes at a time")
    options = parser.parse_args()
    results = Results(options.results.resolve())
    os.chdir(ROOT)
    # Each lane would otherwise start a thread, or a compiler, for every core.
    for name in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        os.environ.setdefault(name, "2")
    # Even looking at a process that is stuck in the driver can hang.
    faulthandler.dump_traceback_later(max(0, options.seconds) + SECONDS_TO_KILL, exit=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder:
        lanes = Lanes(Path(folder), results.take, options.seconds, ITEM_SECONDS)
        try:
            check(lanes, results, max(1, options.lanes), options.k)
        except KeyboardInterrupt:
            results.close()
            return 130
    return results.close()


if __name__ == "__main__":
    sys.exit(main())
