"""The command: runs many trials side by side, and sums them up."""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch

from soak import program
from soak.cuda import program as cuda_program
from soak.judge import Wrong
from soak.launch import interrupted
from soak.trial import TIMEOUT, Outcome, trial

SERIES = {"cpu": program.generate, "cuda": cuda_program.generate}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def numbers(text: str) -> list[int]:
    return sorted({int(number) for number in text.split(",")})


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m soak", description="Audits generated programs and judges the answers.")
    parser.add_argument("--programs", type=positive, default=300, metavar="N", help="how many (default: 300)")
    parser.add_argument("--device", choices=SERIES, default="cpu", help="where the programs train (default: cpu)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="which series of programs (default: 0)")
    parser.add_argument("--start", type=int, default=0, metavar="N", help="the first program's number (default: 0)")
    parser.add_argument("--only", type=numbers, metavar="N,N", help="just these programs")
    parser.add_argument("--jobs", type=positive, default=2, metavar="N", help="programs at a time (default: 2)")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the files of each wrong case in DIR/N")
    parser.add_argument("--timeout", type=positive, default=TIMEOUT, metavar="SECONDS", help="for a run or an audit")
    parser.add_argument("--preload", action="store_true", help="fork the runs of audits, to save importing torch")
    parser.add_argument("--show", type=int, metavar="N", help="print that program and its faults, and run nothing")
    options = parser.parse_args(argv)
    needs_cuda = options.device == "cuda" and options.show is None
    if needs_cuda and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; `make soak-cuda` runs on the simulated runtime")
    return options


def summary(outcomes: list[Outcome], seconds: float) -> str:
    lines = ["", "faults  programs  right  wrong  mean s"]
    for count in sorted({len(outcome.program.faults) for outcome in outcomes}):
        group = [outcome for outcome in outcomes if len(outcome.program.faults) == count]
        wrong = sum(bool(outcome.errors) for outcome in group)
        mean = sum(outcome.seconds for outcome in group) / len(group)
        lines.append(f"{count:6}  {len(group):8}  {len(group) - wrong:5}  {wrong:5}  {mean:6.1f}")
    lines.append("")
    for kind in Wrong:
        hit = sorted(outcome.program.number for outcome in outcomes if any(e.kind == kind for e in outcome.errors))
        lines.append(f"{kind:16}{len(hit):4}  {','.join(map(str, hit))}".rstrip())
    right = sum(not outcome.errors for outcome in outcomes)
    return "\n".join([*lines, "", f"{right} of {len(outcomes)} right, in {seconds / 60:.1f} min"])


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    generate = SERIES[options.device]
    if options.show is not None:
        print(generate(options.seed, options.show).listing(), end="")
        return 0
    chosen = options.only or range(options.start, options.start + options.programs)
    began = time.monotonic()
    outcomes = []
    pool = ThreadPoolExecutor(options.jobs)
    try:
        programs = [generate(options.seed, number) for number in chosen]
        jobs = [pool.submit(trial, each, options.keep, options.timeout, options.preload) for each in programs]
        for job in as_completed(jobs):
            outcomes.append(job.result())
            print(outcomes[-1], flush=True)
    except KeyboardInterrupt:
        interrupted.set()
    finally:
        pool.shutdown(cancel_futures=True)
    print(summary(outcomes, time.monotonic() - began))
    return 130 if interrupted.is_set() else int(any(outcome.errors for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
