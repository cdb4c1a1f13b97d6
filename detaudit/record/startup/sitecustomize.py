"""Starts the recorder, or only the guard against uploads, in an audited program and each interpreter that it starts.

Python imports a module of this name at start-up. This one takes its folder off `sys.path` again, and first runs any
other sitecustomize that it hides.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _load(name: str, folders: "list[str]") -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec is not None and spec.loader is not None:
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _note_unrecorded() -> None:
    """Leave a file that says this process is not recorded. Its Python may be too old for the rest of detaudit."""
    with open(os.path.join(os.environ["DETAUDIT_FOLDER"], f"{os.getpid()}.unrecorded"), "wb") as note:
        note.write(os.fsencode(" ".join([sys.executable, *getattr(sys, "orig_argv", [])[1:]])[:200]))


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    try:
        _load("sitecustomize", sys.path)
    finally:
        root = os.path.dirname(os.path.dirname(os.path.dirname(here)))
        if "DETAUDIT_PLAN" in os.environ:
            _record(root)
        elif "DETAUDIT_UPLOADS" in os.environ and sys.version_info >= (3, 10):
            _prepare(root)


def _prepare(root: str) -> None:
    # The program's interpreter need not have detaudit installed, and must use this very copy.
    _load("detaudit", [root])
    if "DETAUDIT_UPLOADS" in os.environ:
        importlib.import_module("detaudit.record.uploads.guard").start()


def _record(root: str) -> None:
    try:
        _prepare(root)
        importlib.import_module("detaudit.record.boot").start()
    except Exception:
        _note_unrecorded()
        raise


_start()
