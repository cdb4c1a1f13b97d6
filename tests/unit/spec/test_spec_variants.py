import pytest

from detaudit.errors import UsageError
from detaudit.spec.load import load_specs


@pytest.fixture
def load(tmp_path):
    for name in ("net.py", "port.py", "train.py"):
        (tmp_path / name).touch()

    def specs(text, **flags):
        (tmp_path / "audit.yaml").write_text(text)
        return load_specs(tmp_path / "audit.yaml", flags)

    return specs


def test_each_change_is_an_audit_and_only_batch_is_forward_only(load, tmp_path):
    text = "{model: net.py, loop: train, flags: {tf32: true}, vary: [batch, flags.threads: 1, model=port.py:Net]}"
    assert [(spec.loop, spec.variant.key, spec.variant.value) for spec in load(text)] == [
        ("forward", "batch", 0),
        ("train", "flags", {**load(text)[0].flags.model_dump(), "threads": 1}),
        ("train", "model", f"{tmp_path / 'port.py'}:Net"),
    ]


@pytest.mark.parametrize(
    ("change", "value"),
    [("args=--name 'a b' --lr=1", ["--name", "a b", "--lr=1"]), ("env.A=b=c", {"A": "b=c"}), ("env.A=", {"A": ""})],
)
def test_the_text_of_a_change_stays_text(load, change, value):
    assert load("script: train.py", vary=[change])[0].variant.value == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{model: net.py, vary: bach}", "did you mean `batch`"),
        ("{model: net.py, vary: args=-x}", "does not apply to a model"),
        ("{script: train.py, vary: batch}", "does not apply to a script"),
        ("{model: net.py, vary: flags.thread=1}", "did you mean `threads`"),
        ("{model: net.py, vary: flags.threads=many}", "whole number"),
        ("{model: net.py, vary: autocast}", "autocast=bfloat16"),
        ("{model: net.py, vary: model=gone.py}", "no such file"),
        ("{model: net.py, vary: optimizer.lr=1}", "loop: train"),
        ("{script: train.py, vary: python=./none}", "no interpreter"),
        ("{script: train.py, vary: env=1}", "env.NAME=VALUE"),
        ("{model: net.py, vary: batch, fix: true}", "does not go with `vary`"),
        ("{model: net.py, allow: [ronding]}", "did you mean `rounding`"),
    ],
)
def test_a_wrong_change_is_named(load, text, message):
    with pytest.raises(UsageError, match=message):
        load(text)


def test_the_flag_adds_to_the_allow_list_of_the_file(load):
    (spec,) = load("{model: net.py, allow: [{module: a, reason: b}]}", allow=["rounding"])
    assert [(entry.module, entry.cause) for entry in spec.allow] == [("a", None), (None, "rounding")]
