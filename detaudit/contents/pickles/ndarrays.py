"""Rebuilds NumPy's arrays and Python's own values from their inert stand-ins."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detaudit.contents.pickles.inert import Inert, builder_of

JOBLIB_ARRAY = "joblib.numpy_pickle.NumpyArrayWrapper"
RECONSTRUCTED = "numpy._core.multiarray._reconstruct"
FROM_BUFFER = "numpy._core.numeric._frombuffer"
SCALAR = "numpy._core.multiarray.scalar"
# A dtype's state has this many entries. One more holds its metadata, which for a time includes the unit.
DTYPE_STATE_LENGTH = 8


class RebuiltArray(NamedTuple):
    array: NDArray[Any]
    # This gives the array's class and memory order.
    description: str


def builtin_of(value: Any) -> Any:
    """Rebuild bytes and sets, which older protocols write as calls. Any other value is returned as it is."""
    builder = builder_of(value)
    if builder == "_codecs.encode" and value.args[1:] == ("latin1",):
        return value.args[0].encode("latin1")
    if builder == "builtins.bytes" and not value.args:
        return b""
    if builder == "builtins.set":
        return set(*value.args)
    if builder == "builtins.frozenset":
        return frozenset(*value.args)
    return value


def dtype_of(value: Inert) -> np.dtype[Any]:
    """Rebuild a NumPy dtype from its stand-in."""
    code = value.args[0]
    _, byte_order, subarray, names, fields, size, *rest = value.state
    if subarray:
        element_dtype, shape = subarray
        return np.dtype((dtype_of(element_dtype), shape))
    if names:
        formats = [dtype_of(fields[name][0]) for name in names]
        offsets = [fields[name][1] for name in names]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    if code.startswith("O"):
        return np.dtype("O")
    if code in ("M8", "m8"):
        # A date or a duration has its unit in the last entry of the state.
        unit, count, *_ = rest[-1][1]
        code += f"[{count}{builtin_of(unit).decode()}]"
    dtype: np.dtype[Any] = np.dtype(byte_order + code)
    return dtype


def array_of(value: Inert) -> RebuiltArray | None:
    """Return the array that a stand-in describes. An array of objects gives None, as any other object does."""
    try:
        return _array_of(value)
    except (ValueError, TypeError, LookupError, AttributeError):
        # The value is then walked as it was pickled, which loses nothing.
        return None


def _array_of(value: Inert) -> RebuiltArray | None:
    if value.dotted_name == RECONSTRUCTED:
        _, shape, dtype, is_fortran, data = value.state
        class_name = value.args[0].dotted_name
        order = "F" if is_fortran else "C"
    elif value.dotted_name == FROM_BUFFER:
        data, dtype, shape, order = value.args
        class_name = "numpy.ndarray"
    elif value.dotted_name == JOBLIB_ARRAY:
        (data,) = value.args
        dtype = value.state["dtype"]
        shape = value.state["shape"]
        order = value.state["order"]
        class_name = value.state["subclass"].dotted_name
    elif value.dotted_name == SCALAR:
        dtype, data = value.args
        shape = ()
        order = "C"
        class_name = "numpy scalar"
    else:
        return None
    # frombuffer refuses a dtype that holds objects, so bytes from the file never become pointers.
    elements = np.frombuffer(builtin_of(data), dtype_of(dtype))
    array = elements.reshape(shape, order=order)  # type: ignore[call-overload]
    is_time = array.dtype.kind in "Mm"
    if len(dtype.state) > DTYPE_STATE_LENGTH and not is_time:
        # The rebuilt dtype lacks the metadata, so a difference in that would be lost.
        return None
    return RebuiltArray(array, f"<{class_name}, order {order}>")
