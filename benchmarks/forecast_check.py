"""Checks every row of the table of known ops against the real kernels.

    python benchmarks/forecast_check.py [--json FILE]
    python benchmarks/forecast_check.py --adopt FILE

Each case is forecast from the CPU, then repeated on its own device and compared bit for bit, with and without the
deterministic flag. Without a GPU only the CPU's rows are repeated. The exit status is 1 if a case has a problem.
"""

import argparse
import contextlib
import importlib.util
import json
import platform
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from forecast_calls import Draw
from forecast_cases import CASES, CLEAR, FLAGGED, REMARK, Case
from torch.utils._python_dispatch import TorchDispatchMode

from detaudit.ops import seen
from detaudit.ops.known import Flag, Seen
from detaudit.ops.table import by_id
from detaudit.record.forecast.judge import WATCHED, forecast, may_race

REPEATS = 100


class Judging(TorchDispatchMode):
    """Collects what one of the judge's functions says of each call."""

    def __init__(self, judge: Callable[..., Any]) -> None:
        super().__init__()
        self.judge = judge
        self.answers: list[Any] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = str(func.overloadpacket)
        if op in WATCHED and (answer := self.judge(op, func, args, kwargs or {})):
            self.answers.append(answer)
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def deterministic(*, warn_only: bool = False) -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def device_of(case: Case) -> str:
    return "cpu" if case.row.startswith("cpu-") else "cuda"


def judged(case: Case, device: str) -> tuple[str, list[str]]:
    """What the judge says of a case that runs on `device`, and under which rows."""
    races = device_of(case) == "cpu"
    with Judging(may_race if races else forecast) as mode:
        case.run(Draw(device))
    rows = sorted({answer.id if races else answer.row for answer in mode.answers})
    if not rows:
        return CLEAR, rows
    return FLAGGED if races or any(answer.certain for answer in mode.answers) else REMARK, rows


def _bits(result: Any) -> torch.Tensor:
    tensors = result if isinstance(result, tuple) else (result,)
    return torch.cat([tensor.detach().flatten().contiguous().view(torch.uint8) for tensor in tensors])


def differing(case: Case, repeats: int) -> int:
    """How many of the repeats differ from a first call."""
    draw = Draw(device_of(case))
    first = _bits(case.run(draw))
    return int(sum((first != _bits(case.run(draw.rewind()))).any() for _ in range(repeats)))


