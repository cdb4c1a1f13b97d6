"""Runs a call plainly and under the recorder, and reduces what it did to something that can be compared."""

import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from detaudit.trace.notes import ChangedBits
from detaudit.trace.plan import Depth, Plan, Run, Setup, WorkloadKind, Zoom
from detaudit.trace.reader import final_notes, raise_own_failure
from detaudit.workloads.child.worker import record

_FUNCTION = Setup(workload=WorkloadKind.FUNCTION)
PLANS = {
    "steps": Plan(setup=_FUNCTION, depth=Depth.STEPS, zoom=Zoom(first=False)),
    "layers": Plan(setup=_FUNCTION, depth=Depth.LAYERS),
    "provoked": Plan(setup=_FUNCTION, depth=Depth.LAYERS, provoke=True),
    "ops": Plan(setup=_FUNCTION, depth=Depth.OPS, provoke=True),
}


class Raised(NamedTuple):
    kind: str
    first_line: str


def attempt(call):
    """What the call returns, or the exception that it raises."""
    torch.default_generator.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return call()
        except Exception as error:
            return error.with_traceback(None)


def plainly(calls):
    # The audit of a model runs TorchScript unoptimised.
    with torch.jit.optimized_execution(False):
        return [bits(attempt(call)) for call in calls]


def recorded(calls, plan):
    """The outcomes of the calls, all in one run, and the ops that the recorder says it may have changed."""
    values = []
    with tempfile.TemporaryDirectory() as folder:
        # Only a run after the first repeats the ops that may race.
        record(Run(plan=plan, number=1, folder=folder, store=folder), lambda _: values.extend(map(attempt, calls)))
        raise_own_failure(Path(folder))
        named = [note.op for note in final_notes(Path(folder), ChangedBits)]
    return [bits(value) for value in values], named


def bits(value):
    """The bits and layout of every tensor in the value, or an exception's type and first line."""
    if isinstance(value, Exception):
        first_line = str(value).partition("\n")[0]
        # Torch's list of an op's backends has the spare key too, while the recorder uses that.
        return Raised(type(value).__name__, first_line.replace(" Fake,", ""))
    if isinstance(value, list | tuple):
        return [bits(item) for item in value]
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items()}
    if not isinstance(value, torch.Tensor):
        return repr(value)
    if value.is_meta:
        return value.dtype, value.shape
    if value.is_nested:
        return "nested", bits(value.detach().unbind())
    if value.is_quantized:
        return "quantized", bits(value.dequantize())
    if value.layout is not torch.strided:
        with torch.inference_mode(value.is_inference()):
            return value.layout, bits(value.detach().to_dense())
    # Later ops may round by the strides, but not by that of an axis with one element.
    strides = [stride for stride, length in zip(value.stride(), value.shape, strict=True) if length > 1]
    dense = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
    data = dense.view(-1).view(torch.uint8).numpy().tobytes()
    return value.dtype, value.shape, strides if data else [], value.requires_grad, data
