"""Hooks wait for a module's import to end, also if they are set while it is under way."""

import importlib
import sys
from contextlib import ExitStack
from importlib.machinery import ModuleSpec

from detaudit.record.patching import when_imported


def test_all_who_wait_for_a_module_that_is_being_imported_are_told(tmp_path, monkeypatch):
    (tmp_path / "awaited.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    told = []
    with ExitStack() as undo:
        undo.callback(sys.modules.pop, "awaited")

        def wait_twice_more(module):
            when_imported(undo, "awaited", lambda module: told.append("first"))
            when_imported(undo, "awaited", lambda module: told.append("second"))

        when_imported(undo, "awaited", wait_twice_more)
        module = importlib.import_module("awaited")
        assert told == ["first", "second"]
        assert type(module.__spec__) is ModuleSpec
