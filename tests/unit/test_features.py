"""The table of torch's private names: that it is whole, and how its names are tried."""

import ast
import re
import sys

import pytest
import torch
from support import ROOT

from detaudit.errors import MissingFeature
from detaudit.features import FEATURES, RECORDING, Feature

LISTED = {word for each in FEATURES for pair in each.names.items() for word in re.findall(r"\w+", " ".join(pair))}
OF_PYTHON = {
    "_RandomNameSequence",
    "_current_frames",
    "_asdict",
    "_exit",
    "_fields",
    "_getframe",
    "_identity",
    "_make",
    "_replace",
    "_run_code",
    "_initializing",
}
# Used only where they are found, since they tell what a program has done.
LOOKED_FOR = {"_orig_mod", "_detaudit_capture", "_original", "_keeper", "_log_autotune_choices_stats"}
# Of the trackers and the Hub's client. `tests/uploads` tries them on the real libraries.
OF_TRACKERS = {"_create_experiment_with_id", "_list_file_model_versions_under_path", "_online", "_registry", "_xet"}
TAKE_A_NAME = {"wrap", "patch", "hook", "find", "_of_core", "getattr", "hasattr"}


def private_names(tree):
    """Those that are reached on anything but `self`, imported from torch, or given by name."""
    for node in ast.walk(tree):
        words = []
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            words = [f"_{node.attr}" if ast.unparse(node.value).endswith("_C") else node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom) and "torch" in ast.unparse(node):
            words = re.findall(r"\w+", ast.unparse(node))
        elif isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in TAKE_A_NAME:
            texts = [each.value for each in node.args if isinstance(each, ast.Constant) and isinstance(each.value, str)]
            words = re.findall(r"\w+", " ".join(texts))
        yield from (word for word in words if word.startswith("_") and not word.endswith("__"))


def unlisted(*trees):
    nodes = [node for tree in trees for node in ast.walk(tree)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    known = LISTED | OF_PYTHON | LOOKED_FOR | OF_TRACKERS | own
    return {name for tree in trees for name in private_names(tree) if not {name, name[1:]} & known}


def test_every_private_name_that_the_package_uses_is_in_the_table():
    assert unlisted(*(ast.parse(path.read_text()) for path in (ROOT / "detaudit").rglob("*.py"))) == set()


@pytest.mark.parametrize(
    "use", ["torch._C._new()", "_C.New", "tensor._new", "import torch._new", "wrap(undo, torch, '_new', around)"]
)
def test_a_new_use_would_be_noticed(use):
    assert len(unlisted(ast.parse(use))) == 1


def test_a_name_is_tried_and_not_only_looked_up(monkeypatch):
    assert RECORDING.lack() is None
    monkeypatch.setattr(torch._C, "_len_torch_dispatch_stack", lambda now_needed: 0)
    assert RECORDING.missing() == ["torch._C._len_torch_dispatch_stack"]
    with pytest.raises(
        MissingFeature, match=r"lacks `torch\._C\._len_torch_dispatch_stack`, so detaudit cannot record"
    ):
        RECORDING.require()


def test_a_slow_module_is_looked_for_without_being_imported(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch._inductor.output_code", raising=False)
    feature = Feature("compile", {"torch._inductor.output_code": "gone", "torch._inductor.gone": "name"})
    assert feature.missing() == ["torch._inductor.gone"] and "torch._inductor.output_code" not in sys.modules


def test_a_feature_that_does_not_apply_lacks_nothing():
    feature = Feature("fly", {"torch": "_wings"}, lambda torch: False)
    assert feature.missing() == ["torch._wings"] and feature.lack() is None


def test_what_stands_in_for_a_missing_name_names_it_when_called():
    feature = Feature("fly", {"torch": "_wings"})
    assert feature.find("torch", "_C") is torch._C
    with pytest.raises(MissingFeature, match=r"lacks `torch\._wings`, so detaudit cannot fly"):
        feature.find("torch", "_wings")()
