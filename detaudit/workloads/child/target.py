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

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_CONVENTIONS = ("get_inputs", "get_init_inputs", "step")


def find_target(module: ModuleType, name: str | None) -> Any:
    """Return the instance, class or factory called `name`, or else the one that the conventions choose."""
    if name is not None:
        return _named(module, name)
    names = vars(module)
    factory = names.get("get_model")
    # Libraries export a `get_model(name)` of their own.
    if callable(factory) and (_is_defined_in(module, factory) or not unfit_arguments(factory, (), {})):
        return factory
    if isinstance(names.get("model"), nn.Module):
        return names["model"]
    if _is_module_class(names.get("Model")):
        return names["Model"]
    classes = [
        key
        for key, value in names.items()
        if _is_module_class(value) and _is_defined_in(module, value) and value.__name__ == key
    ]
    roots = outermost(ast.parse(Path(str(module.__file__)).read_bytes()), classes) if classes else []
    if len(roots) == 1:
        return names[roots[0]]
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
    args, kwargs = spec.get("init_args"), spec.get("init_kwargs")
    given = args is not None or kwargs is not None
    if isinstance(target, nn.Module):
        if given:
            raise UsageError(
                "the model is already built, so --init-arg, `init_args` and `init_kwargs` cannot apply; name its class"
            )
        return target
    name = getattr(target, "__name__", type(target).__name__)
    if (not given or spec.get("keeps_init_inputs")) and (provider := convention(module, "get_init_inputs")):
        provided = as_arguments(provider(), "get_init_inputs")
        # The provided arguments are meant for one class. A factory beside it may need none.
        if not unfit_arguments(target, *provided) or unfit_arguments(target, (), {}):
            args, kwargs = _changed(target, provided, (args or (), kwargs or {})) if given else provided
    if problem := unfit_arguments(target, args or (), kwargs or {}):
        raise UsageError(
            f"cannot build `{name}`: {problem}. Give its arguments with --init-arg, with get_init_inputs() in the "
            "model file, or with `init_args` and `init_kwargs` in a spec"
        )
    model = target(*(args or ()), **(kwargs or {}))
    if not isinstance(model, nn.Module):
        raise UsageError(f"`{name}` returned {type(model).__name__}, not a torch.nn.Module")
    return model


def _changed(target: Callable[..., Any], old: Arguments, new: Arguments) -> Arguments:
    """Return the old arguments with the new in their places, whether each is given by position or by name."""
    try:
        signature = inspect.signature(target, follow_wrapped=False)
        bound, changes = (signature.bind_partial(*args, **kwargs) for args, kwargs in (old, new))
    # The later check of the call will say what is wrong.
    except (TypeError, ValueError):
        return new[0] or old[0], old[1] | new[1]
    for name, value in changes.arguments.items():
        is_rest = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        bound.arguments[name] = bound.arguments.get(name, {}) | value if is_rest else value
    return bound.args, bound.kwargs


def convention(module: ModuleType, name: str) -> Callable[..., Any] | None:
    """Return the file's function of that name, if any. A variable, class or `nn.Module` does not count."""
    value = vars(module).get(name)
    return value if callable(value) and not isinstance(value, nn.Module | type) else None


def as_arguments(value: object, provider: str) -> Arguments:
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


def _named(module: ModuleType, name: str) -> Any:
    target: Any = module
    for part in name.split("."):
        if not hasattr(target, part):
            candidates = _candidates(module)
            close = difflib.get_close_matches(part, candidates if target is module else dir(target), n=1)
            listed = f". Candidates: {', '.join(candidates[:20])}" if candidates else ""
            raise UsageError(
                f"{_label(module)} has no `{name}`" + (f"; did you mean `{close[0]}`?" if close else listed)
            )
        target = getattr(target, part)
    if not callable(target):
        raise UsageError(f"`{name}` is of type {type(target).__name__}, not a module, a class or a factory")
    return target


def _candidates(module: ModuleType) -> list[str]:
    return [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and name not in _CONVENTIONS and _could_be_target(module, value)
    ]


def _could_be_target(module: ModuleType, value: Any) -> bool:
    if isinstance(value, nn.Module):
        return True
    if inspect.isfunction(value):
        return _is_defined_in(module, value) and value.__name__ != "main" and not unfit_arguments(value, (), {})
    return _is_module_class(value) and not value.__module__.startswith("torch.")


def _is_module_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def _is_defined_in(module: ModuleType, value: object) -> bool:
    return f"{getattr(value, '__module__', '')}.".startswith(f"{module.__name__}.")


def _label(module: ModuleType) -> str:
    return Path(module.__file__).name if module.__file__ and not module.__package__ else module.__name__
