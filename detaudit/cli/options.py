"""The options that several commands share. Numbers arrive as text, so that the spec words their errors."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer


def _text(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, show_default=False)


def _switch(*flags: str, help: str) -> Any:
    return typer.Option(*flags, help=help)


Config = Annotated[Path | None, _text("--config", "FILE", "A YAML spec. Flags override it.")]
Runs = Annotated[str | None, _text("--runs", "N", "Repeats: 2 or more. Default 5 for a model, 3 for a script.")]
Timeout = Annotated[str | None, _text("--timeout", "SECONDS", "Limit for loading, and for each run.")]
Atol = Annotated[str | None, _text("--atol", "X", "Absolute tolerance. With no tolerance, results must be bit-exact.")]
Rtol = Annotated[str | None, _text("--rtol", "X", "Tolerance relative to the first run's value.")]
MaxFraction = Annotated[
    str | None, _text("--max-fraction", "X", "The share of a tensor's elements that may exceed them.")
]
Baseline = Annotated[Path | None, _text("--baseline", "FILE", "Accept the findings in FILE.")]
UpdateBaseline = Annotated[
    bool, _switch("--update-baseline", help="Write today's findings to the baseline, and exit 0.")
]
Forecast = Annotated[str | None, _text("--forecast", "cuda", "Also list what is expected to diverge on CUDA.")]
Fix = Annotated[
    bool, _switch("--fix", help="Try remedies, and report those that made the runs identical. Edits no file.")
]
Repro = Annotated[Path | None, _text("--repro", "DIR", "Write a standalone script for each kernel origin.")]
MaxRounds = Annotated[str | None, _text("--max-rounds", "N", "The most rounds of holding origins fixed. Default 10.")]
KeepLimit = Annotated[
    str | None, _text("--keep-limit", "SIZE", "The most to keep of files that the runs change. Default 5GB.")
]

Loop = Annotated[
    str | None,
    _text("--loop", "NAME", "forward, backward, train or attack. Default: the file's step(), else backward."),
]
LoopSteps = Annotated[str | None, _text("--steps", "K", "Loop length. Default 1, or 10 for train and attack.")]
Inputs = Annotated[
    list[str] | None, _text("--input", "SHAPE[:DTYPE]", "One for each input, as in 1x3x256x256 or 2x16:int64:0..100.")
]
Device = Annotated[str | None, _text("--device", "DEVICE", "auto, cpu, cuda, cuda:1, ... Default auto.")]
Fresh = Annotated[bool, _switch("--fresh", help="Start a new interpreter for each run.")]
Mode = Annotated[str | None, _text("--mode", "train|eval", "Default: as the file left the model.")]
Seed = Annotated[str | None, _text("--seed", "N", "The seed of every run. Default 0.")]
Depth = Annotated[
    str | None, _text("--depth", "auto|layers|ops", "What to record. auto: layers, then ops if they differ.")
]
Attack = Annotated[str | None, _text("--attack", "METHOD", "fgsm, bim, pgd or mim. Implies --loop attack.")]
Eps = Annotated[str | None, _text("--eps", "X", "The attack's radius, as in 8/255.")]
StepSize = Annotated[str | None, _text("--step-size", "X", "The attack's step size.")]

Program = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="PROGRAM [ARGS]...", help="train.py, `-m package`, or after `--` any command that starts Python."
    ),
]
StopAfter = Annotated[str | None, _text("--steps", "K", "Stop the program after K steps.")]
RestoreFiles = Annotated[
    bool, _switch("--restore-files", help="After each run, undo what it wrote in the working folder.")
]
StepOn = Annotated[
    str | None,
    _text(
        "--step-on",
        "EVENT",
        "What ends a step: optimizer, backward or forward. Default: optimizer once one exists, else backward.",
    ),
]

Json = Annotated[Path | None, _text("--json", "FILE", "Write the report as JSON.")]
Html = Annotated[Path | None, _text("--html", "FILE", "Write the report as one offline page.")]
Junit = Annotated[Path | None, _text("--junit", "FILE", "Write JUnit XML.")]
Sarif = Annotated[Path | None, _text("--sarif", "FILE", "Write SARIF 2.1.0.")]
Markdown = Annotated[Path | None, _text("--markdown", "FILE", "Write Markdown, for a job summary.")]
Verbose = Annotated[bool, _switch("--verbose", "-v", help="List every layer and frame.")]
Quiet = Annotated[bool, _switch("--quiet", "-q", help="Show no progress.")]
Color = Annotated[Literal["auto", "always", "never"], typer.Option("--color", help="When to use colour.")]
