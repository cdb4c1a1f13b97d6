"""Finds the model in an executed file, and builds it."""

import ast
import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from detaudit.errors import UsageError
from detaudit.spec.target import outermost
from detaudit.workloads.child.execution import is_within_package

CallArguments = tuple[tuple[Any, ...], dict[str, Any]]
# A model's file may define functions with these names, and they are never the model itself.
_CONVENTIONS = ("get_inputs", "get_init_inputs", "step")


def find_target(module: ModuleType, name: str | None) -> Any:
    """Return the instance, class or factory called `name`, or else the one that the conventions choose."""
    if name is not None:
        return _named(module, name)
    members = vars(module)
    if _is_factory(module, members.get("get_model")):
        return members["get_model"]
    if isinstance(members.get("model"), nn.Module):
        return members["model"]
    if _is_module_class(members.get("Model")):
        return members["Model"]
    roots = _outermost_classes(module)
    if len(roots) == 1:
        return members[roots[0]]
    candidates = list(dict.fromkeys([*roots, *_candidates(module)]))
    label = _label(module)
    if not candidates:
        raise UsageError(
            f"{label} defines no model; add `get_model()`, or audit it as a program with `detaudit script {label}`"
        )
    raise UsageError(
        f"cannot tell which model of {label} to audit; name one, as in {label}:{candidates[0]}. "
        f"Candidates: {', '.join(candidates)}"
    )


def build_model(module: ModuleType, target: Any, spec: Mapping[str, Any]) -> nn.Module:
    """Return the target if it is a model, or else call it with the arguments from the spec or the file."""
    if isinstance(target, nn.Module):
        if _gives_init_arguments(spec):
            raise UsageError(
                "the model is already built, so --init-arg, `init_args` and `init_kwargs` cannot apply; name its class"
            )
        return target
    name = getattr(target, "__name__", type(target).__name__)
    args, kwargs = _init_arguments(module, target, spec)
    if problem := unfit_arguments(target, args, kwargs):
        raise UsageError(
            f"cannot build `{name}`: {problem}. Give its arguments with --init-arg, with get_init_inputs() in the "
            "model file, or with `init_args` and `init_kwargs` in a spec"
        )
    model = target(*args, **kwargs)
    if not isinstance(model, nn.Module):
        raise UsageError(f"`{name}` returned {type(model).__name__}, not a torch.nn.Module")
    return model


def _gives_init_arguments(spec: Mapping[str, Any]) -> bool:
    return spec.get("init_args") is not None or spec.get("init_kwargs") is not None


def _init_arguments(module: ModuleType, target: Any, spec: Mapping[str, Any]) -> CallArguments:
    """Return the spec's arguments, those of the file's `get_init_inputs`, or the first laid over the second."""
    from_spec = (spec.get("init_args") or (), spec.get("init_kwargs") or {})
    spec_replaces_file = _gives_init_arguments(spec) and not spec.get("keeps_init_inputs")
    provider = convention(module, "get_init_inputs")
    if spec_replaces_file or not provider:
        return from_spec
    from_file = as_arguments(provider(), "get_init_inputs")
    # The file's arguments are meant for one class. A factory beside it may need none.
    if unfit_arguments(target, *from_file) and _needs_no_arguments(target):
        return from_spec
    if _gives_init_arguments(spec):
        return _overridden(target, from_file, from_spec)
    return from_file


def _overridden(target: Callable[..., Any], old: CallArguments, new: CallArguments) -> CallArguments:
    """Return the old arguments with the new in their places, whether each is given by position or by name."""
    old_args, old_kwargs = old
    new_args, new_kwargs = new
    try:
        signature = inspect.signature(target, follow_wrapped=False)
        bound = signature.bind_partial(*old_args, **old_kwargs)
        changes = signature.bind_partial(*new_args, **new_kwargs)
    except (TypeError, ValueError):
        # The later check of the call will say what is wrong.
        return new_args or old_args, old_kwargs | new_kwargs
    for name, value in changes.arguments.items():
        if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            bound.arguments[name] = bound.arguments.get(name, {}) | value
        else:
            bound.arguments[name] = value
    return bound.args, bound.kwargs


