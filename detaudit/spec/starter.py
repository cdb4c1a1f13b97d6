"""The commented spec that `detaudit init` writes."""

import ast
import json
import os
import re
from pathlib import Path

from detaudit.errors import UsageError
from detaudit.spec.load import load_specs
from detaudit.spec.target import definitions, outermost, split_target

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
        try:
            tree = ast.parse(Path(source).read_bytes(), source)
        except (SyntaxError, ValueError) as error:
            raise UsageError(f"{source} is not valid Python: {error}") from None
        source = Path(os.path.relpath(source, folder)).as_posix()
    defined = {node.name: node for node in definitions(tree)}
    candidates = [name] if name else _candidates(tree, defined)
    if len(candidates) > 1:
        name = candidates[0]
    model = f"{source}:{name}" if name else source

    lines = ["# Run with: detaudit run --config <this file>. Paths are relative to this file.", "version: 1"]
    lines.append(
        f"model: {model if re.fullmatch(r'[A-Za-z0-9_./:]+', model) else json.dumps(model, ensure_ascii=False)}"
    )
    if len(candidates) > 1:
        lines.append(f"# The file also defines {', '.join(candidates[1:])}.")
    chosen = defined.get(candidates[0]) if candidates else None
    needed = _required(chosen, "__init__")
    if needed and "get_init_inputs" not in defined:
        lines += ["", "init_kwargs:                   # fill these in", *(f"  {key}: null" for key in needed)]
    if "get_inputs" in defined:
        lines += [
            "",
            "# The inputs come from get_inputs(). To use others:",
            "# inputs:",
            "#   - shape: [1, 3, 224, 224]",
        ]
    else:
        names = _required(chosen, "forward") if isinstance(chosen, ast.ClassDef) else None
        if isinstance(step := defined.get("step"), ast.FunctionDef):
            names = (_required(step, "") or [])[1:]
        lines += ["", *_inputs(["input"] if names is None else names)]
    loop = (
        "# loop: backward               # default: the file's own step(); or forward, train, attack"
        if "step" in defined
        else "# loop: train                  # default: backward; or forward, attack"
    )
    return "\n".join([*lines, "", _REST.format(loop=loop)])


def _candidates(tree: ast.Module, defined: dict[str, ast.ClassDef | ast.FunctionDef]) -> list[str]:
    """Return the names that may be the file's model: a conventional name, or else its outermost module classes."""
    assigned = {
        target.id
        for node in tree.body
        if isinstance(node, ast.Assign | ast.AnnAssign)
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
        if isinstance(target, ast.Name)
    }
    for name in ("get_model", "model", "Model"):
        if name in assigned or (name in defined and name != "model"):
            return [name]
    classes: list[str] = []
    for name, node in defined.items():
        bases = [ast.unparse(base) for base in node.bases] if isinstance(node, ast.ClassDef) else []
        if any(base in classes or re.search(r"(^|\.)nn\.|(Module|Model|Sequential)$", base) for base in bases):
            classes.append(name)
    return outermost(tree, classes)[::-1]


def _required(node: ast.ClassDef | ast.FunctionDef | None, method: str) -> list[str] | None:
    """Return the parameters without defaults of a function or of a class's method, or None if it is not there."""
    function = node
    if isinstance(node, ast.ClassDef):
        function = next((item for item in definitions(node) if item.name == method), None)
    if not isinstance(function, ast.FunctionDef):
        return None
    names = [argument.arg for argument in (*function.args.posonlyargs, *function.args.args)]
    return names[isinstance(node, ast.ClassDef) : len(names) - len(function.args.defaults)]


def _inputs(names: list[str]) -> list[str]:
    """Return the lines of the `inputs` key, guessing each input's shape and dtype from its name."""
    lines = ["inputs:                        # these shapes are guesses: put in your own" if names else "inputs: []"]
    for name in names:
        if re.search(r"(^|_)(ids|idx|tokens?|indices)$", name):
            lines += [f"  - shape: [2, 16]             # {name}", "    dtype: int64", "    high: 100"]
        else:
            lines += [f"  - shape: [1, 3, 224, 224]    # {name}", "    dtype: float32", "    init: normal"]
    return lines
