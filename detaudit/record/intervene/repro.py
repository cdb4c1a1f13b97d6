"""Writes a standalone script that shows one op giving different results for the same inputs."""

import math
from pathlib import Path
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.intervene.provoke import RepeatableCall
from detaudit.record.signatures import Signature
from detaudit.record.store import Store

_SCRIPT = '''\
"""{op} gives different results for identical inputs. Seen with torch {version} on {device}."""

from pathlib import Path

import torch
{imports}
REPEATS = 200
{settings}
saved = torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)


def run():
    t = [torch.empty_strided(x.shape, stride, dtype=x.dtype, device=device).copy_(x) for x, stride, device in saved]
    torch.manual_seed(0)
    result = torch.ops.{overload}({arguments})
    outputs = {outputs}
    return tuple(bytes(x.cpu().flatten().clone().view(torch.uint8).numpy()) for x in outputs if torch.is_tensor(x))


distinct = len({{hash(run()) for _ in range(REPEATS)}})
print(f"{{distinct}} distinct results in {{REPEATS}} repeats")
raise SystemExit(distinct > 1)
'''


def write_repro(store: Store, path: Path, call: RepeatableCall) -> None:
    """Save the call's inputs at `path` in the store, with a script beside them. Ops with sparse arguments get none."""
    signature = call.signature
    tensors: list[torch.Tensor] = []
    arguments = [_source(value, tensors) for value in call.args]
    arguments += [f"{name}={_source(value, tensors)}" for name, value in call.kwargs.items()]
    if not tensors or not all(map(_is_strided, tensors)):
        return
    inputs = [_as_saved(tensor) for tensor in tensors]
    with store.replacing(path) as partial:
        torch.save(inputs, partial)
    script = _SCRIPT.format(
        op=signature.name,
        version=torch.__version__,
        device=tensors[0].device,
        imports=_imports(signature),
        settings="\n".join(_settings(tensors[0])),
        overload=signature.func,
        arguments=", ".join(arguments),
        outputs=f"[{', '.join(_outputs(call, tensors))}]",
    )
    path.with_suffix(".py").write_text(script)


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _as_saved(tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...], str]:
    """Return what the script needs to rebuild an input: its values, its strides and its device."""
    # Strides decide which kernel runs, so they are kept, except where elements overlap.
    strides = torch.empty_like(tensor, device="meta").stride()
    return tensor.detach().cpu().clone(), strides, str(tensor.device)


def _imports(signature: Signature) -> str:
    if signature.builtin:
        return ""
    namespace = signature.name.partition(".")[0]
    return f"import {namespace}  # or whichever module registers the op\n"


def _settings(tensor: torch.Tensor) -> list[str]:
    """Return the lines that give the script this run's settings for the tensor's device."""
    lines = [f"torch.set_num_threads({torch.get_num_threads()})"]
    if tensor.is_cuda:
        for flag in ("benchmark", "enabled"):
            lines.append(f"torch.backends.cudnn.{flag} = {getattr(torch.backends.cudnn, flag)}")
    return lines


def _outputs(call: RepeatableCall, tensors: list[torch.Tensor]) -> list[str]:
    """Return the code for each output: what the op returns, apart from scratch memory, and the inputs it writes."""
    signature = call.signature
    returns = internals.schema(signature.func).returns
    outputs = []
    for index, returned in enumerate(returns):
        if index in signature.scratch:
            continue
        code = f"result[{index}]" if len(returns) > 1 else "result"
        if "List" in str(returned.type):
            code = f"*{code}"
        outputs.append(code)
    written = set(map(id, signature.written_by(call.args, call.kwargs)))
    outputs += [f"t[{index}]" for index, tensor in enumerate(tensors) if id(tensor) in written]
    return outputs


def _source(value: Any, tensors: list[torch.Tensor]) -> str:
    """Return the code for one argument. A tensor is added to `tensors`, and becomes `t[n]`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return f"t[{len(tensors) - 1}]"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_source(item, tensors) for item in value)}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, torch.device):
        return f'torch.device("{value}")'
    if isinstance(value, torch.Generator):
        return "None"
    return repr(value)
