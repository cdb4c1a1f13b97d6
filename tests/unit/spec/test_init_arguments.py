import pytest

from detaudit.errors import UsageError
from detaudit.spec.arguments import init_keys
from detaudit.spec.load import load_specs

READ = {
    "10": 10,
    "-1e-3": -0.001,
    "False": False,
    "false": False,
    "None": None,
    "null": None,
    "resnet50.a1_in1k": "resnet50.a1_in1k",
    "hf-hub:timm/resnet18": "hf-hub:timm/resnet18",
    "18layers": "18layers",
    "'50'": "50",
    "''": "",
    "(3, 3)": [3, 3],
    "2,2": [2, 2],
    "[relu, false, [1]]": ["relu", False, [1]],
    "{'a': 1.5}": {"a": 1.5},
    '{"a": true, b: relu}': {"a": True, "b": "relu"},
    "1/4": 0.25,
    "'no'": "no",
    "'a=#'": "a=#",
    "cuda:0": "cuda:0",
    "open('x', 'w')": "open('x', 'w')",
}


@pytest.mark.parametrize("text", READ)
def test_a_value_is_read_as_python_or_yaml_would_have_it(text):
    keys = init_keys([text, f"key={text}"])
    assert repr(keys) == repr({"init_args": [READ[text]], "init_kwargs": {"key": READ[text]}})


@pytest.mark.parametrize("text", ["[1,2", "{1: 2}", "{1, 2}", "'open", "size=", "\u201cname\u201d"])
def test_a_value_that_would_change_on_its_way_is_refused(text):
    with pytest.raises(UsageError, match="--init-arg: cannot read"):
        init_keys([text])


@pytest.mark.parametrize(
    "text", ["seeded=no", "seeded=False,", "seeded:false", "is-seeded=false", "act=gelu,noisy=True", "k=50#x"]
)
def test_a_slip_is_not_taken_for_text(text):
    with pytest.raises(UsageError, match="is ambiguous"):
        init_keys([text])


def test_a_name_is_given_once():
    with pytest.raises(UsageError, match="`width` is given twice"):
        init_keys(["width=1", "width = 2"])


def test_a_flag_changes_one_keyword_of_the_spec(tmp_path):
    (config := tmp_path / "audit.yaml").write_text("model: torch.nn:Linear\ninit_kwargs: {in_features: 4, bias: true}")
    (spec,) = load_specs(config, init_keys(["bias=false"]))
    assert spec.init_kwargs == {"in_features": 4, "bias": False}
    assert not spec.keeps_init_inputs
