"""Checks `detaudit.ops.scratch` against the real kernels.

    python benchmarks/scratch_check.py

Every op of some layers is repeated on equal inputs, with other garbage in the memory that it is about to be given.
Returns that follow the garbage, and arguments written behind the schema's back, must be in the tables.
"""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from forecast_calls import Draw, Run, attention, layer
from forecast_cases import CASES
from torch import Tensor, nn
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from detaudit.ops.scratch import SCRATCH_INPUTS, SCRATCH_OUTPUTS, SCRATCH_WRITES, UNDECLARED_WRITES
from detaudit.ops.table import lookup

_GARBAGE = (0x11, 0x3D)
_SMALL = 1 << 20  # the largest request that CUDA's pool of small blocks serves


def _bytes(value: Any) -> list[Tensor]:
    tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]
    flat = (tensor.detach().resolve_conj().resolve_neg().flatten() for tensor in tensors)
    return [tensor.clone(memory_format=torch.contiguous_format).view(torch.uint8).cpu() for tensor in flat]


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


class _Dirty(TorchDispatchMode):
    """Fills what a kernel allocates through the dispatcher."""

    def __init__(self, byte: int) -> None:
        super().__init__()
        self.byte = byte

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if "empty" in str(func):
            result.untyped_storage().fill_(self.byte)
        return result


def _call_dirty(func: Any, args: Any, kwargs: Any, device: str, byte: int) -> Any:
    if device == "cuda":
        # Freed blocks of both pools go back to the caching allocator with this byte in them.
        sizes = []
        for segment in torch.cuda.memory_snapshot():
            for size in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
                split = segment["segment_type"] == "small" and size > _SMALL
                sizes += [_SMALL, size - _SMALL] if split else [size]
        blocks = [torch.full((size,), byte, dtype=torch.uint8, device="cuda") for size in sorted(sizes, reverse=True)]
        del blocks
    # Going straight to the kernel keeps the mode on inside it. Not every op can be entered that way.
    with _Dirty(byte), contextlib.suppress(RuntimeError):
        keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA if device == "cuda" else torch._C.DispatchKey.CPU)
        if any(isinstance(arg, Tensor) and arg.device.type == device for arg in args[:1]):
            return func.redispatch(keys, *args, **kwargs)
    return func(*args, **kwargs)


