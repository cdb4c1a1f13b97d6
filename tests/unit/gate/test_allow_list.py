from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from sample_reports import NOISE, RACE

from detaudit.causes.table import Cause
from detaudit.gate.allow import apply_allow


def entry(**fields):
    return SimpleNamespace(**{"module": None, "op": None, "cause": None, "file": None, "reason": "known"} | fields)


def is_allowed(finding, folder=Path(), **fields):
    (marked,), warnings = apply_allow([finding], [entry(**fields)], folder)
    assert bool(warnings) != marked.allowed
    return marked.allowed


@pytest.mark.parametrize(
    "op",
    ["index_put", "index_put_", "aten.index_put", "aten::index_put_", "torch.ops.aten.index_put.default", "index_*"],
)
def test_an_op_may_be_spelled_in_any_usual_way(op):
    assert is_allowed(RACE, op=op)
    assert not is_allowed(replace(RACE, op="aten.index"), op=op)


def test_every_field_given_must_match():
    fields = {"module": "blocks.*.pool", "op": "index_put", "cause": Cause.KERNEL, "file": "models/*.py"}
    assert is_allowed(RACE, **fields)
    for key, other in {"module": "blocks.4", "op": "put", "cause": Cause.EXTENSION, "file": "other/*.py"}.items():
        assert not is_allowed(RACE, **fields | {key: other})


def test_a_star_does_not_match_what_is_absent():
    assert not is_allowed(NOISE, module="*")
    assert not is_allowed(NOISE, op="*")
    assert not is_allowed(replace(NOISE, file=None), file="*")
    assert is_allowed(NOISE, cause="random-state")


def test_the_empty_name_is_the_model_itself():
    assert is_allowed(replace(RACE, module="", modules=("",)), module="")
    assert not is_allowed(RACE, module="")
    assert not is_allowed(NOISE, module="")


def test_files_are_relative_to_the_specs_folder():
    assert is_allowed(RACE, Path("configs"), file="../models/net.py")
    assert not is_allowed(RACE, Path("configs"), file="models/net.py")
    assert is_allowed(RACE, Path("configs"), file="net.py")
    assert is_allowed(RACE, file="./models/net.py")
    assert is_allowed(RACE, file=Path("models/net.py").absolute())


def test_a_line_allowed_in_some_modules_still_fails_in_the_others():
    finding = replace(RACE, module="decoder.0", modules=("decoder.0", "encoder.0", "decoder.1"))
    (allowed, failing), warnings = apply_allow([finding], [entry(module="decoder.*")])
    assert (allowed.allowed, allowed.allowed_reason, allowed.modules) == (True, "known", ("decoder.0", "decoder.1"))
    assert (failing.allowed, failing.module, failing.modules) == (False, "encoder.0", ("encoder.0",))
    assert "from decoder.0" in failing.notes[-1]
    assert warnings == ()


def test_entries_together_may_cover_a_finding():
    finding = replace(RACE, module="a", modules=("a", "b[0]"))
    entries = [entry(module="a", reason="first"), entry(module="b[0]", reason="second"), entry(op="put")]
    marked, (warning,) = apply_allow([finding, NOISE], entries)
    assert marked == (replace(finding, allowed=True, allowed_reason="first; second"), NOISE)
    assert warning.startswith("allow entry 3 (op `put`) matched no finding")
