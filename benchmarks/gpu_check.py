"""Everything that needs a CUDA device, with one file of results. Needs no network.

python benchmarks/gpu_check.py [RESULTS.json]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from xml.etree import ElementTree

import drop_ins
import forecast_check
import hash_kernel
import overhead
import scratch_check
import torch

ROOT = Path(__file__).parents[1]


def start_tests(junit):
    """They spend their time starting interpreters, so several share the device."""
    workers = str(max(1, min(12, (os.cpu_count() or 2) - 2)))
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", workers, "--durations=5", f"--junitxml={junit}"]
    # Collecting the other files would need their dependencies too.
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
    return subprocess.Popen([*command, *files, "-o", "junit_logging=system-out"], cwd=ROOT)


def test_results(process, junit):
    process.wait()
    cases = list(ElementTree.parse(junit).iter("testcase"))
    failed = {c.get("name"): bad.text for c in cases for bad in (*c.findall("failure"), *c.findall("error"))}
    skipped = [case.get("name") for case in cases if case.find("skipped") is not None]
    # Whether cuDNN's benchmarking picks other kernels depends on timing, so what it did is worth keeping.
    tuning = [case.findtext("system-out") for case in cases if "cudnn_benchmarking" in case.get("name")]
    return {"passed": len(cases) - len(failed) - len(skipped), "failed": failed, "skipped": skipped, "tuning": tuning}


def main():
    if not torch.cuda.is_available():
        sys.exit("This check needs a CUDA device, and torch finds none.")
    output, started = Path(sys.argv[1] if sys.argv[1:] else "gpu-check.json"), time.monotonic()
    results = {"schema_version": 1, "gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "crashed": {}}
    with tempfile.TemporaryDirectory() as folder:
        junit = Path(folder, "junit.xml")
        tests = start_tests(junit)
        parts = {
            "forecast": forecast_check.check,
            "scratch": lambda: scratch_check.check("cuda"),
            "tests": lambda: test_results(tests, junit),
            # The timings come last, with the device to themselves.
            "hash_kernel": hash_kernel.measure,
            "overhead": lambda: {"resnet50": overhead.measure("resnet50", "cuda", turns=5)},
            "drop_ins": lambda: drop_ins.measure("cuda"),
        }
        for name, part in parts.items():
            try:
                results[name] = part()
            except Exception:
                results["crashed"][name] = traceback.format_exc()
            results["seconds"] = round(time.monotonic() - started)
            output.write_text(json.dumps(results, indent=1) + "\n")
            print(f"{name}: done after {results['seconds']} s", flush=True)
    problems = [row for name in ("forecast", "scratch") for row in results.get(name, ()) if row["problem"]]
    problems += [*results["crashed"].values(), *results.get("tests", {}).get("failed", ())]
    print(*problems, results.get("overhead"), f"{len(problems)} problems; results are in {output}", sep="\n")
    return int(bool(problems) or tests.returncode != 0)


if __name__ == "__main__":
    sys.exit(main())
