"""The jobs of `gpu_check.py`, each of which it runs as a process: `gpu_parts.py part|collect|tests ITEM...`."""

import os
import platform
import sys
import time
import traceback
from collections.abc import Iterator
from importlib import import_module, metadata
from typing import Any

import pytest
from lanes import Row, tell

PYTEST = ["-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider"]
LONGEST_TEXT = 6000


def machine() -> Iterator[Row]:
    import torch

    facts: Row = {"gpu": None, "torch": str(torch.__version__), "python": platform.python_version()}
    facts["triton"] = next((each.version for each in metadata.distributions(name="triton")), None)
    if torch.cuda.is_available():
        facts |= {"gpu": torch.cuda.get_device_name(), "gpus": torch.cuda.device_count()}
        facts |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    yield facts


def forecast() -> Iterator[Row]:
    forecast_check = import_module("forecast_check")
    for case in forecast_check.CASES:
        yield from forecast_check.check([case])


def drop_ins() -> Iterator[Row]:
    module = import_module("drop_ins")
    for case in module.CASES:
        yield from module.measure("cuda", [case])


def steps() -> Iterator[Row]:
    module = import_module("gpu_steps")
    for job in module.JOBS:
        yield module.measure(job)


def host() -> Iterator[Row]:
    module = import_module("gpu_host")
    for net in module.NETS:
        yield module.measure(net)


PARTS = {
    "machine": machine,
    "forecast": forecast,
    "scratch": lambda: import_module("scratch_check").check("cuda"),
    "hash_kernel": lambda: [import_module("hash_kernel").measure()],
    "steps": steps,
    "host": host,
    "drop_ins": drop_ins,
}


def part(name: str) -> None:
    started, problems = time.monotonic(), []
    tell(name)
    try:
        for row in PARTS[name]():
            tell(name, row=row)
            problems += [str(row)] if row.get("problem") else []
    except Exception:
        problems.append(traceback.format_exc())
    outcome = "failed" if problems else "passed"
    tell(name, outcome=outcome, text="\n".join(problems), seconds=round(time.monotonic() - started, 1))


class Collecting:
    """Lists the tests. A file that cannot be loaded may hold some, so it is told too."""

    def __init__(self, item: str) -> None:
        self._item = item

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            tell(report.nodeid, outcome=report.outcome, text=str(report.longrepr)[-LONGEST_TEXT:])

    def pytest_collection_finish(self, session: Any) -> None:
        for test in session.items:
            tell(self._item, row={"test": test.nodeid, "long": bool(test.get_closest_marker("long"))})
        found = bool(session.items)
        tell(self._item, outcome="passed" if found else "failed", text="" if found else "no test is marked `gpu`")


class Outcomes:
    """Tells how each test ended, as soon as it has."""

    def __init__(self) -> None:
        self._reports: list[Any] = []

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._reports.clear()
        tell(nodeid)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._reports.append(report)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        outcomes = {report.outcome for report in self._reports}
        outcome = next(each for each in ("failed", "skipped", "passed") if each in outcomes)
        # What a passing test prints is what it saw, such as the kernels that cuDNN chose.
        texts = [self._reports[-1].capstdout, *(report.longreprtext for report in self._reports)]
        text = "\n".join(each[-LONGEST_TEXT:] for each in texts if each)
        tell(nodeid, outcome=outcome, text=text, seconds=round(sum(report.duration for report in self._reports), 1))
        if outcome == "failed" and not _device_works():
            os._exit(1)  # the remaining tests get a new process


def _device_works() -> bool:
    """After an illegal access, every further call to CUDA in the process fails."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def main(kind: str, *items: str) -> None:
    if kind == "part":
        part(*items)
    elif kind == "collect":
        *options, folder = items
        tell(folder)
        pytest.main([*PYTEST, "--collect-only", *options, folder], [Collecting(folder)])
    else:
        pytest.main([*PYTEST, *items], [Outcomes()])


if __name__ == "__main__":
    main(*sys.argv[1:])
