"""Python imports this at start-up, in an audited program and in each interpreter that it starts."""

import importlib.machinery
import importlib.util
import os
import sys


def _load(name: str, folders: list[str]) -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec is not None and spec.loader is not None:
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    _load("sitecustomize", sys.path)  # the one that this file hides
    if "DETAUDIT_PLAN" in os.environ:
        # The program's interpreter need not have detaudit installed, and must use this very copy.
        _load("detaudit", [os.path.dirname(os.path.dirname(os.path.dirname(here)))])
        importlib.import_module("detaudit.record.boot").start()


_start()
