"""Makes the values that a spec describes."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from detaudit.errors import UsageError
from detaudit.tensors import rebuild
from detaudit.workloads.child.arguments import move
from detaudit.workloads.child.tensor_files import read_input

_FALLBACK_HIGH = 10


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
    wishes: dict[int, bool] = field(default_factory=dict)

    def make(self, node: Mapping[str, Any], place: str) -> Any:
        """Return the value that a node of the spec describes. `place` names it in messages, and seeds it."""
        given = {key: value for key, value in node.items() if value is not None}
        for key, container in (("list", list), ("tuple", tuple)):
            if key in given:
                return container(self.make(item, f"{place}[{index}]") for index, item in enumerate(given[key]))
        if "mapping" in given:
            return {name: self.make(item, f"{place}.{name}") for name, item in given["mapping"].items()}
        if not given.keys() & {"shape", "file", "data"}:
            return given.get("value")
        try:
            value = move(self._tensors(given, place), self.device)
        except (MemoryError, OverflowError, RuntimeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            large = isinstance(error, MemoryError) or "memory" in reason or "size calculation" in reason
            raise UsageError(f"{place} {'is too large' if large else 'cannot be made'}: {reason}") from None
        if "requires_grad" in given and isinstance(value, Tensor):
            if given["requires_grad"] and not (value.is_floating_point() or value.is_complex()):
                raise UsageError(f"{place} is {value.dtype}, and only floating-point tensors have gradients")
            self.wishes[id(value.requires_grad_(given["requires_grad"]))] = given["requires_grad"]
        return value

    def _tensors(self, given: Mapping[str, Any], place: str) -> Any:
        dtype = getattr(torch, given["dtype"]) if "dtype" in given else None
        if "data" in given:
            return torch.tensor(given["data"], dtype=dtype, device="cpu")
        if "file" in given:
            return rebuild(read_input(given["file"], given.get("key")), lambda t: t.detach().to(dtype or t.dtype))
        init = given.get("init")
        return self._generate(given, dtype or (torch.int64 if init in ("randint", "arange") else torch.float32), place)

    def _generate(self, given: Mapping[str, Any], dtype: torch.dtype, place: str) -> Tensor:
        shape, init = tuple(given["shape"]), given.get("init")
        generator = private_generator(self.seed, place)
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        if init in ("zeros", "ones") or "fill" in given:
            return tensor.fill_(given.get("fill", init == "ones"))
        if init == "arange":
            return tensor.copy_(torch.arange(shape[-1], device="cpu") if shape else torch.tensor(0, device="cpu"))
        if init == "randint" or not (dtype.is_floating_point or dtype.is_complex):
            high = given["high"] if "high" in given else self._high(dtype, place)
            return tensor.random_(int(given.get("low", 0)), int(high), generator=generator)
        unstated = init is None and not given.keys() & {"mean", "std"}
        if init == "uniform" or "high" in given or (unstated and self.default_range):
            low, high = (given.get("low", 0), given["high"]) if "high" in given else self.default_range or (0, 1)
            return tensor.uniform_(low, high, generator=generator)
        return tensor.normal_(given.get("mean", 0), given.get("std", 1), generator=generator)

    def _high(self, dtype: torch.dtype, place: str) -> int:
        """Return an upper bound for integers whose range the spec does not give."""
        if dtype in (torch.bool, torch.uint8):
            return 2 if dtype == torch.bool else 256
        # Ids below the smallest table's size are valid whichever table they index.
        tables = [m.num_embeddings for m in self.model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        high = min(tables, default=_FALLBACK_HIGH)
        if not dtype.is_floating_point and not dtype.is_complex:
            high = min(high, torch.iinfo(dtype).max)
        self.remark(f"{place} has no range, so it holds 0 to {high - 1}; set `high`, or add `:0..N` to --input")
        return high
