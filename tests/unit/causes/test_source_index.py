"""The index of a user's file, and the lines that it shows to feed a line."""

import textwrap

import pytest

from detaudit.causes.feeding import lines_feeding
from detaudit.trace.statements import Statements, spelled


def index(folder, text):
    path = folder / "train.py"
    path.write_text(textwrap.dedent(text).strip())
    return Statements(str(path))


def test_a_statement_is_found_on_each_of_its_lines_but_not_on_those_of_its_body(tmp_path):
    text = """
    for row in load(
        settings["path"], shuffle=flag
    ):
        self.rows[len(row)] = [cell * scale for cell in row]
    """
    statements = index(tmp_path, text)
    loop, body = statements.in_order()
    assert [statements.by_line[line] for line in (1, 2, 3, 4)] == [loop, loop, loop, body]
    assert [spelled(access) for access in loop.calls[0].arguments] == ["settings['path']", "flag"]
    assert [spelled(access) for access in body.assigns] == ["self.rows"]
    assert ("scale",) in body.reads and ("cell",) not in body.reads
    assert statements.loops_deciding(4) == [loop]


def test_a_call_is_found_by_its_name_and_line_and_keeps_its_spelling(tmp_path):
    text = """
    noise = (library
        .draw( 3 ))
    other = draw("a")
    """
    statements = index(tmp_path, text)
    assert [statements.spelling(call) for call in statements.calls(line=2)] == ["library.draw(3)"]
    assert [statements.spelling(call) for call in statements.calls(names=["draw"], line=3)] == ['draw("a")']


@pytest.mark.parametrize("content", [None, b"def broken(:", b"\xff\xfe = 1"])
def test_a_file_that_cannot_be_read_has_no_statements(tmp_path, content):
    path = tmp_path / "train.py"
    if content is not None:
        path.write_bytes(content)
    statements = Statements(str(path))
    assert not statements.by_line and not statements.calls() and statements.frame(1).source == ""


def test_a_very_long_expression_does_not_cost_the_rest_of_the_file(tmp_path):
    statements = index(tmp_path, f"total = {' + '.join(['term'] * 1100)}\ny = x * total")
    assert statements.by_line[2].reads == [("x",), ("total",)]


def test_the_lines_that_feed_a_line_come_nearest_first(tmp_path):
    text = """
    noise = random.random()
    label = random.choice("ab")
    def scaled(scale):
        return x * scale
    doubled = 2 * noise
    scaled(doubled)
    """
    feeding = list(lines_feeding(index(tmp_path, text), 4))
    assert feeding[:2] == [4, 6] and feeding.index(5) < feeding.index(1)
    assert 2 not in feeding
