"""Follows what a program moves to the CPU on purpose, so that the forecast does not judge it as CUDA work.

A forecast may run with no GPU, and all tensors are then really on the CPU. So their intended device is tracked here.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from detaudit.record import internals, tensor_parts
from detaudit.record.forecast.redirect import Redirect, wrap_in_torch
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.signatures import Signature
from detaudit.record.watch.attribution import Attribution


class Placement:
    """Knows which tensors the program keeps on the CPU. Any other is taken to be on the GPU."""

    def __init__(self, log: EventLog, attribution: Attribution) -> None:
        self._log = log
        self._attribution = attribution
        # For each storage, this says whether the program keeps it on the CPU.
        self._kept = WeakIdKeyDictionary()
        # For each forward site, this says whether every call there ran on the CPU.
        self._on_cpu: dict[LoggedSite, bool] = {}
        # This becomes true once something has been moved.
        self.active = False

    def install(self, undo: ExitStack, redirect: Redirect | None) -> None:
        """Wrap the calls that move tensors. Each move copies, as between devices, or both would share a storage."""

        def cpu(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            return self._moved(tensor, original(tensor, *args, **kwargs), to_cpu=True)

        def to(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            result = original(tensor, *args, **kwargs)
            target = args[0] if args else None
            target = kwargs.get("device", target)
            if target is None or isinstance(target, torch.dtype):
                return result
            # A program that never names CUDA may only be falling back to the CPU, and `x.device` is always the CPU.
            names_cpu = isinstance(target, str) and target == "cpu"
            chooses_cpu = names_cpu and redirect is not None and redirect.count > 0
            return self._moved(tensor, result, to_cpu=chooses_cpu or self._is_kept(target))

        def type_as(original: Any, tensor: torch.Tensor, other: torch.Tensor) -> Any:
            return self._moved(tensor, original(tensor, other), to_cpu=self._is_kept(other))

        def convert(original: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not args or kwargs.get("device") is None:
                return result
            return self._moved(args[0], result, to_cpu=False)

        def model_to_cpu(original: Any, module: torch.nn.Module) -> Any:
            # A model is moved there to be saved, and its way back is often behind `is_available()`.
            with self._log.thread().pause():
                return original(module)

        wrap_in_torch(undo, torch.nn.Module, "cpu", model_to_cpu)
        wrap_in_torch(undo, torch.Tensor, "cpu", cpu)
        wrap_in_torch(undo, torch.Tensor, "to", to)
        wrap_in_torch(undo, torch.Tensor, "type_as", type_as)
        for name in ("as_tensor", "asarray"):
            wrap_in_torch(undo, torch, name, convert)

    def _moved(self, source: object, result: torch.Tensor, *, to_cpu: bool) -> torch.Tensor:
        """Note where a move has put `result`, and return it. It is copied if the move returned its `source`."""
        if torch.compiler.is_compiling() or self._log.thread().paused or not _has_storage(result):
            return result
        if self._is_kept(result) != to_cpu:
            if result is source:
                result = result.clone()
            self._kept[result.untyped_storage()] = to_cpu
            self.active = True
        return result

    def _is_kept(self, tensor: Any) -> bool:
        return _has_storage(tensor) and bool(self._kept.get(tensor.untyped_storage()))

    def runs_on_cpu(
        self,
        op: Signature,
        site: LoggedSite,
        thread: ThreadState,
        tensors: Sequence[torch.Tensor],
        kwargs: dict[str, Any],
    ) -> bool:
        """Return whether this op would run on the CPU even if the program had a GPU."""
        if thread.backward and not torch.is_grad_enabled():
            # A backward op runs where its forward call did.
            node = internals.current_node()
            if node is None:
                return False
            forward = self._attribution.forward_of(node, thread)
            return forward is not None and self._on_cpu.get(forward, False)
        may_cross_devices = op.name == "aten.copy_" or "device" in kwargs
        if may_cross_devices or any(map(internals.is_of_parameter, tensors)):
            on_cpu = False
        else:
            on_cpu = self._has_kept_operand(tensors)
        self._on_cpu[site] = on_cpu and self._on_cpu.get(site, True)
        return on_cpu

    def _has_kept_operand(self, tensors: Sequence[torch.Tensor]) -> bool:
        for index, tensor in enumerate(tensors):
            # CUDA ops accept scalars, indices and lengths from the CPU, but no other operand.
            is_operand = tensor.dim() > 0 and (index == 0 or tensor.is_floating_point())
            if is_operand and self._is_kept(tensor):
                return True
        return False

    def keep(self, thread: ThreadState, made: Sequence[torch.Tensor]) -> None:
        """Mark these as kept on the CPU, unless they are gradients, which flow back through a move unchanged."""
        if thread.backward:
            return
        for tensor in made:
            if _has_storage(tensor):
                self._kept[tensor.untyped_storage()] = True


def _has_storage(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or tensor_parts.unwrap(value) is not value:
        return False
    return bool(value.is_cpu and value.layout is torch.strided and not value.is_nested)
