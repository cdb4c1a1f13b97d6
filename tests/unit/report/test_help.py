import re
import shlex

import pytest
import typer
from typer.testing import CliRunner

from detaudit.cli.help import Heading
from detaudit.cli.main import _mark_module, app

TOP = typer.main.get_command(app)
PAGES = pytest.mark.parametrize("words", [[], *([name] for name in TOP.commands)], ids=" ".join)


def help_text(words):
    answer = CliRunner().invoke(app, [*words, "--help"], prog_name="detaudit", env={"COLUMNS": "80"})
    assert answer.exit_code == 0, answer.output
    return answer.output


def sections(words):
    return dict(re.findall(r"^(\w.*):\n((?:  .*\n)+)", help_text(words), re.MULTILINE))


def parse(example):
    """Parse as the real command does, and run nothing."""
    program, *words = shlex.split(example)
    name, *rest = _mark_module(words)
    assert program == "detaudit"
    return TOP.commands[name].make_context(name, rest).params


@PAGES
def test_each_command_has_examples_that_parse(words):
    examples = sections(words)["Examples"].splitlines()
    assert all(example.split()[1:][: len(words)] == words for example in examples)
    for example in examples:
        if example.endswith("--help"):
            help_text(example.split()[1:-1])
        else:
            assert parse(example)


def test_an_example_with_a_wrong_flag_would_be_noticed():
    with pytest.raises(Exception, match="No such option"):
        parse("detaudit run model.py --inptu 1x3")


@PAGES
def test_every_option_is_listed_once_under_a_heading(words):
    groups = {title: text for title, text in sections(words).items() if title not in ("Commands", "Examples")}
    assert set(groups) <= set(Heading)
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", "".join(groups.values()), re.MULTILINE)
    command = TOP.commands[words[0]] if words else TOP
    declared = [flag for each in command.params for flag in each.opts if flag.startswith("--")]
    assert sorted(listed) == sorted([*declared, "--help"])


@PAGES
def test_help_is_plain_text_within_80_columns(words):
    assert all(len(line) <= 80 and line.isascii() and line.isprintable() for line in help_text(words).splitlines())


def test_options_are_where_one_would_look_and_brackets_stay():
    groups = sections(["run"])
    assert "--input SHAPE[:DTYPE]" in groups[Heading.RUN]
    assert "--atol" in groups[Heading.ACCEPT]
    assert "--fix" in groups[Heading.LOOK]
    assert "--html" in groups[Heading.WRITE]
    assert help_text(["script"]).startswith("Usage: detaudit script [OPTIONS] PROGRAM [ARGS]...\n")
