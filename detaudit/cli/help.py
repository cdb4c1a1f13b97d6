"""Lays out --help as plain text: the options grouped by what the user wants to do, and then examples."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

from detaudit.terms import StrEnum

# This keeps each argument's help by its metavar, since typer before 0.26 loses that text under click 8.5.
ARGUMENT_HELP: dict[str, str] = {}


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
    """The help layout that the commands share.

    The context and the formatter are click's. They are typed as Any, since their module depends on typer's version.
    """

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows: dict[Heading, list[tuple[str, str]]] = {heading: [] for heading in Heading}
        for parameter in ctx.command.params:
            if _is_argument(parameter):
                row = (parameter.metavar, ARGUMENT_HELP[parameter.metavar])
            else:
                row = parameter.get_help_record(ctx)
            rows[parameter.rich_help_panel].append(row)
        rows[Heading.HELP].append(("-h, --help", "Show this text."))
        for heading in Heading:
            if rows[heading]:
                with formatter.section(heading):
                    formatter.write_dl(rows[heading])

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """Write the examples, one for each line of the epilog. They are not wrapped, so that they can be copied."""
        with formatter.section("Examples"):
            for example in ctx.command.epilog.splitlines():
                formatter.write(f"  {example}\n")


class Command(_Layout, TyperCommand):
    """One command."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Show the arguments as they were declared; typer would add brackets and dots of its own."""
        arguments = [str(parameter.metavar) for parameter in self.params if _is_argument(parameter)]
        return ["[OPTIONS]", *arguments]


class TopLevel(_Layout, TyperGroup):
    """`detaudit` itself, whose help lists the commands first."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        self.format_commands(ctx, formatter)
        super().format_options(ctx, formatter)


def _is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")
