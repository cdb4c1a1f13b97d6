"""Predicts the backend that a given GPU would use for a `scaled_dot_product_attention` that needs gradients.

Torch takes the first backend, in an order of priority, that is switched on and accepts the call.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend

from detaudit.ops.gpus import Gpu

MATH = SDPBackend.MATH.value
FLASH = SDPBackend.FLASH_ATTENTION.value
EFFICIENT = SDPBackend.EFFICIENT_ATTENTION.value
CUDNN = SDPBackend.CUDNN_ATTENTION.value
HALVES = (torch.float16, torch.bfloat16)
_USUAL_ORDER = (FLASH, EFFICIENT, MATH, CUDNN)
_CUDNN_FIRST = (CUDNN, FLASH, EFFICIENT, MATH)
# Torch puts cuDNN first only if its version is above this.
_LAST_CUDNN_NOT_PREFERRED = 91500
# These are compute capabilities.
_AMPERE = (8, 0)
_HOPPER = (9, 0)


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The properties of a call that decide whether a backend accepts it."""

    # This counts the heads of the whole batch.
    heads: int
    queries: int
    keys: int
    width: int
    dtype: torch.dtype
    masked: bool = False
    # The mask needs a gradient.
    learned_mask: bool = False
    causal: bool = False
    dropout: float = 0.0
    # There are fewer key heads than query heads.
    grouped: bool = False


@dataclass(frozen=True)
class Preferences:
    """The backends that the program has enabled, and its order of priority."""

    enabled: frozenset[int]
    # None leaves the order to torch.
    order: tuple[int, ...] | None

    @classmethod
    def now(cls, running_on: Gpu | None = None) -> "Preferences":
        cuda = torch.backends.cuda
        switches = {
            MATH: cuda.math_sdp_enabled(),
            FLASH: cuda.flash_sdp_enabled(),
            EFFICIENT: cuda.mem_efficient_sdp_enabled(),
            CUDNN: cuda.cudnn_sdp_enabled(),
        }
        enabled = frozenset(backend for backend, is_on in switches.items() if is_on)
        known = [backend for backend in torch._C._get_sdp_priority_order() if backend in switches]
        order = tuple(dict.fromkeys(known))
        # Torch itself changes the order at the first call on a GPU.
        default = _default_order(running_on) if running_on else _USUAL_ORDER
        if order == default:
            return cls(enabled, None)
        return cls(enabled, order)


def choose(shape: Shape, preferences: Preferences, gpu: Gpu) -> int:
    for backend in preferences.order or _default_order(gpu):
        if backend in preferences.enabled and _ACCEPTS[backend](shape, gpu):
            return backend
    return MATH


def _default_order(gpu: Gpu) -> tuple[int, ...]:
    major, _ = gpu.capability
    if major not in (9, 10) or os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") == "1":
        return _USUAL_ORDER
    # With no GPU, the cuDNN that happens to be installed says nothing of the one that will be used.
    if torch.cuda.is_available():
        version = torch.backends.cudnn.version()
        if version and version <= _LAST_CUDNN_NOT_PREFERRED:
            return _USUAL_ORDER
    return _CUDNN_FIRST


def _flash_accepts(shape: Shape, gpu: Gpu) -> bool:
    if gpu.capability < _AMPERE or shape.dtype not in HALVES:
        return False
    if shape.masked or shape.width > 256:
        return False
    if shape.causal and shape.queries != shape.keys:
        return False
    has_little_shared_memory = (8, 6) <= gpu.capability <= (8, 9) or gpu.capability[0] == 12
    if has_little_shared_memory and shape.width > 192:
        return shape.width > 224 and not shape.dropout
    return True


def _efficient_accepts(shape: Shape, gpu: Gpu) -> bool:
    if shape.dtype == torch.float32:
        return gpu.capability < _AMPERE or shape.width % 4 == 0
    supported = HALVES if gpu.capability >= _AMPERE else (torch.float16,)
    return shape.dtype in supported and shape.width % 8 == 0


def _cudnn_accepts(shape: Shape, gpu: Gpu) -> bool:
    if gpu.capability < _AMPERE or shape.dtype not in HALVES:
        return False
    if shape.learned_mask or shape.keys == 1:
        return False
    if shape.dropout and shape.queries == 1:
        return False
    # cuDNN rounds the dropout rate to sixteenths, which torch overlooks before 2.12.
    would_be_rounded = shape.dropout * 16 % 1 != 0
    if would_be_rounded and torch.__version__ >= "2.12":
        return False
    takes_wide_heads = gpu.capability == _HOPPER and "2.11" <= torch.__version__ < "2.13"
    widest = 256 if takes_wide_heads else 128
    return shape.width <= widest and shape.width % 8 == 0


_ACCEPTS: dict[int, Callable[[Shape, Gpu], bool]] = {
    MATH: lambda shape, gpu: True,
    FLASH: _flash_accepts,
    EFFICIENT: _efficient_accepts,
    CUDNN: _cudnn_accepts,
}