class Probe(TorchDispatchMode):
    """Notes `(op, "return", position)` and `(op, "write", argument)` for what it finds."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = device
        self.found: set[tuple[str, str, int | str]] = set()
        self.probed: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = str(func.overloadpacket), kwargs or {}
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        dense = all(tensor.layout == torch.strided for tensor in tensors)
        if func.is_view or "empty" in op or "resize" in op or "set_" in op or kwargs.get("generator") or not dense:
            return func(*args, **kwargs)
        self.probed.add(op)
        names = func._schema.arguments
        if len(func._schema.returns) > 1 or "backward" in op or op in SCRATCH_OUTPUTS:
            self._repeat(op, func, args, kwargs)
        read = {
            name.name: value
            for name, value in zip(names, args, strict=False)
            if not (name.alias_info and name.alias_info.is_write)
        }
        before = {name: _bytes(value) for name, value in read.items()}
        result = func(*args, **kwargs)
        self.found |= {(op, "write", name) for name in read if not _same(before[name], _bytes(read[name]))}
        return result

    def _repeat(self, op: str, func: Any, args: Any, kwargs: Any) -> None:
        results = []
        for byte in _GARBAGE:
            copies = tree_map_only(Tensor, _copy, args)
            torch.manual_seed(0)
            result = _call_dirty(func, copies, kwargs, self.device, byte)
            results.append([_bytes(each) for each in (result if len(func._schema.returns) > 1 else [result])])
        races = lookup(op, self.device) is not None and "rnn" not in op
        for position, pair in enumerate(zip(*results, strict=True)):
            if not _same(*pair) and not races:
                self.found.add((op, "return", position))


def _copy(tensor: Tensor) -> Tensor:
    """A copy with the same strides and offset, which some kernels insist on."""
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def module(make: Callable[[], nn.Module], *shape: int, train: bool = True, half: bool = False) -> Run:
    def run(d: Draw) -> Any:
        model, x = make().to(d.device).train(train), d.normal(*shape)
        if half:
            x = x.to(torch.half if d.device == "cuda" else torch.bfloat16, memory_format=torch.channels_last)
        if train or not isinstance(model, nn.RNNBase):
            d.gradients(lambda x: tree_leaves(model(x))[0], x)
        # The probe reseeds, so cuDNN would cache its dropout state as an inference tensor, which later layers reject.
        drops = train and isinstance(model, nn.RNNBase)
        for mode in (torch.no_grad,) if drops else (torch.no_grad, torch.inference_mode):
            with mode():
                model(x)

    return run


def _bag(d: Draw, mode: str, padding: int | None) -> None:
    offsets = torch.tensor([0, 5, 5, 20, 40], device=d.device)
    pool = partial(F.embedding_bag, d.index(9, 40), mode=mode, padding_idx=padding)
    for last in (False, True):
        d.gradients(lambda weight, last=last: pool(weight, offsets, include_last_offset=last), d.normal(9, 6))
        pool(d.normal(9, 6), offsets, include_last_offset=last)


def _ctc(d: Draw) -> None:
    targets = d.index(5, 3, 8) + 1
    d.gradients(lambda x: F.ctc_loss(x.log_softmax(2), targets, [30, 20, 25], [8, 3, 5]), d.normal(30, 3, 6))


def _losses(d: Draw) -> None:
    for reduction in ("none", "mean"):
        for shape in ((), (4, 4)):
            loss = partial(F.cross_entropy, target=d.index(5, 6, *shape), reduction=reduction, ignore_index=1)
            d.gradients(loss, d.normal(6, 5, *shape))
    d.gradients(partial(F.multilabel_margin_loss, target=d.index(6, 4, 5) - 1), d.normal(4, 5))


def layers(device: str) -> Iterator[tuple[str, Run]]:
    for train in (True, False):
        for norm in (nn.BatchNorm2d, partial(nn.InstanceNorm2d, track_running_stats=True), partial(nn.GroupNorm, 2)):
            yield "normalization", module(partial(norm, 8), 4, 8, 6, 6, train=train)
        yield "batch norm in half precision", module(partial(nn.BatchNorm2d, 8), 4, 8, 6, 6, train=train, half=True)
        for kind in (nn.RNN, nn.LSTM, nn.GRU):
            for dropout in (0, 0.3):
                yield kind.__name__, module(partial(kind, 6, 10, 2, dropout=dropout), 5, 3, 6, train=train)
        yield "RReLU", module(nn.RReLU, 40, train=train)
    for kind in (nn.LSTMCell, nn.GRUCell):
        yield kind.__name__, module(partial(kind, 6, 10), 3, 6)
    for simple in (partial(nn.LayerNorm, 6), partial(nn.RMSNorm, 6), nn.LogSigmoid, nn.Dropout, nn.PReLU):
        yield "layer", module(simple, 4, 6)
    backends = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION
    for backend in backends if device == "cuda" else backends[:1]:
        for dropout in (0.0, 0.25):
            yield backend.name, attention(50, torch.half, backend, dropout_p=dropout)
    for mode in ("sum", "mean", "max"):
        for padding in (None, 2):
            yield "EmbeddingBag", partial(_bag, mode=mode, padding=padding)
    yield "CTC", _ctc
    yield "losses", _losses
    for name in "det slogdet inv svd svdvals eigh eigvalsh qr lu pinv".split():  # noqa: SIM905
        yield name, layer(lambda x, name=name: tree_leaves(getattr(torch.linalg, name)(x))[-1], (6, 6))
    for solver in (torch.linalg.solve, torch.linalg.lstsq):
        yield "solver", lambda d, solver=solver: solver(d.normal(6, 6), d.normal(6, 2))
    yield "unique", lambda d: (d.index(5, 40).unique(), d.index(2, 9, 2).unique(dim=0))
    yield "unique_consecutive", lambda d: d.index(2, 40).unique_consecutive()
    if device == "cuda":
        yield from ((case.row, case.run) for case in CASES if "pool" in case.row and not case.needs)


def check(device: str) -> list[dict[str, Any]]:
    """What was found on one device type. A `problem` is something that the tables lack."""
    probe, results = Probe(device), []
    for name, run in layers(device):
        try:
            with warnings.catch_warnings(), probe:
                warnings.simplefilter("ignore")
                run(Draw(device))
        except Exception as error:  # one broken layer should not cost the others
            results.append({"device": device, "op": name, "problem": f"{type(error).__name__}: {error}"})
    for op, kind, which in sorted(probe.found):
        table = SCRATCH_OUTPUTS if kind == "return" else UNDECLARED_WRITES | SCRATCH_WRITES
        problem = None if which in table.get(op, ()) else "not in the table"
        results.append({"device": device, "op": op, kind: which, "problem": problem})
    reached = sorted(probe.probed & {*SCRATCH_OUTPUTS, *SCRATCH_INPUTS, *UNDECLARED_WRITES})
    return [*results, {"device": device, "reached": reached, "problem": None}]


def main() -> int:
    results = check("cpu") + (check("cuda") if torch.cuda.is_available() else [])
    for result in results:
        print("  ".join(f"{key}={value}" for key, value in result.items() if value is not None))
    return int(any(result["problem"] for result in results))


if __name__ == "__main__":
    sys.exit(main())
