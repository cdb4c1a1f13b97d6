"""The recorder's one way to change other code. Each change lasts until the `undo` stack that it was given is closed.

`patch` sets an attribute. `wrap` and `stand_in` put a function of the recorder's around another, and `hook` does so
once a module is imported. `when_imported` and `before_import` wait for an import with any other action.

Wrappers mix the recorder's frames with the program's on one stack, so this module also tells them apart. Code that is
called from a `transparent` function, such as `pass_on`, works for the program. Code that is called from any other
function of the recorder works for the recorder. That decides whose fault an error is, and when a signal handler may
run.
"""

import contextlib
import ctypes
import functools
import gc
import importlib.abc
import importlib.machinery
import inspect
import itertools
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from types import CodeType, FrameType, ModuleType
from typing import Any, TypeVar, cast

from detaudit.interrupts import age_all_objects, quick_imports
from detaudit.record.headroom import headroom

Function = TypeVar("Function", bound=Callable[..., Any])
# This is given the original and the positional arguments of a call. It returns the function to call with them, or None.
Shortcut = Callable[[Callable[..., Any], tuple[Any, ...]], Callable[..., Any] | None]
_ABSENT = object()
# This is Py_TPFLAGS_IMMUTABLETYPE.
_IMMUTABLE = 1 << 8
_RECORDER = os.path.dirname(__file__) + os.sep
# These wrappers call on into the user's code, which torch.compile must still be able to see.
TRANSPARENT: set[CodeType] = set()
# These listeners get each error that passes from the recorder to the program, whoever raised it.
on_error: list[Callable[[Exception], None]] = []


def is_traced() -> bool:
    """Return whether torch.compile is tracing this code. `hide_from_dynamo` replaces this function."""
    return False


def transparent(function: Function) -> Function:
    """Mark a wrapper as one that calls the program's code, so that torch.compile may look through it."""
    TRANSPARENT.add(function.__code__)
    return function


