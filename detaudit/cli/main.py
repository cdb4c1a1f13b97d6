"""The commands. Each imports what it needs when it runs, so that --help is quick."""

import atexit
import gc
import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import detaudit
from detaudit.cli import options
from detaudit.cli.exit_status import exits, raise_on_termination
from detaudit.cli.help import Command, Heading, TopLevel
from detaudit.errors import UsageError

# A program rarely has these flags. Among its arguments they were probably meant for detaudit, so they get a note.
_DISTINCTIVE_FLAGS = {"--baseline", "--fix", "--forecast", "--html", "--junit", "--markdown", "--sarif", "--vary"}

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


def _command(
    *, flags: Sequence[inspect.Parameter] = (), examples: Sequence[str], takes_a_program: bool = False
) -> Callable[[Callable[..., int]], object]:
    """Return a decorator that registers a command with typer.

    The function's positional parameters are the command's arguments, and it gets `flags` by keyword. With
    `takes_a_program`, everything after the first argument belongs to that program.
    """

    def register(function: Callable[..., int]) -> object:
        guarded = exits(function)
        declared = inspect.signature(function).parameters.values()
        arguments = [parameter for parameter in declared if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
        parameters = [*arguments, *flags]
        # Typer reads both of these to learn what a command takes.
        guarded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        guarded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        settings = {"allow_interspersed_args": not takes_a_program}
        return app.command(cls=Command, epilog="\n".join(examples), context_settings=settings)(guarded)

    return register


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"detaudit {detaudit.__version__}")
        raise typer.Exit


@app.callback()
def _top_level(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.", rich_help_panel=Heading.HELP)
    ] = False,
) -> None:
    # This function exists only to declare --version.
    pass


@_command(
    flags=[*options.MODEL, *options.AUDITING],
    examples=[
        "detaudit run model.py --input 1x3x256x256",
        "detaudit run model.py:Net --input 8x3x32x32 --loop train --steps 20 --fix",
        "detaudit run timm:create_model --init-arg resnet18 --input 2x3x224x224",
        "detaudit run model.py --vary batch --allow rounding",
        "detaudit run --config audit.yaml --atol 1e-6 --html report.html",
    ],
)
def run(
    target: Annotated[str | None, options.argument(Heading.RUN, "[TARGET]", options.TARGETS)] = None, **flags: Any
) -> int:
    """Audit a model."""
    from detaudit.cli.auditing import audit_command
    from detaudit.spec.arguments import init_keys

    if arguments := flags.pop("init_arg"):
        flags |= init_keys(arguments)
        # The arguments are part of the name, or else all models of one factory would have the same name.
        if target and not flags["config"]:
            flags["name"] = f"{target}({', '.join(arguments)})"
    attack = _given({"method": flags.pop("attack"), "eps": flags.pop("eps"), "step_size": flags.pop("step_size")})
    inputs = flags.pop("input")
    return audit_command({"model": target, "inputs": inputs, "attack": attack or None, **flags})


@_command(
    flags=[*options.PROGRAM, options.VARY_PROGRAM, *options.AUDITING],
    examples=[
        "detaudit script train.py --lr 3e-4",
        "detaudit script --steps 20 --json report.json -m package.train --epochs 1",
        "detaudit script --vary 'args=--resume last.pt' train.py",
        "detaudit script -- torchrun --nproc-per-node 2 train.py",
    ],
    takes_a_program=True,
)
def script(program: options.Program = None, **flags: Any) -> int:
    """Audit a whole program, unmodified.

    Everything after the program's name belongs to the program.
    """
    from detaudit.cli.auditing import audit_command

    if not program and not flags["config"]:
        raise UsageError("nothing to audit: name a program, or a spec with --config")
    program_flags = {word.partition("=")[0] for word in program or ()}
    for flag in sorted(_DISTINCTIVE_FLAGS & program_flags):
        print(f"note: {flag} goes to the program; if it is meant for detaudit, put it first", file=sys.stderr)
    return audit_command({"script": program or None, **flags})


@_command(
    flags=[*options.PROGRAM, *options.LIMITS, *options.RECORDING],
    examples=[
        "detaudit record -o before --steps 20 train.py --lr 3e-4",
        "detaudit record -o night --depth steps train.py",
    ],
    takes_a_program=True,
)
def record(
    program: options.Program = None,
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
    (spec,) = load_specs(None, {"script": program, **_given(flags)})
    recording.record(
        spec, output, node=node, portable=portable, overwrite=overwrite, ops_from=ops_from, clock_from=clock_from
    )
    print(f"recorded into {output}; compare it with `detaudit diff {output} OTHER`")
    return 0


@_command(flags=options.REPORTING, examples=["detaudit diff before after --html report.html"])
def diff(
    first: Annotated[Path, options.argument(Heading.READ, "DIR_A", "A folder that `detaudit record` wrote.")],
    second: Annotated[Path, options.argument(Heading.READ, "DIR_B", "The one to compare it with.")],
    **flags: Any,
) -> int:
    """Compare two saved runs, from other commits, machines or flags."""
    from detaudit.cli.output import Output
    from detaudit.diff import diff as diff_recordings
    from detaudit.trace.recording import files_of

    output = Output.from_flags(flags, [*files_of(first), *files_of(second)])
    return output.deliver([diff_recordings(first, second)])


@_command(
    flags=options.REPORTING,
    examples=["detaudit report report.json --verbose", "detaudit report report.json --html report.html"],
)
def report(
    saved: Annotated[Path, options.argument(Heading.READ, "REPORT.json", "A report that --json wrote.")], **flags: Any
) -> int:
    """Draw a saved report again, in any format."""
    from detaudit.cli.output import Output
    from detaudit.report.formats.json_format import read

    reports = read(saved)
    Output.from_flags(flags, [saved], source=saved).deliver(reports)
    return 0


@_command(examples=["detaudit explain kernel", "detaudit explain index_add"])
def explain(
    topic: Annotated[
        str | None, options.argument(Heading.READ, "[CAUSE|OP]", "Leave it out to list the causes.")
    ] = None,
) -> int:
    """Say more about a cause or an op."""
    from detaudit.cli.explain import explanation

    # It is one write, since a reader such as `head` may be gone before a second.
    sys.stdout.write(f"{explanation(topic)}\n")
    return 0


@_command(flags=[options.SPEC_OUTPUT], examples=["detaudit init model.py:Net -o audit.yaml"])
def init(target: Annotated[str, options.argument(Heading.RUN, "TARGET", options.TARGETS)], *, output: Path) -> int:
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
    flags_with_value = set()
    for option in command.params:
        if not getattr(option, "is_flag", True):
            flags_with_value.update(option.opts)
    index = 1
    while index < len(words):
        word = words[index]
        if word == "-m":
            return [*words[:index], "--", *words[index:]]
        if word == "--" or not word.startswith("-"):
            break
        index += 1
        if word in flags_with_value:
            index += 1
    return words


def main() -> None:
    # Imports and traces make many objects and few cycles, so the collector can run less often.
    gc.set_threshold(250_000)
    # Nothing of the command's needs a finalizer, so Python is spared its collections at exit.
    atexit.register(gc.freeze)
    raise_on_termination()
    app(_mark_module(sys.argv[1:]), prog_name="detaudit")
