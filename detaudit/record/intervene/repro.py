"""Writes a standalone script that shows one op giving different results for the same inputs."""

import math
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.intervene.provoke import RepeatableCall
from detaudit.record.values.store import Store

SCRIPT = '''\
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


def write_repro(store: Store, key: int, call: RepeatableCall) -> None:
    """Leave the script beside its inputs in the store. Ops with sparse arguments get none."""
    signature = call.signature
    tensors: list[torch.Tensor] = []
    arguments = [_source(value, tensors) for value in call.args]
    arguments += [f"{name}={_source(value, tensors)}" for name, value in call.kwargs.items()]
    if not tensors or any(tensor.layout is not torch.strided or tensor.is_nested for tensor in tensors):
        return
    written = set(map(id, signature.written_by(call.args, call.kwargs)))
    # Strides decide which kernel runs, so they are kept, except where elements overlap.
    strides = [torch.empty_like(tensor, device="meta").stride() for tensor in tensors]
    store.put(key, [(t.detach().cpu().clone(), s, str(t.device)) for t, s in zip(tensors, strides, strict=True)])
    settings = [f"torch.set_num_threads({torch.get_num_threads()})"]
    if tensors[0].is_cuda:
        settings += [f"torch.backends.cudnn.{n} = {getattr(torch.backends.cudnn, n)}" for n in ("benchmark", "enabled")]
    returns = internals.schema(signature.func).returns
    kept = [index for index in range(len(returns)) if index not in signature.scratch]
    outputs = [f"result[{index}]" if len(returns) > 1 else "result" for index in kept]
    outputs = [f"*{text}" if "List" in str(returns[i].type) else text for i, text in zip(kept, outputs, strict=True)]
    outputs += [f"t[{index}]" for index, tensor in enumerate(tensors) if id(tensor) in written]
    namespace = signature.name.partition(".")[0]
    script = SCRIPT.format(
        op=signature.name,
        version=torch.__version__,
        device=tensors[0].device,
        imports="" if signature.builtin else f"import {namespace}  # or whichever module registers the op\n",
        settings="\n".join(settings),
        overload=signature.func,
        arguments=", ".join(arguments),
        outputs=f"[{', '.join(outputs)}]",
    )
    store.path(key).with_suffix(".py").write_text(script)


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
    return "None" if isinstance(value, torch.Generator) else repr(value)
