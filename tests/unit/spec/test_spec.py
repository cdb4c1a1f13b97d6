import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from detaudit.errors import UsageError
from detaudit.spec.load import load_specs
from detaudit.spec.model import Spec
from detaudit.spec.starter import starter_spec

ROOT = Path(__file__).parents[3]


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads project/audit.yaml from the folder above it."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "project").mkdir()
    for name in ("net.py", "train.py", "w.safetensors", "x.npy", "x.csv"):
        (tmp_path / "project" / name).touch()

    def run(text, **flags):
        Path("project/audit.yaml").write_text(text, encoding="utf-8")
        return load_specs(Path("project/audit.yaml"), flags)

    return run


def mistakes(load, text, **flags):
    with pytest.raises(UsageError) as caught:
        load(text, **flags)
    return str(caught.value).replace("project/audit.yaml:", "").splitlines()


def test_paths_start_from_the_file_or_from_the_working_folder(load, tmp_path):
    text = "model: net.py:Net\nweights: w.safetensors\nbaseline: known.json\ninputs: [{file: x.npy}]"
    (spec,) = load(text)
    project = tmp_path / "project"
    assert spec.model == f"{project}/net.py:Net"
    assert spec.weights.file == project / "w.safetensors"
    assert spec.inputs[0].file == project / "x.npy"
    assert spec.baseline == project / "known.json"
    assert load(text, baseline="known.json")[0].baseline == tmp_path / "known.json"


def test_flags_beat_the_file_and_merge_into_its_attack(load):
    text = "model: gone.py\nruns: 3\nattack: {method: mim, eps: 8/255, decay: 0.5}"
    (spec,) = load(text, model="project/net.py", runs=7, atol="1e-3", attack={"eps": "4/255"})
    assert (spec.runs, spec.atol, spec.loop) == (7, 0.001, "attack")
    assert (spec.attack.method, spec.attack.eps, spec.attack.decay) == ("mim", 4 / 255, 0.5)


def test_a_loop_flag_sets_the_files_attack_aside(load):
    (spec,) = load("model: net.py\nloop: attack\nattack: pgd", loop="forward")
    assert (spec.loop, spec.attack) == ("forward", None)


@pytest.mark.parametrize(
    "text",
    ["1x3x8x8:float16", "1,3,8,8:Float16", "(1, 3, 8, 8):torch.float16", "1X3X8X8:half", "1\u00d73\u00d78\u00d78:fp16"],
)
def test_spellings_of_an_input(load, text):
    for (spec,) in load("model: net.py", inputs=[text]), load(f'model: net.py\ninputs: ["{text}"]'):
        assert (spec.inputs[0].shape, spec.inputs[0].dtype) == ((1, 3, 8, 8), "float16")


def test_input_flags_take_a_name_and_a_range(load):
    (spec,) = load("model: net.py", inputs=["16", "ids=2x4:long:1..50"])
    ids = spec.keyword_inputs["ids"]
    assert (spec.inputs[0].shape, ids.dtype, ids.low, ids.high) == ((16,), "int64", 1, 50)


