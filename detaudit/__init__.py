"""Finds where and why two seeded PyTorch runs disagree.

The public API is `run`, `assert_identical`, the `Report` that they return, `UsageError`, and `detaudit.fixes`.

An audit runs a workload (a model, a function or a script) several times, records hashes of its tensors in traces, and
compares the traces. Where they differ, it finds the origins, and holds them fixed to prove that nothing else differs.
Read `audit.py` first: it calls each stage in turn.
"""

import importlib
import random
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from detaudit.api import assert_identical, run
    from detaudit.errors import UsageError
    from detaudit.report.public import Report

__version__ = "0.1.0"
__all__ = ["Report", "UsageError", "assert_identical", "run"]
# This maps each public name to the module that defines it.
_MODULE_OF = {"run": "api", "assert_identical": "api", "Report": "report.public", "UsageError": "errors"}


def __getattr__(name: str) -> object:
    """Load the public names on first use, so that the command line and the pytest plugin start without torch."""
    if name == "fixes":
        return importlib.import_module("detaudit.fixes")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'detaudit' has no attribute {name!r}")
    # Importing rich draws a number from `random`, which must not change the caller's sequence.
    state = random.getstate()
    try:
        module = importlib.import_module(f"detaudit.{_MODULE_OF[name]}")
    finally:
        random.setstate(state)
    return getattr(module, name)
