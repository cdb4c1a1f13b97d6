"""Applies the remedies of a `--fix` trial by running the very lines that the report hands over."""

from contextlib import ExitStack

import torch

from detaudit.record.patching import patch


def apply_remedies(undo: ExitStack, remedies: tuple[str, ...]) -> None:
    """The flags that these set are put back by the workload, along with those of the spec."""
    if any("detaudit.fixes" in code for code in remedies):
        from detaudit import fixes

        apply = fixes.apply
        patch(undo, fixes, "apply", lambda **options: undo.enter_context(apply(**options)))
    for code in remedies:
        exec(code, {"torch": torch})
