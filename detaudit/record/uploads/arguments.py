"""Names the arguments of a call, so that a wrapper can read or change one however it was passed."""

import inspect
from collections.abc import Callable
from typing import Any


def arguments_by_name(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all the arguments as keywords. For a method, `args` must be without `self`."""
    parameters = [name for name in inspect.signature(function).parameters if name != "self"]
    return dict(zip(parameters, args, strict=False)) | kwargs
