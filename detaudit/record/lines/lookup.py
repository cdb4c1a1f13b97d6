"""Finds the values of a statement's names, and tells what they are, without running any of the program's code."""

import inspect
import sys
from collections.abc import Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from detaudit.trace.statements import Access

# This stands for no value, where None could be one of the program's.
ABSENT: Any = object()
# These are the namespaces in which a name is looked up, innermost first.
Scopes = tuple[Mapping[str, Any], ...]
# A `torch.nn.Module` keeps some of its attributes in these dicts.
_MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")


def look_up(access: Access, scopes: Scopes) -> tuple[Any, bool]:
    """Return the value of an access such as `a.b[0]`, and whether all of it could be followed.

    If the next step would run code, the last value before that step is returned. An unknown name gives ABSENT.
    """
    name = str(access[0])
    for scope in scopes:
        if name in scope:
            value = scope[name]
            break
    else:
        return ABSENT, True
    for step in access[1:]:
        found = attribute_of(value, step) if isinstance(step, str) else _item_of(value, step[0])
        if found is ABSENT:
            return value, False
        value = found
    return value, True


def attribute_of(owner: Any, name: str) -> Any:
    """Return an attribute as Python would, or ABSENT if that would run code. A property gives its getter."""
    is_class = issubclass(type(owner), type)
    own = own_attributes(owner)
    if name in own and not is_class:
        return own[name]
    found = inspect.getattr_static(owner, name, ABSENT)
    if found is ABSENT:
        for registry in map(own.get, _MODULE_REGISTRIES):
            if isinstance(registry, dict) and name in registry:
                return registry[name]
        return ABSENT
    if type(found) in (staticmethod, classmethod):
        return found.__func__
    if is_class:
        return found
    if type(found) is property and type(found.fget) is FunctionType:
        # Reading a property is a call, so its getter is returned.
        return MethodType(found.fget, owner)
    if type(found) in (FunctionType, MemberDescriptorType):
        try:
            return found.__get__(owner)
        except AttributeError:
            return ABSENT
    is_descriptor = hasattr(type(found), "__get__")
    return ABSENT if is_descriptor else found


def own_attributes(value: object) -> dict[str, Any]:
    """Return a copy of the value's `__dict__`, which is empty if it has none."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def code_of(callee: object) -> CodeType | None:
    """Return the Python code that a call runs, if that can be seen without running anything."""
    function: Any = callee
    if issubclass(type(callee), type):
        function = inspect.getattr_static(callee, "__init__")
    elif type(callee) not in (MethodType, FunctionType):
        function = inspect.getattr_static(type(callee), "forward", None)
        if function is None:
            function = inspect.getattr_static(callee, "__call__", None)
    if type(function) is MethodType:
        function = function.__func__
    if type(function) is not FunctionType:
        return None
    while type(vars(function).get("__wrapped__")) is FunctionType:
        function = vars(function)["__wrapped__"]
    code: CodeType = function.__code__
    return code


def receiver_of(callee: object) -> object:
    """Return the object whose state a call may depend on: a method's `self`, or a callable object itself."""
    receiver: Any = callee
    if type(callee) is not MethodType and not issubclass(type(callee), type):
        receiver = own_attributes(callee).get("__wrapped__", callee)
    if type(receiver) in (MethodType, BuiltinFunctionType):
        receiver = receiver.__self__
    if receiver is None or is_code(receiver):
        return ABSENT
    return receiver


def is_code(value: object) -> bool:
    """Return whether the value is a class, a module or a function, and so is no data."""
    return issubclass(type(value), (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType))


def is_instance(value: object, module: str, name: str) -> bool:
    """Like `isinstance`, but it imports nothing, and does not ask a proxy for its class."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(value), kind)


def _item_of(owner: Any, key: Any) -> Any:
    if type(owner) is dict:
        return owner.get(key, ABSENT)
    children = own_attributes(owner).get("_modules")
    if isinstance(children, dict):
        # The owner is a module with numbered children, such as a `Sequential`.
        return children.get(str(key), ABSENT)
    is_valid_index = type(owner) in (list, tuple) and type(key) is int and key < len(owner)
    return owner[key] if is_valid_index else ABSENT
