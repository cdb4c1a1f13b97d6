"""Declares the options, in the sets that commands share.

Most numbers are taken as text, so that the spec validates them and words their errors.
"""

from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from detaudit.cli.help import ARGUMENT_HELP, Heading
from detaudit.report.formats.table import FORMATS


def key(flag: str) -> str:
    """Return the name under which a command gets the flag's value, such as `max_rounds` for `--max-rounds`."""
    return flag.partition("/")[0].removeprefix("--").replace("-", "_")


def argument(heading: Heading, metavar: str, help: str) -> Any:
    """Declare a positional argument, for use in `Annotated`."""
    ARGUMENT_HELP[metavar] = help
    return typer.Argument(metavar=metavar, rich_help_panel=heading)


def _option(heading: Heading, usage: str, help: str, kind: Any = str | None, default: object = None) -> Parameter:
    """Declare one option, as a keyword parameter for a command's signature.

    `usage` is as in `--runs N` or `--output -o DIR`. Without a word for a value, the option is a switch.
    """
    flags = usage.split()
    metavar = None
    if not flags[-1].startswith("-"):
        metavar = flags.pop()
    elif "/" in usage:
        # A switch with an opposite defaults to None, which leaves the choice to the spec.
        kind = bool | None
    else:
        kind = bool
        default = False
    option = typer.Option(*flags, metavar=metavar, help=help, show_default=False, rich_help_panel=heading)
    return Parameter(key(flags[0]), Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


Program = Annotated[
    list[str] | None,
    argument(Heading.RUN, "PROGRAM [ARGS]...", "train.py, `-m package`, or after `--` any command that starts Python."),
]
TARGETS = "file.py, file.py:NAME or package.module:NAME."

MODEL = (
    _option(
        Heading.RUN,
        "--input SHAPE[:DTYPE]",
        "One for each input, as in 1x3x256x256 or 2x16:int64:0..100.",
        list[str] | None,
    ),
    _option(
        Heading.RUN,
        "--init-arg [NAME=]VALUE",
        "One for each argument of the class or factory, as in resnet18 or num_classes=10.",
        list[str] | None,
    ),
    _option(
        Heading.RUN, "--loop NAME", "forward, backward, train or attack. Default: the file's step(), else backward."
    ),
    _option(Heading.RUN, "--steps K", "Loop length. Default 1, or 10 for train and attack."),
    _option(Heading.RUN, "--mode train|eval", "Default: as the file left the model."),
    _option(Heading.RUN, "--device DEVICE", "auto, cpu, cuda, cuda:1, ... Default auto."),
    _option(
        Heading.RUN,
        "--vary CHANGE",
        "Compare with a variant: batch, compile, model=TARGET, device=cpu, autocast=bfloat16, flags.threads=1.",
        list[str] | None,
    ),
    _option(Heading.REPEAT, "--seed N", "The seed of every run. Default 0."),
    _option(Heading.REPEAT, "--fresh", "Start a new interpreter for each run, not only for the first and the last."),
    _option(Heading.ATTACK, "--attack METHOD", "fgsm, bim, pgd or mim. Implies --loop attack."),
    _option(Heading.ATTACK, "--eps X", "The attack's radius, as in 8/255."),
    _option(Heading.ATTACK, "--step-size X", "The attack's step size."),
)
PROGRAM = (
    _option(Heading.RUN, "--steps K", "Stop the program after K steps."),
    _option(
        Heading.RUN,
        "--step-on EVENT",
        "What ends a step: optimizer, backward or forward. Default: optimizer once one exists, else backward.",
    ),
)
VARY_PROGRAM = _option(
    Heading.RUN,
    "--vary CHANGE",
    "Compare with a variant: 'args=--resume last.pt', env.NAME=VALUE, python=PATH or script=COMMAND.",
    list[str] | None,
)
LIMITS = (
    _option(Heading.REPEAT, "--timeout SECONDS", "Limit for loading, and for each run."),
    _option(Heading.REPEAT, "--keep-limit SIZE", "The most to keep of files that the runs change. Default 5GB."),
)
REPORTING = (
    *(_option(Heading.WRITE, f"--{name} FILE", row.help, Path | None) for name, row in FORMATS.items()),
    _option(Heading.SHOW, "--verbose -v", "Unfold everything: each layer, frame and figure."),
    _option(
        Heading.SHOW, "--color WHEN", "auto, always or never. Default auto.", Literal["auto", "always", "never"], "auto"
    ),
)
AUDITING = (
    _option(Heading.RUN, "--config FILE", "A YAML spec. Flags override it.", Path | None),
    _option(Heading.REPEAT, "--runs N", "Repeats: 2 or more. Default 5 for a model, 3 for a script, 2 with --vary."),
    *LIMITS,
    _option(
        Heading.REPEAT, "--restore-files/--no-restore-files", "Put back every file that the runs change. Default on."
    ),
    _option(
        Heading.REPEAT, "--keep-outputs DIR", "Keep what the first run wrote, and later files that differ.", Path | None
    ),
    _option(
        Heading.REPEAT,
        "--allow-uploads",
        "Let every run log to W&B, MLflow or Comet, and push to the Hugging Face Hub.",
    ),
    _option(Heading.ACCEPT, "--atol X", "Absolute tolerance. With no tolerance, results must be bit-exact."),
    _option(Heading.ACCEPT, "--rtol X", "Tolerance relative to the first run's value."),
    _option(Heading.ACCEPT, "--max-fraction X", "The share of a tensor's elements that may exceed them."),
    _option(
        Heading.ACCEPT,
        "--allow CAUSE",
        "Accept the findings of a cause, such as rounding. Repeatable.",
        list[str] | None,
    ),
    _option(Heading.ACCEPT, "--baseline FILE", "Accept the findings in FILE.", Path | None),
    _option(Heading.ACCEPT, "--update-baseline", "Write today's findings to the baseline, and exit 0."),
    _option(Heading.LOOK, "--quick", "Stop at the first difference and name it, with no proof or sizes."),
    _option(Heading.LOOK, "--budget SECONDS", "After this long, report what is known so far. So does Ctrl-C."),
    _option(
        Heading.LOOK, "--depth DEPTH", "What to record: steps, layers or ops. Default auto: ops where they are needed."
    ),
    _option(Heading.LOOK, "--fix", "Try remedies, and report those that made the runs identical. Edits no file."),
    _option(Heading.LOOK, "--repro DIR", "Write a standalone script for each kernel origin.", Path | None),
    _option(
        Heading.LOOK,
        "--forecast cuda[:GPU]",
        "Also list what is expected to diverge on CUDA, or on one GPU: cuda:a100.",
    ),
    _option(Heading.LOOK, "--max-rounds N", "The most rounds of holding origins fixed. Default 10."),
    *REPORTING,
    _option(Heading.SHOW, "--quiet -q", "Show no progress."),
)
RECORDING = (
    _option(
        Heading.SAVE,
        "--clock-from DIR",
        "Give the run that recording's clock, so that times do not differ.",
        Path | None,
    ),
    _option(Heading.SAVE, "--output -o DIR", "The folder to record into.", Path, Parameter.empty),
    _option(
        Heading.SAVE, "--depth DEPTH", "steps, layers or ops. Default ops. steps is cheap enough for real training."
    ),
    _option(Heading.SAVE, "--ops-from STEP", "Record ops from this step on, and only results before it.", int | None),
    _option(Heading.SAVE, "--overwrite", "Replace the recording in DIR."),
    _option(Heading.SAVE, "--node NAME", "Add this node to a shared folder."),
    _option(Heading.SAVE, "--portable", "Slower; lets `diff` compare a CPU with a GPU."),
)
SPEC_OUTPUT = _option(Heading.SAVE, "--output -o FILE", "Where to. Default detaudit.yaml.", Path, Path("detaudit.yaml"))
