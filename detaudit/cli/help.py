"""Lays out --help as plain text: options under what one wants to do, then examples."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

from detaudit.terms import StrEnum

# The help of each argument, by its name. Under click 8.5, a typer before 0.26 loses what it was given.
ARGUMENTS: dict[str, str] = {}


class Heading(StrEnum):
    """The groups of options, in the order in which they are shown."""

    RUN = "Choosing what to run"
    READ = "Choosing what to read"
    REPEAT = "Controlling the runs"
    ATTACK = "Auditing an attack"
    ACCEPT = "Accepting differences"
    LOOK = "Looking closer and fixing"
    SAVE = "Choosing what to save"
    WRITE = "Writing reports"
    SHOW = "Changing what is shown"
    HELP = "Getting help"


class _Layout:
    """The context and the formatter are click's, whose home depends on the version of typer."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows: dict[Heading, list[tuple[str, str]]] = {heading: [] for heading in Heading}
        for parameter in ctx.command.params:
            is_argument = parameter.param_type_name == "argument"
            row = (parameter.metavar, ARGUMENTS[parameter.metavar]) if is_argument else parameter.get_help_record(ctx)
            rows[parameter.rich_help_panel].append(row)
        rows[Heading.HELP].append(("-h, --help", "Show this text."))
        for heading in filter(rows.get, Heading):
            with formatter.section(heading):
                formatter.write_dl(rows[heading])

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """The epilog holds an example on each line. They are not wrapped, so that they can be copied."""
        with formatter.section("Examples"):
            for example in ctx.command.epilog.splitlines():
                formatter.write(f"  {example}\n")


class Command(_Layout, TyperCommand):
    """One command."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Show the arguments as they were declared; typer would add brackets and dots of its own."""
        return ["[OPTIONS]", *(str(each.metavar) for each in self.params if each.param_type_name == "argument")]


class TopLevel(_Layout, TyperGroup):
    """`detaudit` itself, whose help lists the commands first."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        self.format_commands(ctx, formatter)
        super().format_options(ctx, formatter)