def convention(module: ModuleType, name: str) -> Callable[..., Any] | None:
    """Return the file's function of that name, if any. A variable, class or `nn.Module` does not count."""
    value: object = vars(module).get(name)
    if not callable(value) or isinstance(value, nn.Module | type):
        return None
    return value


def as_arguments(value: object, provider: str) -> CallArguments:
    """Turn a value into arguments: a list is positional, a dict is by keyword, and anything else is the only one."""
    if value is None:
        raise UsageError(f"{provider}() returned None; return a list, or a dict of keyword arguments")
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise UsageError(
                f"{provider}() returned a dict whose keys are not names; put it in a list to pass it whole"
            )
        return (), dict(value)
    if type(value) in (list, tuple) and isinstance(value, Sequence):
        return tuple(value), {}
    return (value,), {}


def unfit_arguments(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Return why the arguments do not fit the function's signature. None means that they do, or that it is unknown."""
    try:
        # A decorator may supply arguments, so what it wraps does not count.
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return None
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        return f"{error} (it takes {', '.join(signature.parameters) or 'none'})"
    return None


def _needs_no_arguments(function: Callable[..., Any]) -> bool:
    return not unfit_arguments(function, (), {})


def _named(module: ModuleType, name: str) -> Any:
    target: Any = module
    for part in name.split("."):
        if not hasattr(target, part):
            raise UsageError(f"{_label(module)} has no `{name}`{_suggestion(module, target, part)}")
        target = getattr(target, part)
    if not callable(target):
        raise UsageError(f"`{name}` is of type {type(target).__name__}, not a module, a class or a factory")
    return target


def _suggestion(module: ModuleType, owner: object, missing: str) -> str:
    """Return the end of the message that says that `owner` has no attribute called `missing`."""
    candidates = _candidates(module)
    names = candidates if owner is module else dir(owner)
    if close := difflib.get_close_matches(missing, names, n=1):
        return f"; did you mean `{close[0]}`?"
    if candidates:
        return f". Candidates: {', '.join(candidates[:20])}"
    return ""


def _is_factory(module: ModuleType, value: object) -> bool:
    """Return whether the file's `get_model` builds its model. Libraries export a `get_model(name)` of their own."""
    return callable(value) and (_is_defined_in(module, value) or _needs_no_arguments(value))


def _outermost_classes(module: ModuleType) -> list[str]:
    """Return the names of the file's own `nn.Module` classes that none of the others uses."""
    classes = []
    for name, value in vars(module).items():
        if _is_module_class(value) and _is_defined_in(module, value) and value.__name__ == name:
            classes.append(name)
    if not classes:
        return []
    tree = ast.parse(Path(str(module.__file__)).read_bytes())
    return outermost(tree, classes)


def _candidates(module: ModuleType) -> list[str]:
    """Return the names that the user might have meant as the target."""
    return [name for name, value in vars(module).items() if _could_be_target(module, name, value)]


def _could_be_target(module: ModuleType, name: str, value: Any) -> bool:
    if name.startswith("_") or name in _CONVENTIONS:
        return False
    if isinstance(value, nn.Module):
        return True
    if inspect.isfunction(value):
        return _is_defined_in(module, value) and value.__name__ != "main" and _needs_no_arguments(value)
    return _is_module_class(value) and not value.__module__.startswith("torch.")


def _is_module_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def _is_defined_in(module: ModuleType, value: object) -> bool:
    return is_within_package(getattr(value, "__module__", ""), module.__name__)


def _label(module: ModuleType) -> str:
    """Return the name by which the user knows the module: a lone file's name, or else the dotted name."""
    if module.__file__ and not module.__package__:
        return Path(module.__file__).name
    return module.__name__
