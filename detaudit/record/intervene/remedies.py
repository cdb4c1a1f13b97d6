"""Applies the remedies of a `--fix` trial by running the very lines that the report hands over."""

from contextlib import ExitStack

import torch

from detaudit.record.patching import pass_on, patch


def apply_remedies(undo: ExitStack, remedies: tuple[str, ...]) -> None:
    """Run each remedy. The workload puts back the flags that they set, along with those of the spec."""
    if any("detaudit.fixes" in code for code in remedies):
        from detaudit import fixes

        apply = fixes.apply
        patch(undo, fixes, "apply", lambda **options: undo.enter_context(apply(**options)))
    for code in remedies:
        pass_on(exec, (code, {"torch": torch}), {})
