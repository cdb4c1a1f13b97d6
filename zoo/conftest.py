"""Runs the zoo on one thread and offline, and ends with the totals."""

import os
import sys
from collections import Counter
from pathlib import Path

import pytest

# With more threads, some of these models race of their own accord.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(HF_DATASETS_OFFLINE="1", DO_NOT_TRACK="1", NCCL_SOCKET_IFNAME="lo")
sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))

# That part needs a device, and runs only when it is named.
collect_ignore = ["cuda"]

models = set()
outcomes = Counter()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed:
        outcomes[call.excinfo.typename if call.excinfo.typename in ("FalseAlarm", "Miss") else "crash"] += 1
    if call.when == "call":
        outcomes["skipped" if report.skipped else "audits"] += 1
        if "name" in item.fixturenames:
            models.add(item.callspec.params["name"])
    return report


def pytest_unconfigure(config):
    if outcomes:
        skipped = outcomes["skipped"]
        config.get_terminal_writer().line(
            f"zoo: {len(models)} models, {outcomes['audits']} audits, {outcomes['FalseAlarm']} false alarms, "
            f"{outcomes['Miss']} misses, {outcomes['crash']} crashes"
            + (f" ({skipped} backward faults not planted, for want of a backward)" if skipped else "")
        )
