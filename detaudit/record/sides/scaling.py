"""Follows a loss scaler, so that two sides are compared in the steps that it does not skip."""

import math
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer

from detaudit.record import internals
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import transparent, wrap
from detaudit.record.values.host import dense
from detaudit.record.values.sizes import peak
from detaudit.record.watch.results import Named
from detaudit.trace.sides import ProcessRecord


class LossScaling:
    """Wraps `GradScaler`, and adds each step in which it found an overflow to the process's record."""

    def __init__(self, log: EventLog, record: ProcessRecord) -> None:
        self._log = log
        self._record = record
        self._is_used = False

    def install(self, undo: ExitStack) -> None:
        wrap(undo, torch.amp.GradScaler, "scale", self._scale)
        wrap(undo, torch.amp.GradScaler, "step", self._step)

    @transparent
    def _scale(self, original: Callable[..., Any], scaler: torch.amp.GradScaler, /, *args: Any, **kwargs: Any) -> Any:
        self._is_used |= scaler.is_enabled()
        return original(scaler, *args, **kwargs)

    @transparent
    def _step(
        self, original: Callable[..., Any], scaler: torch.amp.GradScaler, /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        step = self._log.step
        result = original(scaler, optimizer, *args, **kwargs)
        if scaler.is_enabled() and self._is_set(scaler._found_inf_per_device(optimizer).values()):
            self._record.overflows.append(step)
        return result

    def gradients_overflowed(self, gradients: Named, input_names: Collection[str]) -> bool:
        """Return whether the parameters' gradients have overflowed under a scaler, and so are not to be compared.

        Which of their elements overflow is a matter of rounding. `input_names` tells the inputs' gradients apart.
        """
        of_parameters = (gradient for name, gradient in gradients if name not in input_names)
        return self._is_used and not all(math.isfinite(peak(dense(gradient))) for gradient in of_parameters)

    def update_is_skipped(self, optimizer: Optimizer) -> bool:
        """Return whether the scaler has told this optimizer to skip its update.

        A scaler does not call `step` of most optimizers then, but it calls a fused one and tells it to do nothing.
        """
        return self._is_set([getattr(optimizer, "found_inf", None)])

    def _is_set(self, flags: Iterable[object]) -> bool:
        tensors = [flag for flag in flags if isinstance(flag, torch.Tensor)]
        # A tensor cannot be read while a CUDA graph is captured. Nothing runs then, so nothing is skipped.
        if not tensors or internals.capturing():
            return False
        with self._log.thread().pause(), internals.plain_torch():
            return any(tensor.any() for tensor in tensors)
