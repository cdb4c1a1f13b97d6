"""The commented spec that `detaudit init` writes."""

import ast
import json
import os
import re
from pathlib import Path

from detaudit.errors import UsageError
from detaudit.spec.load import load_specs
from detaudit.spec.target import definitions, join_target, outermost, split_target

Definition = ast.ClassDef | ast.FunctionDef

# A class with such a base is taken for a torch module.
_MODULE_BASE = re.compile(r"(^|\.)nn\.|(Module|Model|Sequential)$")
_HEADER = ["# Run with: detaudit run --config <this file>. Paths are relative to this file.", "version: 1"]
_REST = """\
# weights: model.safetensors   # or a state dict written by torch.save
# mode: eval                   # default: as the model file leaves it

runs: 5
# device: cuda                 # default: the accelerator if there is one
# steps: 10
{loop}

# flags:                       # those left out stay as PyTorch or the model file set them
#   cudnn_deterministic: true
#   cudnn_benchmark: false

# Runs must match bit for bit, unless a tolerance is given or a finding is allowed.
# atol: 1e-6
# allow:
#   - module: "decoder.*"
#     reason: known, and harmless here
"""


def starter_spec(target: str, folder: Path) -> str:
    """Return the text of a spec for `target`, to be saved in `folder`. The model's file is parsed, never run."""
    source, name = split_target(load_specs(None, {"model": target})[0].model or "")
    tree = ast.Module([], [])
    if source.endswith(".py"):
        tree = _parse(source)
        source = Path(os.path.relpath(source, folder)).as_posix()
    defined = {node.name: node for node in definitions(tree)}
    candidates = [name] if name else _candidates(tree, defined)
    model = defined.get(candidates[0]) if candidates else None

    lines = list(_HEADER)
    if len(candidates) > 1:
        lines.append(_model_line(join_target(source, candidates[0])))
        lines.append(f"# The file also defines {', '.join(candidates[1:])}.")
    else:
        lines.append(_model_line(join_target(source, name)))
    lines += _init_lines(model, defined)
    lines += ["", *_input_lines(model, defined)]
    lines += ["", _REST.format(loop=_loop_line(defined))]
    return "\n".join(lines)


def _parse(file: str) -> ast.Module:
    try:
        return ast.parse(Path(file).read_bytes(), file)
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{file} is not valid Python: {error}") from None


def _candidates(tree: ast.Module, defined: dict[str, Definition]) -> list[str]:
    """Return the names that may be the file's model: a conventional name, or else its outermost module classes."""
    assigned = _assigned_names(tree)
    for name in ("get_model", "model", "Model"):
        if name in assigned:
            return [name]
        # `model` counts only as a variable.
        if name in defined and name != "model":
            return [name]
    module_classes: list[str] = []
    for name, node in defined.items():
        if not isinstance(node, ast.ClassDef):
            continue
        bases = map(ast.unparse, node.bases)
        if any(base in module_classes or _MODULE_BASE.search(base) for base in bases):
            module_classes.append(name)
    # The class that is defined last is the likeliest.
    return list(reversed(outermost(tree, module_classes)))


def _assigned_names(tree: ast.Module) -> set[str]:
    targets: list[ast.expr] = []
    for node in tree.body:
        if isinstance(node, ast.Assign):
            targets += node.targets
        elif isinstance(node, ast.AnnAssign):
            targets.append(node.target)
    return {target.id for target in targets if isinstance(target, ast.Name)}


def _model_line(target: str) -> str:
    if re.fullmatch(r"[A-Za-z0-9_./:]+", target):
        return f"model: {target}"
    return f"model: {json.dumps(target, ensure_ascii=False)}"


def _init_lines(model: Definition | None, defined: dict[str, Definition]) -> list[str]:
    """Return the lines of the `init_kwargs` key, if the class or factory needs arguments that the file lacks."""
    if model is None or "get_init_inputs" in defined:
        return []
    needed = _required_to_build(model)
    if not needed:
        return []
    return ["", "init_kwargs:                   # fill these in", *(f"  {key}: null" for key in needed)]


def _input_lines(model: Definition | None, defined: dict[str, Definition]) -> list[str]:
    """Return the lines of the `inputs` key, guessing each input's shape and dtype from its name."""
    if "get_inputs" in defined:
        return ["# The inputs come from get_inputs(). To use others:", "# inputs:", "#   - shape: [1, 3, 224, 224]"]
    names = _input_names(model, defined)
    if not names:
        return ["inputs: []"]
    lines = ["inputs:                        # these shapes are guesses: put in your own"]
    for name in names:
        if re.search(r"(^|_)(ids|idx|tokens?|indices)$", name):
            lines += [f"  - shape: [2, 16]             # {name}", "    dtype: int64", "    high: 100"]
        else:
            lines += [f"  - shape: [1, 3, 224, 224]    # {name}", "    dtype: float32", "    init: normal"]
    return lines


def _input_names(model: Definition | None, defined: dict[str, Definition]) -> list[str]:
    step = defined.get("step")
    if isinstance(step, ast.FunctionDef):
        # The first parameter of `step` is the model.
        return _required_parameters(step)[1:]
    if isinstance(model, ast.ClassDef):
        names = _required_by_method(model, "forward")
        if names is not None:
            return names
    return ["input"]


def _loop_line(defined: dict[str, Definition]) -> str:
    if "step" in defined:
        return "# loop: backward               # default: the file's own step(); or forward, train, attack"
    return "# loop: train                  # default: backward; or forward, attack"


def _required_to_build(model: Definition) -> list[str] | None:
    if isinstance(model, ast.ClassDef):
        return _required_by_method(model, "__init__")
    return _required_parameters(model)


def _required_by_method(owner: ast.ClassDef, method: str) -> list[str] | None:
    """Return a method's required parameters after `self`, or None if the class does not define it."""
    for node in definitions(owner):
        if node.name == method and isinstance(node, ast.FunctionDef):
            return _required_parameters(node)[1:]
    return None


def _required_parameters(function: ast.FunctionDef) -> list[str]:
    """Return the positional parameters that have no default."""
    names = [argument.arg for argument in (*function.args.posonlyargs, *function.args.args)]
    return names[: len(names) - len(function.args.defaults)]