def test_every_mistake_is_reported_at_once_with_its_place(load):
    text = "model: nte.py\nrnus: 3\ninputs:\n  - shape: [1, -3]\n    dtype: flaot32\nloop: forward\nloss: mse\n"
    lines = mistakes(load, text, max_fraction="2.5")
    assert lines[0] == "--max-fraction: must be at most 1, got `2.5`"
    assert lines[1].startswith("1:8: model: no such file") and lines[1].endswith("did you mean `net.py`?")
    assert lines[2:] == [
        "2:1: unknown key `rnus`; did you mean `runs`?",
        "4:16: inputs[0].shape[1]: must be at least 0, got `-3`",
        "5:12: inputs[0].dtype: unknown dtype `flaot32`; did you mean `float32`?",
        "7:1: `loss` is not used by the `forward` loop; it needs `loop: backward`, `train` or `attack`",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("runs: 1", "must be at least 2"),
        ("runs: true", "expected a whole number, got `true`"),
        ("timeout: 1:30", "expected a number"),
        ("atol: 1/0", "finite"),
        ("atol: .nan", "finite"),
        ("atol: 0,001", "decimal point"),
        ("fresh: yes", "expected `true` or `false`"),
        ("version: 2", "this spec has version 2, and this detaudit reads version 1"),
        ("folder: /", "unknown key `folder`"),
        ("loop: atack", "did you mean `attack`?"),
        ("device: gpu", "expected a device"),
        ("step_on: forward", "applies to a script"),
        ("script: train.py", "not both"),
        ("eps: 0.1", "it belongs under `attack`"),
        ("attack: {steps: 3}", "it belongs beside `attack`"),
        ("attack: {epsilon: 3}", "did you mean `eps`?"),
        ("attack: fgsm\nsteps: 5", "fgsm takes one step"),
        ("attack: {decay: 0.5}", "only mim"),
        ("attack: {targeted: true}", "needs `targets`"),
        ("attack: {clamp: [1, 0]}", "must be below"),
        ("loop: train\nattack: pgd", "`attack` is not used by the `train` loop"),
        ("optimizer: {name: adam, momentum: 0.9}", "adam does not take it"),
        ("flags: {warn_only: true}", "no effect"),
        ("weights: gone.pt", "weights.file: no such file"),
        ("inputs: [{file: gone.npy}]", "no such file"),
        ("inputs: [{file: x.csv}]", "cannot read tensors from x.csv"),
        ("inputs: [1, 3, 8, 8]", "write `- shape: [1, 3, 8, 8]`"),
        ("inputs: {shape: [2]}", "`-` before each input"),
        ("inputs: [{dtype: float32}]", "exactly one of"),
        ("inputs: [{value: 1, dtype: float32}]", "`dtype` does not go with `value`"),
        ("inputs: [{shape: 2, init: normal, high: 3}]", "does not take `high`"),
        ("inputs: [{shape: 2, low: 3, high: 3}]", "must be above `low`"),
        ("inputs: [{shape: 2, dtype: uint8, high: 257}]", "does not fit uint8"),
        ("inputs: [{shape: 2, dtype: long, requires_grad: true}]", "only floating-point"),
        ("inputs: [{data: [[1, 2], [3]]}]", "differ in length"),
        ("inputs: [100000x100000x100000]", "too large: the tensors need"),
        ("targets: {shape: 4, dtype: int64}", "number of classes"),
        ("allow: [{module: a}]", "allow[0].reason: is required"),
        ("allow: [{reason: because}]", "at least one of"),
        ("allow: [{cause: kernal, reason: r}]", "did you mean `kernel`?"),
        ("audits: []", "one for each audit"),
        ("audits: [{name: a}, {name: a}]", "two audits are called `a`"),
        ("attack: pgd\naudits: [{runs: 2}]", "it needs `loop: attack`"),
    ],
)
def test_one_mistake_gives_one_message(load, text, expected):
    (line,) = mistakes(load, f"model: net.py\n{text}")
    assert expected in line


def test_targets_that_are_no_python_file_get_a_hint(load):
    assert "under `weights`" in mistakes(load, "model: w.safetensors")[0]
    assert mistakes(load, "runs: 2", model="a.yaml")[0].startswith("the model: ")
    assert mistakes(load, "runs: 2") == ["1:1: nothing to audit: give `model` or `script`"]


def test_a_script_keeps_its_arguments_as_typed(load, tmp_path):
    for text in ("script: [train.py, --lr, 1e-3, 010, true, a b]", "script: train.py --lr 1e-3 010 true 'a b'"):
        (spec,) = load(text)
        assert spec.script == ("train.py", "--lr", "1e-3", "010", "true", "a b")
        assert spec.folder == tmp_path / "project"
    assert load("runs: 2", script=("-m", "pkg.train"))[0].folder is None
    assert mistakes(load, "script: train.py\nseed: 1") == ["2:1: `seed` applies to a model, not to a script"]


