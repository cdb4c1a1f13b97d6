"""Rebuilds NumPy's arrays and Python's own values from their inert stand-ins."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from detaudit.contents.pickles.inert import Inert, origin_of

JOBLIB_ARRAY = "joblib.numpy_pickle.NumpyArrayWrapper"
RECONSTRUCTED = "numpy._core.multiarray._reconstruct"
FROM_BUFFER = "numpy._core.numeric._frombuffer"
SCALAR = "numpy._core.multiarray.scalar"


def plain(value: Any) -> Any:
    """Rebuild bytes and sets, which older protocols write as calls. Any other value is returned as it is."""
    origin = origin_of(value)
    if origin == "_codecs.encode" and value.args[1:] == ("latin1",):
        return value.args[0].encode("latin1")
    if origin == "builtins.bytes" and not value.args:
        return b""
    if origin == "builtins.set":
        return set(*value.args)
    if origin == "builtins.frozenset":
        return frozenset(*value.args)
    return value


def dtype_of(value: Inert) -> np.dtype[Any]:
    """Rebuild a NumPy dtype from its stand-in."""
    code = value.args[0]
    _, byte_order, subarray, names, fields, size, *rest = value.state
    if subarray:
        return np.dtype((dtype_of(subarray[0]), subarray[1]))
    if names:
        formats = [dtype_of(fields[name][0]) for name in names]
        offsets = [fields[name][1] for name in names]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    if code in ("M8", "m8"):
        unit, count, *_ = rest[-1][1]
        code += f"[{count}{plain(unit).decode()}]"
    return np.dtype("O" if code.startswith("O") else byte_order + code)


def array_of(value: Inert) -> tuple[NDArray[Any], str] | None:
    """Return the array that a stand-in describes, with a text that gives its class and memory order.

    An array of objects gives None, as any other object does.
    """
    try:
        return _array_of(value)
    except (ValueError, TypeError, LookupError, AttributeError):
        # The value is then walked as it was pickled, which loses nothing.
        return None


def _array_of(value: Inert) -> tuple[NDArray[Any], str] | None:
    if value.origin == RECONSTRUCTED:
        _, shape, dtype, is_fortran, data = value.state
        kind, order = value.args[0].origin, "F" if is_fortran else "C"
    elif value.origin == FROM_BUFFER:
        data, dtype, shape, order = value.args
        kind = "numpy.ndarray"
    elif value.origin == JOBLIB_ARRAY:
        (data,) = value.args
        dtype, shape, order = value.state["dtype"], value.state["shape"], value.state["order"]
        kind = value.state["subclass"].origin
    elif value.origin == SCALAR:
        dtype, data = value.args
        kind, shape, order = "numpy scalar", (), "C"
    else:
        return None
    # frombuffer refuses a dtype that holds objects, so bytes from the file never become pointers.
    array = np.frombuffer(plain(data), dtype_of(dtype)).reshape(shape, order=order)  # type: ignore[call-overload]
    has_metadata = len(dtype.state) > 8 and array.dtype.kind not in "Mm"
    return None if has_metadata else (array, f"<{kind}, order {order}>")
