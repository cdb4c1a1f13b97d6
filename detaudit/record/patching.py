"""Replaces attributes for the length of a run, also in modules that are imported later.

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
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import CodeType, FrameType, ModuleType
from typing import Any, TypeVar, cast

from detaudit.record.headroom import headroom

Function = TypeVar("Function", bound=Callable[..., Any])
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
    ends_in_recorder = stack and _is_recorder(stack[-1]) and stack[-1].f_code is not pass_on.__code__
    return stack[-1] if ends_in_recorder else None


def unfinished_frame(stack: Sequence[FrameType]) -> FrameType | None:
    """Return the recorder's frame that must finish before the program's code may interrupt this stack, if any."""
    # A context manager works for the frame that uses it, and a generator's frame may never return.
    frames = [frame for frame in stack if frame.f_code.co_filename != contextlib.__file__]
    frames = [frame for frame in frames if not (_is_recorder(frame) and _is_generator(frame))]
    return frames[-1] if frames and _is_recorder(frames[-1]) else working_frame(frames)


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


def did_not_fit(error: Exception) -> bool:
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


def wrap(undo: ExitStack, owner: object, name: str, around: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `around(original, ...)`."""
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
            return original(*args, **kwargs)
        headroom.used += frames
        try:
            if headroom.used > headroom.granted:
                headroom.grow()
            if active:
                return around(handed, *args, **kwargs)
        except Exception as error:
            if not did_not_fit(error):
                leaving(error)
                raise
        finally:
            headroom.used -= frames
        return pass_on(original, args, kwargs)

    # Pickle looks a function up by these names, and must find the wrapper there.
    if isinstance(owner, type):
        wrapper.__module__, wrapper.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
    elif isinstance(owner, ModuleType):
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    undo.callback(active.clear)
    patch(undo, owner, name, wrapper)


class StandIn:
    """Takes the place of a built-in function. Like one, it does not become a method when a class holds it."""

    def __init__(self, original: Callable[..., Any], around: Callable[..., Any], module: str) -> None:
        functools.update_wrapper(self, original)
        self._original, self._around, self.__module__ = original, around, module
        self._handed = passing_on(original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return self._original(*args, **kwargs)
        try:
            return self._around(self._handed, *args, **kwargs)
        except Exception as error:
            if not did_not_fit(error):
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


def when_imported(undo: ExitStack, name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` on a module once its code has run to the end, which may be now."""
    module = sys.modules.get(name)
    if module is None:
        finder = _Finder(name, guarded(action))
        sys.meta_path.insert(0, finder)
        undo.callback(finder.remove)
    elif getattr(module.__spec__, "_initializing", False):
        _when_initialized(undo, module, action)
    else:
        guarded(action)(module)


def hook(undo: ExitStack, module: str, path: str, around: Callable[..., Any]) -> None:
    """Wrap `module.path` once the module is imported. Do nothing if the installed version has no such name."""

    def install(owner: Any) -> None:
        *parents, name = path.split(".")
        for parent in parents:
            owner = getattr(owner, parent, None)
        if hasattr(owner, name):
            wrap(undo, owner, name, around)

    when_imported(undo, module, install)


def _when_initialized(undo: ExitStack, module: ModuleType, action: Callable[[ModuleType], None]) -> None:
    """Call `action` when a half-imported module is done, which shows as Python clearing a flag on its spec."""
    spec: Any = module.__spec__
    plain: Any = type(spec)

    def set_attribute(_: object, name: str, value: object) -> None:
        has_ended = name == "_initializing" and not value
        if has_ended:
            spec.__class__ = plain
        # An earlier call of this function may be waiting too, and its class is `plain`.
        plain.__setattr__(spec, name, value)
        if has_ended:
            # This checks again, since an import that failed may be retried.
            when_imported(undo, module.__name__, action)

    spec.__class__ = type(plain.__name__, (plain,), {"__setattr__": set_attribute})
    undo.callback(setattr, spec, "__class__", plain)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which takes a quarter of the time that torch needs to load."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class _Finder(importlib.abc.MetaPathFinder):
    """Calls `action` once a module has run. It outlasts a mere search, as libraries also look without importing."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action
        self._finding = False

    def remove(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname != self._name or self._finding:
            return None
        self._finding = True
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            specs = (pass_on(finder.find_spec, (fullname, path, target), {}) for finder in finders)
            spec = next((spec for spec in specs if spec is not None), None)
        finally:
            self._finding = False
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                # Another finder may be waiting for the same module, and have removed the attribute.
                vars(loader).pop("exec_module", None)
                with _collector_paused():
                    pass_on(execute, (module,), {})
                if self in sys.meta_path:
                    self.remove()
                    self._action(module)

            loader.exec_module = exec_module
        return spec