def test_allow_entries_keep_numeric_module_names(load):
    (spec,) = load("model: net.py\nallow: [{module: 3.10, cause: random-state, reason: r}, {module: '', reason: r}]")
    assert [(entry.module, entry.cause) for entry in spec.allow] == [("3.10", "random-state"), ("", None)]


def test_audits_inherit_the_keys_that_apply_to_them(load):
    text = """
model: net.py
runs: 4
device: cpu
attack: {method: bim, eps: 0.1}
audits:
  - {loop: attack, attack: {eps: 0.2}}
  - {runs: null}
  - {script: train.py}
"""
    attack, plain, script = load(text, timeout="60", seed=3)
    assert (attack.attack.method, attack.attack.eps, attack.runs, attack.seed) == ("bim", 0.2, 4, 3)
    assert (plain.loop, plain.attack, plain.runs, plain.device) == (None, None, None, "cpu")
    assert (script.model, script.script, script.runs, script.timeout) == (None, ("train.py",), 4, 60)


def test_a_shared_mistake_is_reported_once(load):
    assert len(mistakes(load, "model: net.py\nruns: 0\naudits: [{seed: 1}, {seed: 2}]")) == 1


def test_a_spec_survives_json(load):
    (spec,) = load(
        "model: net.py\ninputs: [2x3, null, .inf, {mapping: {a: [{data: [1, 2]}]}}]\nattack: {clamp: [-1, 1]}"
    )
    assert Spec.model_validate(json.loads(json.dumps(spec.model_dump(mode="json")))).model_dump() == spec.model_dump()


def test_the_schema_accepts_the_shipped_specs_and_rejects_mistakes():
    validator = jsonschema.Draft202012Validator(json.loads((ROOT / "docs/schemas/spec.schema.json").read_text()))
    pages = ("models.md", "results.md", "reference/spec.md", "reference/vary.md")
    manual = "".join((ROOT / "docs" / page).read_text() for page in pages).split("```yaml\n")[1:]
    for text in [*(file.read_text() for file in ROOT.glob("configs/*.yaml")), *(b.split("```")[0] for b in manual)]:
        validator.validate(yaml.safe_load(text))
    for wrong in ({"rnus": 3}, {"audits": [{"runs": 1}]}, {"inputs": [{"shap": [1]}]}, {"attack": {"eps": "much"}}):
        assert not validator.is_valid(wrong)


def test_the_starter_follows_the_file_without_running_it(load):
    file = Path("r\u00e9seau #1.py")
    file.write_text(
        "raise SystemExit\n"
        "class Block(nn.Module): pass\n"
        "class Other(nn.Module): pass\n"
        "class Net(nn.Module):\n"
        "    def __init__(self, width, depth=2): self.block = Block()\n"
        "    def forward(self, image, input_ids, mask=None): pass\n"
    )
    text = starter_spec(str(file), Path("project"))
    (spec,) = load(text)
    assert spec.model == f"{file.absolute()}:Net"
    assert [item.dtype for item in spec.inputs] == ["float32", "int64"]
    assert spec.init_kwargs == {"width": None}
    assert "also defines Other." in text


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda file: file.name)
def test_the_starter_leaves_inputs_to_get_inputs(load, example):
    (spec,) = load(starter_spec(str(example), Path("project")))
    assert spec.model.startswith(str(example))
    assert (spec.inputs is None) == ("def get_inputs" in example.read_text())


def test_the_starter_refuses_a_broken_file(load):
    Path("bad.py").write_text("def (")
    with pytest.raises(UsageError, match=r"not valid Python.*line 1"):
        starter_spec("bad.py", Path())
