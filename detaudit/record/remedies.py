"""Applies the remedies of a `--fix` trial by running the very lines that the report hands over."""

from contextlib import ExitStack

import torch

from detaudit.record.patching import patch


def apply_remedies(undo: ExitStack, remedies: tuple[str, ...]) -> None:
    if not remedies:
        return
    cudnn, cuda = torch.backends.cudnn, torch.backends.cuda
    undo.callback(torch.set_num_threads, torch.get_num_threads())
    undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
    undo.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
    for name in ("flash", "mem_efficient", "cudnn", "math"):
        undo.callback(getattr(cuda, f"enable_{name}_sdp"), getattr(cuda, f"{name}_sdp_enabled")())
    if any("use_deterministic_algorithms" in code for code in remedies):
        strict = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        undo.callback(torch.use_deterministic_algorithms, strict, warn_only=warn_only)
    if any("detaudit.fixes" in code for code in remedies):
        from detaudit import fixes

        apply = fixes.apply
        patch(undo, fixes, "apply", lambda **options: undo.enter_context(apply(**options)))
    for code in remedies:
        exec(code, {"torch": torch})
