"""The edit that adds a missing wait goes beside a whole statement, and never into the middle of one."""

from types import SimpleNamespace

import pytest

from detaudit.causes.streams import add_wait
from detaudit.terms import Frame, Phase
from detaudit.trace.sites import Kind, Site

TEXT = """\
def load(x):
    y = move(
        x.to(device),
    )
    return stack(
        [y.to(device)]
    )
"""


@pytest.mark.parametrize(
    ("line", "after_work", "where", "code"),
    [
        (3, False, "before train.py:2", "wait()"),
        (3, True, "after train.py:4", "wait()"),
        (6, True, "in place of the `return` at train.py:5", "queued = stack([y.to(device)])\nwait()\nreturn queued"),
    ],
)
def test_a_wait_goes_beside_the_statement_of_its_line(tmp_path, monkeypatch, line, after_work, where, code):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "train.py"
    path.write_text(TEXT)
    site = Site(kind=Kind.OP, op="aten.copy_", phase=Phase.FORWARD, stack=(Frame(file=str(path), line=line),))
    race = SimpleNamespace(
        site=site, earlier=site, wait="wait()", waits_after_work=after_work, in_autograd=False, queued_by=None
    )
    (edit,) = add_wait(SimpleNamespace(race=race)).edits
    assert (edit.where, edit.code) == (where, code)