@transparent
def pass_on(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call for the program. Built-in code has no frame, so this frame marks its errors as the program's."""
    return function(*args, **kwargs)


def passing_on(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that each call goes through `pass_on`."""
    return transparent(lambda *args, **kwargs: pass_on(function, args, kwargs))


def is_own_call(frame: FrameType | None) -> bool:
    """Return whether `frame` works for the recorder itself, and not for the program through a wrapper."""
    while frame is not None and not frame.f_code.co_filename.startswith(_RECORDER):
        frame = frame.f_back
    return frame is not None and frame.f_code not in TRANSPARENT


def working_frame(stack: Sequence[FrameType]) -> FrameType | None:
    """Return the frame in which the recorder works for itself, if any. `stack` has the outermost frame first."""
    for frame, callee in itertools.pairwise(stack):
        if _works(frame) and (_is_wrapper(callee) or not _is_recorder(callee)):
            return frame
    if stack and _is_recorder(stack[-1]) and stack[-1].f_code is not pass_on.__code__:
        return stack[-1]
    return None


def unfinished_frame(stack: Sequence[FrameType]) -> FrameType | None:
    """Return the recorder's frame that must finish before the program's code may interrupt this stack, if any."""
    # A context manager works for the frame that uses it, and a generator's frame may never return.
    frames = [frame for frame in stack if frame.f_code.co_filename != contextlib.__file__]
    frames = [frame for frame in frames if not (_is_recorder(frame) and _is_generator(frame))]
    if frames and _is_recorder(frames[-1]):
        return frames[-1]
    return working_frame(frames)


def _is_recorder(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_RECORDER)


def _is_wrapper(frame: FrameType) -> bool:
    """Return whether this frame is a call of a wrapped function, as when the recorder itself calls `torch.save`."""
    return frame.f_code.co_filename == __file__ and frame.f_code.co_name in ("wrapper", "__call__")


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _works(frame: FrameType) -> bool:
    """Return whether what this frame calls works for the recorder. A generator may iterate the program's items."""
    return _is_recorder(frame) and frame.f_code not in TRANSPARENT and not _is_generator(frame)


def leaving(error: Exception) -> None:
    """Report an error that is about to leave the recorder. Every entry point of the recorder calls this."""
    for listener in on_error:
        listener(error)


def guarded(function: Function) -> Function:
    """Make `function` an entry point for torch or Python to call, so that its errors are reported. `wrap` does too."""

    @functools.wraps(function, updated=())
    @transparent
    def guard(*args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return function(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        except Exception as error:
            leaving(error)
            raise

    return cast(Function, guard)


def _did_not_fit(error: Exception) -> bool:
    """Return whether a call failed on its arguments alone. The original, not its wrapper, should then judge them."""
    return isinstance(error, TypeError) and error.__traceback__ is not None and error.__traceback__.tb_next is None


def patch(undo: ExitStack, owner: object, name: str, value: object) -> None:
    """Set `owner.name` to `value` until `undo` is closed."""
    before = vars(owner).get(name, _ABSENT)
    is_built_in = isinstance(owner, type) and owner.__flags__ & _IMMUTABLE
    assign: Callable[[Any, str, object], None] = _replace_method if is_built_in else setattr
    assign(owner, name, value)
    if before is _ABSENT:
        undo.callback(delattr, owner, name)
    else:
        undo.callback(assign, owner, name, before)


def _replace_method(owner: type, name: str, value: object) -> None:
    """Like `setattr`, but for a type that is written in C, which refuses that."""
    (members,) = gc.get_referents(vars(owner))
    members[name] = value
    # Python has cached the old method.
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def wrap(
    undo: ExitStack,
    owner: object,
    name: str,
    around: Callable[..., Any],
    *,
    traced: bool = False,
    shortcut: Shortcut | None = None,
) -> None:
    """Make `owner.name(...)` call `around(original, ...)`.

    torch.compile sees only the original, unless `traced` asks for `around` to become part of the compiled code.
    A `shortcut` spares frequent calls the way through `around`.
    """
    original = getattr(owner, name)
    # A transparent wrapper calls into Python, which has frames of its own, and is on the hot path.
    is_transparent = getattr(around, "__code__", None) in TRANSPARENT
    handed = original if is_transparent else passing_on(original)
    # This many frames lie between the program's call and the original.
    frames = 2 if is_transparent else 4
    # Someone may keep the wrapper, as `from x import y` does; after the run it must only pass calls on.
    active = [True]

    @functools.wraps(original)
    @transparent
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_traced():
            if traced and active:
                return around(handed, *args, **kwargs)
            return original(*args, **kwargs)
        headroom.used += frames
        try:
            if headroom.used > headroom.granted:
                headroom.grow()
            if active:
                direct = shortcut and shortcut(handed, args)
                if direct:
                    return direct(*args, **kwargs)
                return around(handed, *args, **kwargs)
        except Exception as error:
            if not _did_not_fit(error):
                leaving(error)
                raise
        finally:
            headroom.used -= frames
        return pass_on(original, args, kwargs)

    # Pickle looks a function up by these names, and must find the wrapper there.
    if isinstance(owner, type):
        wrapper.__module__ = owner.__module__
        wrapper.__qualname__ = f"{owner.__qualname__}.{name}"
    elif isinstance(owner, ModuleType):
        wrapper.__module__ = owner.__name__
        wrapper.__qualname__ = name
    undo.callback(active.clear)
    patch(undo, owner, name, wrapper)


class StandIn:
    """Takes the place of a built-in function. Like one, it does not become a method when a class holds it."""

    def __init__(self, original: Callable[..., Any], around: Callable[..., Any], module: str) -> None:
        functools.update_wrapper(self, original)
        self.__module__ = module
        self._original = original
        self._around = around
        self._handed = passing_on(original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return self._original(*args, **kwargs)
        try:
            return self._around(self._handed, *args, **kwargs)
        except Exception as error:
            if not _did_not_fit(error):
                leaving(error)
                raise
        return pass_on(self._original, args, kwargs)

    # Numba looks built-ins up in a table, which may have been made before this run or during another.
    def __eq__(self, other: object) -> bool:
        return self._original is getattr(other, "_original", other)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> str:
        return str(self._original.__name__)

    def __repr__(self) -> str:
        return repr(self._original)


def stand_in(undo: ExitStack, module: ModuleType, name: str, around: Callable[..., Any]) -> None:
    """Like `wrap`, but for a built-in function of a module. `around` may still be called after the run."""
    patch(undo, module, name, StandIn(getattr(module, name), around, module.__name__))


def replace_references(undo: ExitStack, owner: object, replacements: Mapping[int, object]) -> None:
    """Patch the names that `owner` has for replaced functions, as after `from time import time`.

    `replacements` has each new function under the id of the old one.
    """
    # `vars` would make a lazy module load.
    members = object.__getattribute__(owner, "__dict__")
    for name, value in list(members.items()):
        original = value
        # A module that was imported during an earlier run holds that run's stand-in.
        if id(value) not in replacements and type(value) is StandIn:
            original = value.__wrapped__
        if id(original) in replacements:
            patch(undo, owner, name, replacements[id(original)])


def hook(undo: ExitStack, module: str, path: str, around: Callable[..., Any]) -> None:
    """Wrap `module.path` once the module is imported. Do nothing if the installed version has no such name."""

    def install(owner: Any) -> None:
        *parents, name = path.split(".")
        for parent in parents:
            owner = getattr(owner, parent, None)
        if hasattr(owner, name):
            wrap(undo, owner, name, around)

    when_imported(undo, module, install)


def when_imported(undo: ExitStack, name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` on a module once its code has run to the end, which may be now."""
    module = sys.modules.get(name)
    if module is None:
        _import_hook.add(undo, _import_hook.after[name], guarded(action))
    elif getattr(module.__spec__, "_initializing", False):
        _when_initialized(undo, module, action)
    else:
        guarded(action)(module)


def before_import(undo: ExitStack, package: str, action: Callable[[], None]) -> None:
    """Call `action` before any code of a top-level package runs, or now if it is too late for that."""
    if package in sys.modules:
        action()
    else:
        _import_hook.add(undo, _import_hook.before[package], guarded(action))


def _when_initialized(undo: ExitStack, module: ModuleType, action: Callable[[ModuleType], None]) -> None:
    """Call `action` when a half-imported module is done.

    Such a module is past the import hook. Its end shows only as Python clearing a flag on its spec.
    """
    spec: Any = module.__spec__
    earlier_class: Any = type(spec)

    def set_attribute(_: object, name: str, value: object) -> None:
        has_ended = name == "_initializing" and not value
        if has_ended:
            spec.__class__ = earlier_class
        # An earlier call of this function may be waiting too, and it learns of the end through its class.
        earlier_class.__setattr__(spec, name, value)
        if has_ended:
            # This checks again, since an import that failed may be retried.
            when_imported(undo, module.__name__, action)

    spec.__class__ = type(earlier_class.__name__, (earlier_class,), {"__setattr__": set_attribute})
    undo.callback(setattr, spec, "__class__", earlier_class)


_Actions = list[Callable[..., None]]


class _ImportHook(importlib.abc.MetaPathFinder):
    """The recorder's one entry in `sys.meta_path`. It leaves the finding to the others, and calls each action once."""

    def __init__(self) -> None:
        # These actions wait for a package's import to begin, and for a module's to end.
        self.before: defaultdict[str, _Actions] = defaultdict(list)
        self.after: defaultdict[str, _Actions] = defaultdict(list)
        self._being_found: set[str] = set()
        self._sought: set[str] = set()

    def add(self, undo: ExitStack, actions: _Actions, action: Callable[..., None]) -> None:
        actions.append(action)
        undo.callback(self._cancel, actions, action)
        # A finder that the program has put in front would take modules unseen.
        sys.meta_path[:] = [self, *self._other_finders()]

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        # A program may try a failing import in each step, which must not keep its garbage from being collected.
        if fullname not in self._sought:
            self._sought.add(fullname)
            age_all_objects()
        # Another finder may have taken the package itself, so its submodules count too.
        package, _, _ = fullname.partition(".")
        if self.before.get(package):
            _call_once(self.before[package])
        # Another finder may delegate to all of `sys.meta_path`, and so come back here.
        if not self.after.get(fullname) or fullname in self._being_found:
            return None
        self._being_found.add(fullname)
        try:
            spec = self._ask_other_finders(fullname, path, target)
        finally:
            self._being_found.discard(fullname)
        # The actions stay until the module runs, since libraries also search without importing.
        if spec is not None and spec.loader is not None:
            self._watch_loader(spec.loader, spec.name, self.after[fullname])
        return spec

    def _cancel(self, actions: _Actions, action: Callable[..., None]) -> None:
        with suppress(ValueError):
            actions.remove(action)
        # The hook never leaves during an import, since Python would then skip the finder behind it.
        if not any(self.before.values()) and not any(self.after.values()):
            sys.meta_path[:] = self._other_finders()

    def _other_finders(self) -> list[Any]:
        return [finder for finder in sys.meta_path if finder is not self]

    def _ask_other_finders(self, *arguments: object) -> importlib.machinery.ModuleSpec | None:
        for finder in self._other_finders():
            if hasattr(finder, "find_spec"):
                spec: importlib.machinery.ModuleSpec | None = pass_on(finder.find_spec, arguments, {})
                if spec is not None:
                    return spec
        return None

    def _watch_loader(self, loader: importlib.abc.Loader, name: str, actions: _Actions) -> None:
        execute = loader.exec_module
        undo = ExitStack()

        def exec_module(module: ModuleType) -> None:
            undo.close()
            # One loader may serve many modules, as that of the built-in ones does.
            is_awaited = getattr(module.__spec__, "name", name) == name
            with quick_imports():
                pass_on(execute, (module,), {})
                if is_awaited:
                    _call_once(actions, module)

        patch(undo, loader, "exec_module", exec_module)


def _call_once(actions: _Actions, *arguments: object) -> None:
    """Call the actions in the order in which they were added, and take each off the list."""
    for action in list(actions):
        if action in actions:
            actions.remove(action)
            action(*arguments)


_import_hook = _ImportHook()
