"""Executes the model's file for each run that needs a new model, each time as if it were the first.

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
    # `job.py` notes here which targets it has built from the file.
    built: set[str] = field(default_factory=set)
    # These are the modules and the search path from before the first execution.
    _older_modules: frozenset[str] = field(default_factory=lambda: frozenset(sys.modules))
    _older_path: tuple[str, ...] = field(default_factory=lambda: tuple(sys.path))
    # Modules under these folders count as the user's own.
    _roots: set[Path] = field(default_factory=set)
    # The first execution changed these settings of torch.
    _settings: dict[str, object] = field(default_factory=dict)
    # If the first execution imported installed packages, this has the generators' states after it, under its seed.
    _generators: dict[int, object] = field(default_factory=dict)

    def execute(self, seed: int) -> ModuleType:
        """Run the module's code anew; an installed package is only imported once."""
        self._forget_own_modules()
        self._roots.add(self.folder.resolve())
        if sys.path[:1] != [str(self.folder)]:
            sys.path.insert(0, str(self.folder))
        sys.argv = [self.name]
        settings_before = read_settings()
        modules_before = set(sys.modules)
        try:
            self.module = self._run_file() if self.name.endswith(".py") else self._import()
        except (Exception, SystemExit) as error:
            if not self.executions:
                raise
            raise CannotReload(f"running {self.name} again raised {type(error).__name__}: {error}") from error
        self.executions += 1
        self._roots |= {Path(entry).resolve() for entry in sys.path if entry not in self._older_path}
        if self.executions == 1:
            self._keep_effects_of_imports(seed, settings_before, modules_before)
        elif self.executions == 2:
            # Only the first execution imports packages, so all later ones are like the second.
            self._require_same_generators(seed)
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

    def close(self) -> None:
        """Undo the changes to `sys.modules` and `sys.path`, to make way for another target."""
        for name in self._own_modules():
            del sys.modules[name]
        sys.path[:] = [entry for entry in sys.path if entry in self._older_path or entry != str(self.folder)]

    def _keep_effects_of_imports(self, seed: int, settings_before: dict[str, object], modules_before: set[str]) -> None:
        """Keep what the first execution did. Installed packages are imported only then, and may set flags or draw."""
        self._settings = {name: value for name, value in read_settings().items() if value != settings_before[name]}
        new_installed_modules = set(sys.modules) - modules_before - set(self._own_modules())
        if new_installed_modules:
            self._generators[seed] = _generator_states()

    def _require_same_generators(self, seed: int) -> None:
        if seed in self._generators and self._generators[seed] != _generator_states():
            raise CannotReload(f"running {self.name} again left the random generators in another state")

    def _forget_own_modules(self) -> None:
        """Drop the user's modules, so that their counters, generators and instances are built again."""
        own = set(self._own_modules())
        # A package imported anew would lack the compiled submodule that stays loaded.
        for name, module in list(sys.modules.items()):
            loses_its_package = name not in own and name.rpartition(".")[0] in own
            if loses_its_package and getattr(module, "__file__", None):
                raise CannotReload(f"the compiled or installed module {name} cannot be loaded twice")
        for name in own:
            del sys.modules[name]

    def _own_modules(self) -> list[str]:
        """Return the names of the user's modules that have been imported since this object was made."""
        newer = {name: module for name, module in list(sys.modules.items()) if name not in self._older_modules}
        # A module's top package must be the user's too, since torch.compile keeps generated modules in folders that may
        # be the user's.
        tops = {name for name, module in newer.items() if "." not in name and self._is_own(module)}
        tops.discard("detaudit")
        own = [name for name, module in newer.items() if name.partition(".")[0] in tops and self._is_own(module)]
        # A namespace package has no file to tell whose it is, so it goes with the user's modules inside it.
        with_files = [name for name in own if vars(newer[name]).get("__file__")]
        return [name for name in own if any(is_within_package(inner, name) for inner in with_files)]

    def _is_own(self, module: object) -> bool:
        if not isinstance(module, ModuleType):
            return False
        # `getattr` is avoided, since lazy modules answer it by importing.
        attributes = vars(module)
        file = attributes.get("__file__")
        if file == self.name:
            return True
        if isinstance(file, str):
            return file.endswith(".py") and self._is_own_path(file)
        try:
            return any(self._is_own_path(folder) for folder in attributes.get("__path__") or ())
        except (KeyError, TypeError):
            # It is a namespace package whose parent is gone, or its `__path__` is only a stand-in.
            return False

    def _is_own_path(self, file: str) -> bool:
        """Return whether the file is in one of the user's folders, and is not installed."""
        if is_installed(file):
            return False
        path = Path(file).parent.resolve() / Path(file).name
        if path.is_relative_to(_STANDARD_LIBRARY):
            return False
        return any(path.is_relative_to(root) for root in self._roots)

    def _module_name(self) -> str:
        """Return the file's own name if that is free, so that pickles and its helpers' imports find the module."""
        name = Path(self.name).stem
        importlib.invalidate_caches()
        if not name.isidentifier() or name in sys.modules:
            return _SPARE_NAME
        found = importlib.util.find_spec(name)
        if found is None or found.origin != self.name:
            return _SPARE_NAME
        return name

    def _run_file(self) -> ModuleType:
        name = self._module_name()
        spec = importlib.util.spec_from_file_location(name, self.name)
        assert spec is not None
        try:
            text = Path(self.name).read_bytes()
        except OSError as error:
            raise UsageError(f"cannot read {self.name}: {error.strerror}") from None
        module = importlib.util.module_from_spec(spec)
        sys.modules[name] = module
        # The file is compiled from source, as `python file.py` does: no cached bytecode is read or written.
        code = compile(text, self.name, "exec", dont_inherit=True)
        exec(rewriting.current(code), vars(module))
        return module

    def _import(self) -> ModuleType:
        importlib.invalidate_caches()
        try:
            module = importlib.import_module(self.name)
        except ModuleNotFoundError as error:
            # A module that the user's code fails to import is that code's error.
            if not is_within_package(self.name, str(error.name)):
                raise
            raise UsageError(
                f"no module named `{error.name}` in {self.folder} or among the installed packages"
            ) from None
        package = vars(sys.modules[self.name.partition(".")[0]])
        locations = package.get("__path__") or [package.get("__file__") or ""]
        self._roots |= {Path(location).resolve() for location in locations}
        return module


_current: ModelFile | None = None


def model_file(name: str, folder: str | None) -> ModelFile:
    """Return the `ModelFile` for a target. It is the same object for as long as this process audits that file."""
    global _current
    import_folder = _import_folder(name, folder)
    if _current is not None:
        if _current.name == name and import_folder in (None, _current.folder):
            return _current
        _current.close()
    _current = ModelFile(name, import_folder or Path.cwd())
    return _current


def is_within_package(module: str, package: str) -> bool:
    """Return whether the module is the package itself, or lies inside it. Both are given by their dotted names."""
    return f"{module}.".startswith(f"{package}.")


def _import_folder(name: str, folder: str | None) -> Path | None:
    if name.endswith(".py"):
        return Path(name).resolve().parent
    return Path(folder) if folder else None


def _generator_states() -> object:
    return bytes(torch.get_rng_state().numpy()), pickle.dumps(np.random.get_state()), random.getstate()
