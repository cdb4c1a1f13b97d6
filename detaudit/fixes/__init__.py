"""Deterministic replacements for torch ops whose results depend on thread order, and a call that installs them.

Each drop-in has the signature of the torch function that it replaces. Most keep torch's own forward pass, and add a
backward pass that sums in a fixed order where torch's uses atomic adds. `apply` makes torch's own functions and layers
use them.

Read `autograd.py` first for the method, and `padding.py` for its simplest use. `sums.py` has the sums in a fixed order.
For `apply`, read `scope.py`, then `patches.py` and `kernels.py`.

Users' pickles name the drop-ins, `Resolved` and `ModelHooks` by their modules, so those cannot move or be renamed.
"""

from detaudit.fixes.losses import cross_entropy, nll_loss
from detaudit.fixes.padding import pad
from detaudit.fixes.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
)
from detaudit.fixes.resizing import Upsample, interpolate
from detaudit.fixes.sampling import grid_sample
from detaudit.fixes.scope import apply
from detaudit.fixes.ties import resolve_ties

__all__ = [
    "Upsample",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "apply",
    "cross_entropy",
    "grid_sample",
    "interpolate",
    "nll_loss",
    "pad",
    "resolve_ties",
]
