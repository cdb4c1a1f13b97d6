"""The commands. Each imports what it needs when it runs, so that --help is quick."""

import functools
import gc
import inspect
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, ParamSpec

import typer

import detaudit
from detaudit.cli import options as o
from detaudit.cli.help import Command, Heading, TopLevel
from detaudit.errors import DetauditError, RunError, UsageError

BAD_USAGE, NO_ANSWER, INTERRUPTED = 2, 3, 130
# A program rarely has these flags. Among its arguments they were probably meant for detaudit, so they get a note.
_RARELY_A_PROGRAMS = {"--baseline", "--fix", "--forecast", "--html", "--junit", "--markdown", "--sarif", "--vary"}
Parameters = ParamSpec("Parameters")

app = typer.Typer(
    cls=TopLevel,
    help="Find where and why two seeded PyTorch runs disagree.",
    epilog="detaudit run model.py --input 1x3x256x256\ndetaudit script train.py --lr 3e-4\ndetaudit script --help",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


class _Terminated(BaseException):
    """Raised on SIGTERM or SIGHUP, to end a command with no report but still clean up its processes and folders."""


def _terminate(*_: object) -> None:
    raise _Terminated


def exits(command: Callable[Parameters, int]) -> Callable[Parameters, None]:
    """Wrap a command so that it exits with the status that it returns, or with one that fits its error.

    Status 1 means that runs differ, so no error may exit with it.
    """

    @functools.wraps(command)
    def guarded(*args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
        try:
            status = command(*args, **kwargs)
        except (KeyboardInterrupt, _Terminated):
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


def _command(
    *, options: Sequence[inspect.Parameter] = (), examples: Sequence[str], takes_a_program: bool = False
) -> Callable[[Callable[..., int]], object]:
    """Return a decorator that registers a command with typer.

    The function's positional parameters are the command's arguments, and it gets `options` by keyword. With
    `takes_a_program`, everything after the first argument belongs to that program.
    """

    def register(function: Callable[..., int]) -> object:
        guarded = exits(function)
        own = inspect.signature(function).parameters.values()
        parameters = [*(each for each in own if each.kind is each.POSITIONAL_OR_KEYWORD), *options]
        # Typer reads both of these to learn what a command takes.
        guarded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        guarded.__annotations__ = {each.name: each.annotation for each in parameters}
        settings = {"allow_interspersed_args": not takes_a_program}
        return app.command(cls=Command, epilog="\n".join(examples), context_settings=settings)(guarded)

    return register


def _complain(text: str, status: int) -> int:
    print(text, file=sys.stderr)
    return status


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"detaudit {detaudit.__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.", rich_help_panel=Heading.HELP)
    ] = False,
) -> None:
    pass


@_command(
    options=[*o.MODEL, *o.AUDITING],
    examples=[
        "detaudit run model.py --input 1x3x256x256",
        "detaudit run model.py:Net --input 8x3x32x32 --loop train --steps 20 --fix",
        "detaudit run timm:create_model --init-arg resnet18 --input 2x3x224x224",
        "detaudit run model.py --vary batch --allow rounding",
        "detaudit run --config audit.yaml --atol 1e-6 --html report.html",
    ],
)
def run(target: Annotated[str | None, o.argument(Heading.RUN, "[TARGET]", o.TARGETS)] = None, **flags: Any) -> int:
    """Audit a model."""
    from detaudit.cli.auditing import audit_command
    from detaudit.spec.arguments import init_keys

    if arguments := flags.pop("init_arg"):
        flags |= init_keys(arguments)
        # The arguments are part of the name, or else all models of one factory would have the same name.
        if target and not flags["config"]:
            flags["name"] = f"{target}({', '.join(arguments)})"
    settings = {"method": flags.pop("attack"), "eps": flags.pop("eps"), "step_size": flags.pop("step_size")}
    given = {name: value for name, value in settings.items() if value is not None}
    return audit_command({"model": target, "inputs": flags.pop("input"), "attack": given or None, **flags})


