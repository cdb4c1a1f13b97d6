"""Tells the precision that torch computes in, which its flags can make coarser than the dtype."""

from collections.abc import Sequence
from typing import Any

import torch

from detaudit.record.values.sizes import epsilon_of

_TF32 = 2.0**-10
# GPUs have TF32 from this compute capability on.
_FIRST_WITH_TF32 = (8, 0)


def coarsest_epsilon(tensors: Sequence[torch.Tensor]) -> float:
    """Return the epsilon of the coarsest precision that these may be computed in, under the current flags."""
    epsilons = [epsilon_of(tensor.dtype) for tensor in tensors]
    gpus = {tensor.device for tensor in tensors if tensor.is_cuda and tensor.dtype in (torch.float32, torch.complex64)}
    if gpus and _allows_tf32() and any(torch.cuda.get_device_capability(gpu) >= _FIRST_WITH_TF32 for gpu in gpus):
        epsilons.append(_TF32)
    return max(epsilons, default=0.0)


def _allows_tf32() -> bool:
    """Return whether TF32 is allowed for matrix products, convolutions or RNNs, which each have a flag."""
    matmul: Any = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    # An older torch has only the `allow_tf32` flags.
    if not hasattr(cudnn, "conv"):
        return bool(matmul.allow_tf32 or (cudnn.enabled and cudnn.allow_tf32))
    kinds = (matmul, cudnn.conv, cudnn.rnn) if cudnn.enabled else (matmul,)
    return any(kind.fp32_precision == "tf32" for kind in kinds)
