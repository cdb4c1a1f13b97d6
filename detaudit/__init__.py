"""Finds where and why two seeded PyTorch runs disagree.

The public API is `run`, `assert_identical`, the `Report` that they return, `UsageError`, and `detaudit.fixes`.
"""

import importlib
import random
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from detaudit.api import assert_identical, run
    from detaudit.errors import UsageError
    from detaudit.report.model import Report

__version__ = "0.1.0"
__all__ = ["Report", "UsageError", "assert_identical", "run"]
_HOMES = {"run": "api", "assert_identical": "api", "Report": "report.model", "UsageError": "errors"}


def __getattr__(name: str) -> object:
    """Load the public names on first use, so that the command line and the pytest plugin start without torch."""
    if name == "fixes":
        return importlib.import_module("detaudit.fixes")
    if name not in _HOMES:
        raise AttributeError(f"module 'detaudit' has no attribute {name!r}")
    state = random.getstate()  # rich draws a number as it is imported
    try:
        return getattr(importlib.import_module(f"detaudit.{_HOMES[name]}"), name)
    finally:
        random.setstate(state)
