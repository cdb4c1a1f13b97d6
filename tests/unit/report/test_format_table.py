import runpy
import sys
import types

import pytest
import sample_reports as samples
import typer
from typer.testing import CliRunner

from detaudit import cli
from detaudit.cli.main import app
from detaudit.report.formats import json_format
from detaudit.report.formats.table import FORMATS, Format


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "saved.json"
    path.write_text(json_format.dumps([samples.DIVERGED]))
    return path


@pytest.mark.parametrize("name", FORMATS)
def test_each_flag_writes_its_format(saved, tmp_path, name):
    answer = CliRunner().invoke(app, ["report", str(saved), f"--{name}", str(tmp_path / "out")])
    assert answer.exit_code == 0, answer.output
    assert (tmp_path / "out").read_text() == FORMATS[name].render([samples.DIVERGED])


def test_a_row_and_a_renderer_are_all_that_a_new_format_needs(saved, tmp_path, monkeypatch):
    renderer = types.SimpleNamespace(dumps=lambda reports: reports[0].verdict.value)
    monkeypatch.setitem(sys.modules, "detaudit.report.formats.one_word", renderer)
    monkeypatch.setitem(FORMATS, "one-word", Format("one_word", "Write the verdict."))
    # Flags are declared on import, so build a second command line from the longer table.
    monkeypatch.setattr(cli, "options", types.SimpleNamespace(**runpy.run_path(cli.options.__file__)))
    longer = runpy.run_path(cli.main.__file__)["app"]

    commands = typer.main.get_command(longer).commands
    offering = {name for name, command in commands.items() if any("--one-word" in p.opts for p in command.params)}
    assert offering == {"run", "script", "diff", "report"}
    answer = CliRunner().invoke(longer, ["report", str(saved), "--one-word", str(tmp_path / "out")])
    assert answer.exit_code == 0, answer.output
    assert (tmp_path / "out").read_text() == "diverged"