@_command(
    options=[*o.PROGRAM, o.VARY_PROGRAM, *o.AUDITING],
    examples=[
        "detaudit script train.py --lr 3e-4",
        "detaudit script --steps 20 --json report.json -m package.train --epochs 1",
        "detaudit script --vary 'args=--resume last.pt' train.py",
        "detaudit script -- torchrun --nproc-per-node 2 train.py",
    ],
    takes_a_program=True,
)
def script(program: o.Program = None, **flags: Any) -> int:
    """Audit a whole program, unmodified.

    Everything after the program's name belongs to the program.
    """
    from detaudit.cli.auditing import audit_command

    if not program and not flags["config"]:
        raise UsageError("nothing to audit: name a program, or a spec with --config")
    for flag in sorted(_RARELY_A_PROGRAMS & {word.partition("=")[0] for word in program or ()}):
        print(f"note: {flag} goes to the program; if it is meant for detaudit, put it first", file=sys.stderr)
    return audit_command({"script": program or None, **flags})


@_command(
    options=[*o.PROGRAM, *o.LIMITS, *o.RECORDING],
    examples=[
        "detaudit record -o before --steps 20 train.py --lr 3e-4",
        "detaudit record -o night --depth steps train.py",
    ],
    takes_a_program=True,
)
def record(
    program: o.Program = None,
    *,
    output: Path,
    overwrite: bool,
    node: str | None,
    portable: bool,
    ops_from: int | None,
    clock_from: Path | None,
    **flags: Any,
) -> int:
    """Save one run of a program, op by op or step by step."""
    from detaudit import recording
    from detaudit.spec.load import load_specs

    if not program:
        raise UsageError("nothing to record: name a program")
    given = {name: value for name, value in flags.items() if value is not None}
    (spec,) = load_specs(None, {"script": program, **given})
    recording.record(
        spec, output, node=node, portable=portable, overwrite=overwrite, ops_from=ops_from, clock_from=clock_from
    )
    print(f"recorded into {output}; compare it with `detaudit diff {output} OTHER`")
    return 0


@_command(options=o.REPORTING, examples=["detaudit diff before after --html report.html"])
def diff(
    first: Annotated[Path, o.argument(Heading.READ, "DIR_A", "A folder that `detaudit record` wrote.")],
    second: Annotated[Path, o.argument(Heading.READ, "DIR_B", "The one to compare it with.")],
    **flags: Any,
) -> int:
    """Compare two saved runs, from other commits, machines or flags."""
    from detaudit.cli.output import Output
    from detaudit.diff import diff as diff_recordings
    from detaudit.trace.recording import files_of

    return Output.from_flags(flags, [*files_of(first), *files_of(second)]).deliver([diff_recordings(first, second)])


@_command(
    options=o.REPORTING,
    examples=["detaudit report report.json --verbose", "detaudit report report.json --html report.html"],
)
def report(
    saved: Annotated[Path, o.argument(Heading.READ, "REPORT.json", "A report that --json wrote.")], **flags: Any
) -> int:
    """Draw a saved report again, in any format."""
    from detaudit.cli.output import Output
    from detaudit.report.formats.json_format import read

    reports = read(saved)
    Output.from_flags(flags, [saved], source=saved).deliver(reports)
    return 0


@_command(examples=["detaudit explain kernel", "detaudit explain index_add"])
def explain(
    topic: Annotated[str | None, o.argument(Heading.READ, "[CAUSE|OP]", "Leave it out to list the causes.")] = None,
) -> int:
    """Say more about a cause or an op."""
    from detaudit.cli.explain import explanation

    print(explanation(topic))
    return 0


@_command(options=[o.SPEC_OUTPUT], examples=["detaudit init model.py:Net -o audit.yaml"])
def init(target: Annotated[str, o.argument(Heading.RUN, "TARGET", o.TARGETS)], *, output: Path) -> int:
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
    # Imports and traces make many objects and few cycles, so the collector can run less often.
    gc.set_threshold(50_000)
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is signal.SIG_DFL:
            signal.signal(ending, _terminate)
    app(_mark_module(sys.argv[1:]), prog_name="detaudit")