def _under_flag(case: Case) -> str:
    try:
        # Compiling torchvision's deterministic roi_align would take longer than all the rest.
        with deterministic(), torch.compiler.set_stance("force_eager"):
            return "varies" if differing(case, REPEATS // 5) else "repeats"
    except RuntimeError as error:
        if "deterministic" in str(error):
            return "raises"
        if "No available kernel" in str(error):
            return "no kernel"  # the case allows only an attention backend that the flag rules out
        raise


def _problem(case: Case, result: dict[str, Any]) -> str | None:
    for key in ("forecast", "forecast_on_cuda"):
        if key in result and CLEAR in {result[key], case.expected} and result[key] != case.expected:
            return f"expected {case.expected}, but the {key.replace('_', ' ')} is {result[key]}"
    if "differing" not in result:
        return None
    if case.expected == CLEAR and result["differing"]:
        return "a miss: cleared, yet it varied"
    # The CPU's rows only choose what is worth repeating, and their races can hide on a busy machine.
    # A choice made once in each process cannot show here.
    if (
        case.expected == FLAGGED
        and not result["differing"]
        and device_of(case) == "cuda"
        and not by_id(case.row).caused_by_autotuning
    ):
        return "a false alarm: flagged, yet it never varied"
    if result.get("forecast_raises", result["flag"] == "raises") != (result["flag"] == "raises"):
        return f"under the flag it {result['flag']}, against the forecast"
    if case.expected != CLEAR:
        flag = by_id(case.row).flag
        wanted = {Flag.RAISES: {"raises"}, Flag.SWITCHES: {"repeats", "no kernel"}, Flag.SILENT: {"varies", "repeats"}}
        if result["flag"] not in wanted[flag]:
            return f"under the flag it {result['flag']}, but the table says {flag}"
    return None


def _check(case: Case) -> dict[str, Any]:
    result: dict[str, Any] = {"row": case.row, "case": case.name, "expected": case.expected}
    runnable = device_of(case) == "cpu" or torch.cuda.is_available()
    if case.needs and not importlib.util.find_spec(case.needs):
        return result | {"skipped": f"needs {case.needs}", "problem": None}
    try:
        if case.on_cpu:
            result["forecast"] = judged(case, "cpu")[0]
        if runnable and device_of(case) == "cuda":
            result["forecast_on_cuda"], result["rows_on_cuda"] = judged(case, "cuda")
            if case.on_cpu:
                with deterministic(), Judging(forecast) as mode, contextlib.suppress(RuntimeError):
                    case.run(Draw("cpu"))
                result["forecast_raises"] = any(answer.raises and answer.certain for answer in mode.answers)
        if runnable:
            result |= {"repeats": REPEATS, "differing": differing(case, REPEATS), "flag": _under_flag(case)}
        else:
            result["skipped"] = "needs a GPU"
    except Exception as error:  # one broken case should not cost the others
        return result | {"problem": f"{type(error).__name__}: {error}"}
    return result | {"problem": _problem(case, result)}


def check(cases: Sequence[Case] = CASES) -> list[dict[str, Any]]:
    """One JSON-able result for each case. Its `problem` is None where table, forecast and kernel agree."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [_check(case) for case in cases]


def _machines() -> dict[str, str]:
    version = f"torch {torch.__version__}"
    machines = {"cpu": f"an {platform.machine()} CPU with {torch.get_num_threads()} threads and {version}"}
    return machines | (
        {"cuda": f"an {torch.cuda.get_device_name()} with {version}"} if torch.cuda.is_available() else {}
    )


def adopt(document: dict[str, Any]) -> None:
    """Write what a check saw into the table, where `explain` and the docs read it."""
    outcomes: dict[str, str] = {}
    for each in document["results"]:
        telling = each["expected"] != CLEAR or each["row"].startswith("steady-")
        # A choice made once in each process cannot show in this check.
        if telling and "differing" in each and each["row"] != "cuda-conv-benchmark":
            varied = each["differing"] or outcomes.get(each["row"]) == Seen.VARIED
            outcomes[each["row"]] = Seen.VARIED if varied else Seen.REPEATED
    lines = ['"""What the real kernels did. Written by `benchmarks/forecast_check.py --adopt`."""', ""]
    for name, entries in (("MACHINES", document["machines"]), ("OUTCOMES", outcomes)):
        lines += [f"{name}: dict[str, str] = {{", *(f'    "{key}": "{entries[key]}",' for key in sorted(entries)), "}"]
    Path(seen.__file__).write_text("\n".join(lines) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(description="Check the table of known ops against the real kernels.")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--adopt", type=Path, metavar="FILE", help="run nothing; record these results in the table")
    options = parser.parse_args()
    if options.adopt:
        adopt(json.loads(options.adopt.read_text()))
        print("Now run: make docs")
        return 0
    results = []
    for case in CASES:
        [each] = check([case])
        results.append(each)
        outcome = each.get("skipped") or f"{each.get('differing')}/{REPEATS} differ; flag: {each.get('flag')}"
        print(f"{case.row:<26}{case.name:<25}{case.expected:<9}{outcome}  {each['problem'] or ''}".rstrip(), flush=True)
    problems = sum(each["problem"] is not None for each in results)
    print(f"{len(results)} cases, {sum('differing' in each for each in results)} repeated, {problems} with a problem")
    if options.json:
        document = {"schema_version": 1, "machines": _machines(), "results": results}
        options.json.write_text(json.dumps(document, indent=1) + "\n")
    return int(problems > 0)


if __name__ == "__main__":
    sys.exit(main())
