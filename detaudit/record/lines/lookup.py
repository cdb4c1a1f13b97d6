"""Finds the values of a statement's names without running any of the program's code."""

import inspect
from collections.abc import Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from detaudit.trace.statements import Access

ABSENT: Any = object()
# A `torch.nn.Module` keeps some of its attributes in these dicts.
_OF_A_MODULE = ("_modules", "_parameters", "_buffers")


def look_up(access: Access, scopes: tuple[Mapping[str, Any], ...]) -> tuple[Any, bool]:
    """Return the value of an access such as `a.b[0]`, and whether all of it could be followed.

    If the next step would run code, the last value before that step is returned.
    """
    value = next((scope[name] for scope in scopes if (name := str(access[0])) in scope), ABSENT)
    for step in access[1:] if value is not ABSENT else ():
        found = _attribute(value, step) if isinstance(step, str) else _item(value, step[0])
        if found is ABSENT:
            return value, False
        value = found
    return value, True


def own_attributes(value: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def code_of(callee: object) -> CodeType | None:
    """Return the Python code that a call runs, if that can be seen without running anything."""
    if issubclass(type(callee), type):
        callee = inspect.getattr_static(callee, "__init__")
    elif type(callee) not in (MethodType, FunctionType):
        callee = inspect.getattr_static(type(callee), "forward", None) or inspect.getattr_static(callee, "__call__", 0)
    callee = callee.__func__ if type(callee) is MethodType else callee
    while type(callee) is FunctionType and type(wrapped := vars(callee).get("__wrapped__")) is FunctionType:
        callee = wrapped
    return callee.__code__ if type(callee) is FunctionType else None


def receiver_of(callee: object) -> object:
    """Return the object whose state a call may depend on: a method's `self`, or a callable object itself."""
    if type(callee) is not MethodType and not issubclass(type(callee), type):
        callee = own_attributes(callee).get("__wrapped__", callee)
    if type(callee) in (MethodType, BuiltinFunctionType):
        callee = callee.__self__  # type: ignore[attr-defined]
    return ABSENT if callee is None or is_code(callee) else callee


def is_code(value: object) -> bool:
    return issubclass(type(value), type | ModuleType | FunctionType | BuiltinFunctionType | MethodType)


def _attribute(owner: Any, name: str) -> Any:
    own = own_attributes(owner)
    if name in own and not issubclass(type(owner), type):
        return own[name]
    found = inspect.getattr_static(owner, name, ABSENT)
    if found is ABSENT:
        kept = (own[each] for each in _OF_A_MODULE if isinstance(own.get(each), dict))
        return next((each[name] for each in kept if name in each), ABSENT)
    if type(found) in (staticmethod, classmethod):
        return found.__func__
    if issubclass(type(owner), type):
        return found
    if type(found) is property and type(found.fget) is FunctionType:
        # Reading a property is a call, so its getter is returned.
        return MethodType(found.fget, owner)
    if type(found) in (FunctionType, MemberDescriptorType):
        try:
            return found.__get__(owner)
        except AttributeError:
            return ABSENT
    return ABSENT if hasattr(type(found), "__get__") else found


def _item(owner: Any, key: Any) -> Any:
    if type(owner) is dict:
        return owner.get(key, ABSENT)
    # The owner is a module with numbered children, such as a `Sequential`.
    if isinstance(layers := own_attributes(owner).get("_modules"), dict):
        return layers.get(str(key), ABSENT)
    is_index = type(owner) in (list, tuple) and type(key) is int and key < len(owner)
    return owner[key] if is_index else ABSENT
