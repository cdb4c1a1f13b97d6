"""The edit that seeds a generator is spelled as the user's own line is."""

from types import SimpleNamespace

import pytest

from detaudit.causes.edits import seed
from detaudit.causes.shared import private_generator
from detaudit.terms import Frame, Phase
from detaudit.trace.sites import Kind, Seeded, Seeding, Site


def edits_for(folder, text, call):
    """For a draw on the last line. With a `call`, that seeded its generator on the first."""
    (path := folder / "train.py").write_text(text)
    first, last = (Frame(file=str(path), line=line, user=True) for line in (1, len(text.splitlines())))
    seeding = Seeding(family="numpy", how=Seeded.ENTROPY, call=call, stack=(first,) if call else ())
    draw = Site(kind=Kind.DRAW, op="random", phase=Phase.DATA, stack=(last,), seeding=seeding)
    return [(edit.where.partition(" at ")[0], edit.code) for edit in seed(SimpleNamespace(first_draw=draw)).edits]


def test_a_call_that_has_its_seed_already_gets_no_edit(tmp_path):
    text = "rng = default_rng() if fresh else default_rng(0)\nrng.random()"
    assert edits_for(tmp_path, text, "numpy.random.default_rng") == [("in place of `default_rng()`", "default_rng(0)")]


@pytest.mark.parametrize(
    ("text", "where", "code"),
    [
        ("g.seed()\nh.seed()\ntorch.rand(2, generator=g)", "in place of `g.seed()`", "g.manual_seed(0)"),
        ("g.seed()\ng.manual_seed(1)\ntorch.rand(2, generator=g)", "in place of `g.seed()`", "g.manual_seed(0)"),
        (
            "torch.rand(2, generator=self.g)",
            "in place of the seeding of the generator that is drawn from",
            "self.g.manual_seed(0)",
        ),
        ("library.sample(2)", "on the generator that is drawn from", ".manual_seed(0)"),
    ],
)
def test_a_generator_that_is_seeded_out_of_sight_is_found_in_the_source(tmp_path, text, where, code):
    assert edits_for(tmp_path, text, "") == [(where, code)]


@pytest.mark.parametrize("spelling", ["torch.rand(3)", "torch.rand(3, generator=shared)"])
def test_a_private_generator_takes_the_place_of_a_shared_one(tmp_path, spelling):
    (path := tmp_path / "train.py").write_text(spelling)
    stack = (Frame(file=str(path), line=1, user=True),)
    draw = Site(kind=Kind.OP, op="aten.rand", phase=Phase.DATA, stack=stack, random=True, pooled=True)
    fix = private_generator(SimpleNamespace(site=draw, counterpart=None))
    assert fix.edits[-1].code == "torch.rand(3, generator=rng_1)"
