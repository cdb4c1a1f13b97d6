"""Applies the remedies of a `--fix` trial by running the very lines that the report hands over."""

from contextlib import ExitStack
from typing import Any

import torch

from detaudit.record.patching import pass_on, patch


def apply_remedies(undo: ExitStack, remedies: tuple[str, ...]) -> None:
    """Run each remedy. The workload puts back the flags that they set, along with those of the spec."""
    if any("detaudit.fixes" in code for code in remedies):
        _undo_drop_ins_with_run(undo)
    for code in remedies:
        pass_on(exec, (code, {"torch": torch}), {})


def _undo_drop_ins_with_run(undo: ExitStack) -> None:
    """Make what `fixes.apply` changes last only until the end of the run."""
    from detaudit import fixes

    apply = fixes.apply

    def apply_until_end(**options: Any) -> Any:
        return undo.enter_context(apply(**options))

    patch(undo, fixes, "apply", apply_until_end)
