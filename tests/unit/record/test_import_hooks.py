"""Hooks wait for a module's import to end, also if they are set while it is under way."""

import gc
import importlib
import importlib.util
import sys
from contextlib import ExitStack
from importlib.machinery import ModuleSpec

import pytest

from detaudit import interrupts
from detaudit.record.patching import before_import, when_imported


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


def test_one_finder_serves_all_who_wait_and_leaves_with_them(tmp_path, monkeypatch):
    (tmp_path / "awaited").mkdir()
    (tmp_path / "awaited" / "__init__.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    finders = list(sys.meta_path)
    told = []
    with ExitStack() as undo:
        undo.callback(sys.modules.pop, "awaited")
        when_imported(undo, "awaited", lambda module: told.append("first"))
        when_imported(undo, "awaited", lambda module: told.append("second"))
        when_imported(undo, "never_imported", lambda module: told.append("never"))
        before_import(undo, "awaited", lambda: told.append("before"))
        assert sys.meta_path[1:] == finders
        importlib.util.find_spec("awaited")
        assert told == ["before"]
        importlib.import_module("awaited")
    assert told == ["before", "first", "second"]
    assert sys.meta_path == finders


def test_a_loader_that_serves_many_modules_tells_only_of_the_awaited_one(monkeypatch):
    class Importer:
        """Like Python's importer of built-in modules, this class is itself the finder and the loader."""

        @classmethod
        def find_spec(cls, name, path=None, target=None):
            return ModuleSpec(name, cls) if name in ("awaited", "another") else None

        create_module = staticmethod(lambda spec: None)
        exec_module = staticmethod(lambda module: None)

    monkeypatch.setattr(sys, "meta_path", [Importer, *sys.meta_path])
    exec_module = Importer.exec_module
    told = []
    with ExitStack() as undo:
        when_imported(undo, "awaited", lambda module: told.append(module.__name__))
        importlib.util.find_spec("awaited")
        for name in ("another", "awaited"):
            importlib.import_module(name)
            del sys.modules[name]
    assert told == ["awaited"]
    assert Importer.exec_module is exec_module


@pytest.mark.parametrize(("frozen", "expected"), [(0, 2 * ["count", "freeze", "unfreeze"]), (50_000, ["count"])])
def test_objects_are_aged_once_for_each_module_unless_the_program_has_frozen_some(monkeypatch, frozen, expected):
    calls = []
    monkeypatch.setattr(interrupts, "_has_program_frozen", False)
    with ExitStack() as undo, monkeypatch.context() as patches:
        when_imported(undo, "never_imported", lambda module: None)
        patches.setattr(gc, "get_freeze_count", lambda: calls.append("count") or frozen)
        patches.setattr(gc, "freeze", lambda: calls.append("freeze"))
        patches.setattr(gc, "unfreeze", lambda: calls.append("unfreeze"))
        for name in ("missing", "missing", "missing", "also_missing"):
            assert importlib.util.find_spec(f"{name}_{frozen}") is None
    assert calls == expected
