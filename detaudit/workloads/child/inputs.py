"""Makes the values that a spec describes."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from detaudit.errors import UsageError
from detaudit.tensors import rebuild
from detaudit.workloads.child.arguments import move
from detaudit.workloads.child.specs import stated
from detaudit.workloads.child.tensor_files import read_input

# Integers with no stated range stay below this, if the model has no embedding table.
_FALLBACK_HIGH = 10
# These are booleans, which fit every dtype.
_CONSTANT_FILLS = {"zeros": False, "ones": True}


def private_generator(seed: int, purpose: str) -> torch.Generator:
    """Return a generator for one purpose. It is on the CPU, so that every device gets the same values."""
    return torch.Generator("cpu").manual_seed(zlib.crc32(f"{seed}:{purpose}".encode()))


@dataclass
class InputMaker:
    """Makes inputs. Each tensor has a generator of its own, so adding an input leaves the others as they were."""

    model: nn.Module
    device: torch.device
    seed: int
    remark: Callable[[str], None]
    # An attack sets this, so that its inputs start within their valid range.
    default_range: tuple[float, float] | None = None
    # This has the `requires_grad` of each tensor for which the spec states it, by the tensor's id.
    stated_requires_grad: dict[int, bool] = field(default_factory=dict)

    def make(self, node: Mapping[str, Any], path: str) -> Any:
        """Return the value that a node of the spec describes. `path` names it in messages, and seeds it."""
        given = stated(node)
        if "list" in given:
            return self.make_items(given["list"], path)
        if "tuple" in given:
            return tuple(self.make_items(given["tuple"], path))
        if "mapping" in given:
            return self.make_entries(given["mapping"], path)
        if given.keys().isdisjoint({"shape", "file", "data"}):
            return given.get("value")
        try:
            value = move(self._tensors(given, path), self.device)
        except (MemoryError, OverflowError, RuntimeError, ValueError) as error:
            raise _cannot_make(path, error) from None
        if "requires_grad" in given and isinstance(value, Tensor):
            self._set_requires_grad(value, given["requires_grad"], path)
        return value

    def make_items(self, nodes: Iterable[Mapping[str, Any]], path: str) -> list[Any]:
        return [self.make(node, f"{path}[{index}]") for index, node in enumerate(nodes)]

    def make_entries(self, nodes: Mapping[str, Mapping[str, Any]], path: str) -> dict[str, Any]:
        return {name: self.make(node, f"{path}.{name}") for name, node in nodes.items()}

    def _set_requires_grad(self, tensor: Tensor, requires_grad: bool, path: str) -> None:
        if requires_grad and _is_integral(tensor.dtype):
            raise UsageError(f"{path} is {tensor.dtype}, and only floating-point tensors have gradients")
        tensor.requires_grad_(requires_grad)
        self.stated_requires_grad[id(tensor)] = requires_grad

    def _tensors(self, given: Mapping[str, Any], path: str) -> Any:
        """Return a tensor on the CPU. A file may instead give a container of tensors."""
        dtype = getattr(torch, given["dtype"]) if "dtype" in given else None
        if "data" in given:
            return torch.tensor(given["data"], dtype=dtype, device="cpu")
        if "file" in given:
            content = read_input(given["file"], given.get("key"))
            return rebuild(content, lambda tensor: tensor.detach().to(dtype or tensor.dtype))
        return self._generate(given, dtype or _default_dtype(given), path)

    def _generate(self, given: Mapping[str, Any], dtype: torch.dtype, path: str) -> Tensor:
        shape = tuple(given["shape"])
        init = given.get("init")
        generator = private_generator(self.seed, path)
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        if "fill" in given:
            return tensor.fill_(given["fill"])
        if init in ("zeros", "ones"):
            return tensor.fill_(_CONSTANT_FILLS[init])
        if init == "arange":
            return tensor.copy_(_positions(shape))
        if init == "randint" or _is_integral(dtype):
            high = given["high"] if "high" in given else self._default_high(dtype, path)
            return tensor.random_(int(given.get("low", 0)), int(high), generator=generator)
        if bounds := self._uniform_range(given):
            return tensor.uniform_(*bounds, generator=generator)
        return tensor.normal_(given.get("mean", 0), given.get("std", 1), generator=generator)

    def _uniform_range(self, given: Mapping[str, Any]) -> tuple[float, float] | None:
        """Return the range of a floating-point tensor that is drawn uniformly, or None if it is drawn normally."""
        if "high" in given:
            return given.get("low", 0), given["high"]
        if given.get("init") == "uniform":
            return self.default_range or (0, 1)
        if given.keys().isdisjoint({"init", "mean", "std"}):
            return self.default_range
        return None

    def _default_high(self, dtype: torch.dtype, path: str) -> int:
        """Return an upper bound for integers whose range the spec does not give."""
        if dtype == torch.bool:
            return 2
        if dtype == torch.uint8:
            return 256
        # Ids below the smallest table's size are valid whichever table they index.
        tables = [module for module in self.model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
        high = min((table.num_embeddings for table in tables), default=_FALLBACK_HIGH)
        if _is_integral(dtype):
            high = min(high, torch.iinfo(dtype).max)
        self.remark(f"{path} has no range, so it holds 0 to {high - 1}; set `high`, or add `:0..N` to --input")
        return high


def _default_dtype(given: Mapping[str, Any]) -> torch.dtype:
    if given.get("init") in ("randint", "arange"):
        return torch.int64
    return torch.float32


def _is_integral(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and not dtype.is_complex


def _positions(shape: tuple[int, ...]) -> Tensor:
    """Return the positions along the last axis. A scalar has only the position 0."""
    if not shape:
        return torch.tensor(0, device="cpu")
    return torch.arange(shape[-1], device="cpu")


def _cannot_make(path: str, error: Exception) -> UsageError:
    reason = str(error).partition("\n")[0]
    if isinstance(error, MemoryError) or "memory" in reason or "size calculation" in reason:
        return UsageError(f"{path} is too large: {reason}")
    return UsageError(f"{path} cannot be made: {reason}")
