"""The commands. Each imports what it needs when it runs, so that --help is quick."""

import functools
import gc
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, ParamSpec

import typer

import detaudit
from detaudit.cli import options as o
from detaudit.errors import DetauditError, RunError, UsageError

BAD_USAGE, NO_ANSWER, INTERRUPTED = 2, 3, 130
_TAKES_A_PROGRAM = {"allow_interspersed_args": False}
Parameters = ParamSpec("Parameters")

app = typer.Typer(
    help="Find where and why two seeded PyTorch runs disagree.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def exits(command: Callable[Parameters, int]) -> Callable[Parameters, None]:
    """Status 1 means that runs differ, so no error may leave with it."""

    @functools.wraps(command)
    def guarded(*args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
        try:
            status = command(*args, **kwargs)
        except KeyboardInterrupt:
            status = _complain("interrupted", INTERRUPTED)
        except UsageError as error:
            status = _complain(f"error: {error}", BAD_USAGE)
        except DetauditError as error:
            details = f"{error.details}\n" if isinstance(error, RunError) and error.details else ""
            status = _complain(f"{details}error: {error}", NO_ANSWER)
        except OSError as error:
            status = _complain(f"error: {error}", NO_ANSWER)
        except Exception:
            status = _complain(f"{traceback.format_exc()}error: detaudit itself failed; please report this", NO_ANSWER)
        raise typer.Exit(status)

    return guarded


def _complain(text: str, status: int) -> int:
    print(text, file=sys.stderr)
    return status


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"detaudit {detaudit.__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
@exits
def run(
    target: Annotated[str | None, typer.Argument(help="file.py, file.py:NAME or package.module:NAME.")] = None,
    config: o.Config = None,
    inputs: o.Inputs = None,
    loop: o.Loop = None,
    steps: o.LoopSteps = None,
    runs: o.Runs = None,
    device: o.Device = None,
    fresh: o.Fresh = False,
    mode: o.Mode = None,
    seed: o.Seed = None,
    attack: o.Attack = None,
    eps: o.Eps = None,
    step_size: o.StepSize = None,
    depth: o.Depth = None,
    timeout: o.Timeout = None,
    keep_limit: o.KeepLimit = None,
    atol: o.Atol = None,
    rtol: o.Rtol = None,
    max_fraction: o.MaxFraction = None,
    baseline: o.Baseline = None,
    update_baseline: o.UpdateBaseline = False,
    forecast: o.Forecast = None,
    fix: o.Fix = False,
    repro: o.Repro = None,
    max_rounds: o.MaxRounds = None,
    json: o.Json = None,
    html: o.Html = None,
    junit: o.Junit = None,
    sarif: o.Sarif = None,
    markdown: o.Markdown = None,
    verbose: o.Verbose = False,
    quiet: o.Quiet = False,
    color: o.Color = "auto",
) -> int:
    """Audit a model."""
    flags = dict(locals())
    from detaudit.cli.auditing import audit_command

    settings = {"method": flags.pop("attack"), "eps": flags.pop("eps"), "step_size": flags.pop("step_size")}
    given = {name: value for name, value in settings.items() if value is not None}
    return audit_command({"model": flags.pop("target"), "attack": given or None, **flags})


@app.command(context_settings=_TAKES_A_PROGRAM)
@exits
def script(
    program: o.Program = None,
    config: o.Config = None,
    steps: o.StopAfter = None,
    step_on: o.StepOn = None,
    runs: o.Runs = None,
    timeout: o.Timeout = None,
    restore_files: o.RestoreFiles = False,
    keep_limit: o.KeepLimit = None,
    atol: o.Atol = None,
    rtol: o.Rtol = None,
    max_fraction: o.MaxFraction = None,
    baseline: o.Baseline = None,
    update_baseline: o.UpdateBaseline = False,
    forecast: o.Forecast = None,
    fix: o.Fix = False,
    repro: o.Repro = None,
    max_rounds: o.MaxRounds = None,
    json: o.Json = None,
    html: o.Html = None,
    junit: o.Junit = None,
    sarif: o.Sarif = None,
    markdown: o.Markdown = None,
    verbose: o.Verbose = False,
    quiet: o.Quiet = False,
    color: o.Color = "auto",
) -> int:
    """Audit a whole program, unmodified.

    Everything after the program's name belongs to the program.
    """
    flags = dict(locals())
    from detaudit.cli.auditing import audit_command

    if not program and not config:
        raise UsageError("nothing to audit: name a program, or a spec with --config")
    return audit_command({"script": flags.pop("program") or None, **flags})


@app.command(context_settings=_TAKES_A_PROGRAM)
@exits
def record(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to record into.")],
    program: o.Program = None,
    steps: o.StopAfter = None,
    step_on: o.StepOn = None,
    timeout: o.Timeout = None,
    keep_limit: o.KeepLimit = None,
    portable: Annotated[bool, typer.Option("--portable", help="Slower; lets `diff` compare a CPU with a GPU.")] = False,
    node: Annotated[str | None, typer.Option(metavar="NAME", help="Add this node to a shared folder.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the recording in DIR.")] = False,
) -> int:
    """Save one run of a program, op by op."""
    from detaudit import recording
    from detaudit.spec.load import load_specs

    if not program:
        raise UsageError("nothing to record: name a program")
    flags = {"script": program, "steps": steps, "step_on": step_on, "timeout": timeout, "keep_limit": keep_limit}
    (spec,) = load_specs(None, {name: value for name, value in flags.items() if value is not None})
    recording.record(spec, output, node=node, portable=portable, overwrite=overwrite)
    print(f"recorded into {output}; compare it with `detaudit diff {output} OTHER`")
    return 0


@app.command()
@exits
def diff(
    first: Annotated[Path, typer.Argument(metavar="DIR_A")],
    second: Annotated[Path, typer.Argument(metavar="DIR_B")],
    json: o.Json = None,
    html: o.Html = None,
    junit: o.Junit = None,
    sarif: o.Sarif = None,
    markdown: o.Markdown = None,
    verbose: o.Verbose = False,
    color: o.Color = "auto",
) -> int:
    """Compare two saved runs, from other commits, machines or flags."""
    flags = dict(locals())
    from detaudit import diff as recordings
    from detaudit.cli.output import Output
    from detaudit.trace.recording import files_of

    return Output.from_flags(flags, [*files_of(first), *files_of(second)]).deliver([recordings.diff(first, second)])


@app.command()
@exits
def report(
    saved: Annotated[Path, typer.Argument(metavar="REPORT.json")],
    json: o.Json = None,
    html: o.Html = None,
    junit: o.Junit = None,
    sarif: o.Sarif = None,
    markdown: o.Markdown = None,
    verbose: o.Verbose = False,
    color: o.Color = "auto",
) -> int:
    """Draw a saved report again, in any format."""
    flags = dict(locals())
    from detaudit.cli.output import Output
    from detaudit.report.json_format import read

    reports = read(saved)
    Output.from_flags(flags, [saved], source=saved).deliver(reports)
    return 0


@app.command()
@exits
def explain(topic: Annotated[str | None, typer.Argument(metavar="[CAUSE|OP]")] = None) -> int:
    """Say more about a cause, such as `kernel`, or an op, such as `index_add`."""
    from detaudit.cli.explain import explanation

    print(explanation(topic))
    return 0


@app.command()
@exits
def init(
    target: Annotated[str, typer.Argument(help="file.py, file.py:NAME or package.module:NAME.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Where to.")] = Path("detaudit.yaml"),
) -> int:
    """Write a commented starter spec for a model."""
    from detaudit.files import check_path, write_atomically
    from detaudit.spec.starter import starter_spec

    if output.is_file():
        raise UsageError(f"{output} exists; choose another name with -o")
    check_path(output, "-o")
    write_atomically(output, starter_spec(target, output.absolute().parent))
    print(f"wrote {output}; audit with `detaudit run --config {output}`", file=sys.stderr)
    return 0


def _mark_module(words: list[str]) -> list[str]:
    """Put `--` before a program given as `-m package`, so that its arguments stay its own."""
    if words[:1] not in (["script"], ["record"]):
        return words
    command = typer.main.get_command(app).commands[words[0]]  # type: ignore[attr-defined]
    valued = {flag for option in command.params if not getattr(option, "is_flag", True) for flag in option.opts}
    index = 1
    while index < len(words) and words[index].startswith("-") and words[index] not in ("-m", "--"):
        index += 2 if words[index] in valued else 1
    return [*words[:index], "--", *words[index:]] if words[index : index + 1] == ["-m"] else words


def main() -> None:
    gc.set_threshold(50_000)  # imports and traces make many objects and few cycles
    # Ending like Ctrl-C removes the child processes and the temporary folder.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is signal.SIG_DFL:
            signal.signal(ending, signal.default_int_handler)
    app(_mark_module(sys.argv[1:]), prog_name="detaudit")
