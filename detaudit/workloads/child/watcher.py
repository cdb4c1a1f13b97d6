"""Defines what a model's loop tells the recorder."""

from collections.abc import Iterable, Mapping
from typing import Protocol

import torch

from detaudit.record.sides.parts import Part
from detaudit.terms import Phase, Role


class Watcher(Protocol):
    """The recorder as a loop sees it. It records the model's outputs and each pass's gradients without being told."""

    def loaded(self, device: torch.device) -> None:
        """The file has been executed; the model is about to be built for `device`."""

    def watch(self, model: torch.nn.Module, inputs: object, facts: Mapping[str, str]) -> None:
        """The model and its inputs are ready. `facts` has `loop` and `seed`, and `attack` for an attack."""

    def begin_step(self, step: int, last: bool) -> None:
        """A step is about to begin. Steps count from 0, and `last` marks the final one."""

    def wants_sample(self, part: Part) -> bool:
        """Return whether the model is to be given this part of its batch alone. If so, that call comes next."""

    def note_unmatched_weights(self, weights: Iterable[str]) -> None:
        """Report the weights of a port that could not be copied from the first model."""

    def set_phase(self, phase: Phase) -> None:
        """Announce a phase. This is needed only for updates made without an optimizer, such as an attack's."""

    def result(self, role: Role, value: object) -> None:
        """Record every tensor in `value`."""

    def changed(self, role: Role, tensors: Iterable[tuple[str, torch.Tensor, torch.Tensor]]) -> None:
        """Record the tensors that have changed. Each comes with its name and an earlier copy."""

    def remark(self, text: str) -> None:
        """Add a sentence to the remarks of the report."""
