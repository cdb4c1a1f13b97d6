"""Starts the recorder, or only the guard against uploads, in an audited program and each interpreter that it starts.

Python imports a module of this name at start-up. This one takes its folder off `sys.path` again, and first runs any
other sitecustomize that it hides.

Any Python that the program starts runs this file, even one that is too old for the rest of detaudit. So the file uses
no recent syntax, and spells out the names that `trace/names.py` has.
"""

import importlib.machinery
import importlib.util
import os
import sys

_LONGEST_COMMAND = 200


def _load(name: str, folders: "list[str]") -> None:
    """Import the module `name` from one of `folders`, if it is there."""
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec is not None and spec.loader is not None:
        module = importlib.util.module_from_spec(spec)
        sys.modules[name] = module
        spec.loader.exec_module(module)


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    try:
        _load("sitecustomize", sys.path)
    finally:
        package = os.path.dirname(os.path.dirname(here))
        if "DETAUDIT_PLAN" in os.environ:
            _start_recorder(package)
        elif "DETAUDIT_UPLOADS" in os.environ and sys.version_info >= (3, 10):
            _load_detaudit(package)
            _guard_uploads()


def _load_detaudit(package: str) -> None:
    # The program's interpreter need not have detaudit installed, and must use this very copy.
    _load("detaudit", [os.path.dirname(package)])


def _guard_uploads() -> None:
    importlib.import_module("detaudit.record.uploads.guard").start()


def _start_recorder(package: str) -> None:
    try:
        _load_detaudit(package)
        if "DETAUDIT_UPLOADS" in os.environ:
            _guard_uploads()
        importlib.import_module("detaudit.record.boot").start()
    except Exception:
        _note_unrecorded()
        raise


def _note_unrecorded() -> None:
    """Leave a file in the run's folder which says that this process is not recorded."""
    arguments = getattr(sys, "orig_argv", [])[1:]
    command = " ".join([sys.executable, *arguments])
    path = os.path.join(os.environ["DETAUDIT_FOLDER"], f"{os.getpid()}.unrecorded")
    with open(path, "wb") as note:
        note.write(os.fsencode(command[:_LONGEST_COMMAND]))


_start()
