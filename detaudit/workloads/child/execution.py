"""Executes the model's file once for each run, each time as if it were the first.

The user's own modules are dropped from `sys.modules` in between, while installed packages stay loaded. Where that
cannot give a clean start, `CannotReload` is raised.
"""

import importlib
import importlib.util
import pickle
import random
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from detaudit.errors import CannotReload, UsageError
from detaudit.record.installed import is_installed
from detaudit.record.lines import rewriting
from detaudit.workloads.child.flags import read_settings, write_settings

_SPARE_NAME = "detaudit_target"
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


@dataclass
class ModelFile:
    """A model file or importable module, and what its executions have left in this process."""

    # This is an absolute path, or a dotted module name.
    name: str
    # This folder goes first on sys.path.
    folder: Path
    module: ModuleType | None = None
    executions: int = 0
    # These targets have been built from it before.
    built: set[str] = field(default_factory=set)
    _older_modules: frozenset[str] = field(default_factory=lambda: frozenset(sys.modules))
    _older_path: tuple[str, ...] = field(default_factory=lambda: tuple(sys.path))
    # Modules under these folders count as the user's own.
    _roots: set[Path] = field(default_factory=set)
    # The first execution changed these settings of torch, and left the generators in these states, by seed.
    _settings: dict[str, object] = field(default_factory=dict)
    _generators: dict[int, object] = field(default_factory=dict)

    def execute(self, seed: int) -> ModuleType:
        """Run the module's code anew; an installed package is only imported once."""
        self.forget()
        self._roots.add(self.folder.resolve())
        if sys.path[:1] != [str(self.folder)]:
            sys.path.insert(0, str(self.folder))
        sys.argv = [self.name]
        before, imported = read_settings(), set(sys.modules)
        try:
            self.module = self._run_file() if self.name.endswith(".py") else self._import()
        except (Exception, SystemExit) as error:
            if not self.executions:
                raise
            raise CannotReload(f"running {self.name} again raised {type(error).__name__}: {error}") from error
        self.executions += 1
        self._roots |= {Path(entry).resolve() for entry in sys.path if entry not in self._older_path}
        # Installed packages are imported by the first execution alone, and may set flags or draw numbers then.
        if self.executions == 1:
            self._settings = {name: value for name, value in read_settings().items() if value != before[name]}
            if set(sys.modules) - imported - set(self._own_modules()):
                self._generators[seed] = _generator_states()
        elif self.executions == 2 and seed in self._generators and self._generators[seed] != _generator_states():
            raise CannotReload(f"running {self.name} again left the random generators in another state")
        return self.reuse()

    def reuse(self) -> ModuleType:
        """Return the module without executing it again, and apply the settings that it made."""
        assert self.module is not None
        write_settings(self._settings)
        return self.module

    @property
    def is_installed(self) -> bool:
        """Whether the module is installed, so that executing it again would return the same object."""
        return self.module is not None and self.module.__name__ not in self._own_modules()

    def forget(self) -> None:
        """Drop the user's modules, so that their counters, generators and instances are built again."""
        own = set(self._own_modules())
        # A package imported anew would lack the compiled submodule that stays loaded.
        for name, module in list(sys.modules.items()):
            if name not in own and name.rpartition(".")[0] in own and getattr(module, "__file__", None):
                raise CannotReload(f"the compiled or installed module {name} cannot be loaded twice")
        for name in own:
            del sys.modules[name]

    def close(self) -> None:
        """Undo the changes to `sys.modules` and `sys.path`, to make way for another target."""
        for name in self._own_modules():
            del sys.modules[name]
        sys.path[:] = [entry for entry in sys.path if entry in self._older_path or entry != str(self.folder)]

    def _own_modules(self) -> list[str]:
        """Return the names of the user's modules that have been imported since this object was made."""
        newer = {name: module for name, module in list(sys.modules.items()) if name not in self._older_modules}
        # A module's top package must be the user's too, since torch.compile keeps generated modules in folders that may
        # be the user's.
        tops = {name for name, module in newer.items() if "." not in name and self._is_own(module)} - {"detaudit"}
        own = [name for name, module in newer.items() if name.partition(".")[0] in tops and self._is_own(module)]
        # A namespace package has no file to tell whose it is, so it goes with the user's modules inside it.
        with_files = [f"{name}." for name in own if vars(newer[name]).get("__file__")]
        return [name for name in own if any(each.startswith(f"{name}.") for each in with_files)]

    def _is_own(self, module: object) -> bool:
        # `getattr` is avoided, since lazy modules answer it by importing.
        attributes = vars(module) if isinstance(module, ModuleType) else {}
        file = attributes.get("__file__")
        if file == self.name:
            return True
        if isinstance(file, str):
            return file.endswith(".py") and self._holds(file)
        try:
            return any(self._holds(folder) for folder in attributes.get("__path__") or ())
        # It is a namespace package whose parent is gone, or its `__path__` is only a stand-in.
        except (KeyError, TypeError):
            return False

    def _holds(self, file: str) -> bool:
        """Return whether the file is in one of the user's folders, and is not installed."""
        if is_installed(file):
            return False
        path = Path(file).parent.resolve() / Path(file).name
        return not path.is_relative_to(_STANDARD_LIBRARY) and any(path.is_relative_to(root) for root in self._roots)

    def _run_file(self) -> ModuleType:
        # The module gets the file's own name if that is free, so that pickles and its helpers' imports find it.
        name = Path(self.name).stem
        importlib.invalidate_caches()
        found = importlib.util.find_spec(name) if name.isidentifier() and name not in sys.modules else None
        if found is None or found.origin != self.name:
            name = _SPARE_NAME
        spec = importlib.util.spec_from_file_location(name, self.name)
        assert spec is not None
        try:
            text = Path(self.name).read_bytes()
        except OSError as error:
            raise UsageError(f"cannot read {self.name}: {error.strerror}") from None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        # The file is compiled from source, as `python file.py` does: no cached bytecode is read or written.
        exec(rewriting.current(compile(text, self.name, "exec", dont_inherit=True)), vars(module))
        return module

    def _import(self) -> ModuleType:
        importlib.invalidate_caches()
        try:
            module = importlib.import_module(self.name)
        except ModuleNotFoundError as error:
            if not f"{self.name}.".startswith(f"{error.name}."):
                raise
            raise UsageError(
                f"no module named `{error.name}` in {self.folder} or among the installed packages"
            ) from None
        package = vars(sys.modules[self.name.partition(".")[0]])
        self._roots |= {Path(place).resolve() for place in package.get("__path__") or [package.get("__file__") or ""]}
        return module


_current: ModelFile | None = None


def source_of(name: str, folder: str | None) -> ModelFile:
    """Return the `ModelFile` for a target. It is the same object for as long as this process audits that file."""
    global _current
    place = Path(name).resolve().parent if name.endswith(".py") else Path(folder) if folder else None
    if _current is None or _current.name != name or place not in (None, _current.folder):
        if _current is not None:
            _current.close()
        _current = ModelFile(name, place or Path.cwd())
    return _current


def _generator_states() -> object:
    return bytes(torch.get_rng_state().numpy()), pickle.dumps(np.random.get_state()), random.getstate()
