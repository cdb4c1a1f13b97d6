"""Loads a pickle with inert stand-ins for all that it names, so that none of its code runs."""

import io
import math
import pickle

# This is the pure Python unpickler. The one in C sizes its memo by numbers in the file, which may be damaged.
from pickle import _Unpickler
from typing import Any

from detaudit.contents.pickles.inert import Inert, Persistent, stand_in
from detaudit.contents.pickles.ndarrays import JOBLIB_ARRAY, dtype_of

# Old protocols and old releases of NumPy write the names on the left.
MODULE_RENAMES = {"__builtin__": "builtins", "copy_reg": "copyreg", "numpy.core.": "numpy._core."}


def load(stream: io.BufferedReader, references: list[Persistent] | None = None) -> Any:
    """Read one pickle, and add to `references` what it refers to outside itself.

    If the pickle also makes calls for their effects, the value is wrapped in a stand-in that holds those too.
    """
    unpickler = _InertUnpickler(stream)
    value = unpickler.load()
    if references is not None:
        references += unpickler.references
    if not unpickler.effects:
        return value
    whole = stand_in("pickle")(effects=unpickler.effects)
    whole.state = value
    return whole


class _InertUnpickler(_Unpickler):
    def __init__(self, stream: io.BufferedReader) -> None:
        super().__init__(stream, encoding="latin1")
        self.stream = stream
        self.references: list[Persistent] = []
        self.effects: list[Inert] = []
        # The table of opcodes is shared by every unpickler, so this one changes a copy.
        self.dispatch = {**self.dispatch, pickle.POP[0]: _InertUnpickler.pop}  # type: ignore[misc]

    def pop(self: Any) -> None:
        """Handle POP, but keep a call whose result is dropped. That is how cloudpickle gives a function its closure."""
        if self.stack and isinstance(self.stack[-1], Inert):
            self.effects.append(self.stack[-1])
        self.load_pop()

    def find_class(self, module: str, name: str) -> Any:
        for old, new in MODULE_RENAMES.items():
            if module.startswith(old):
                module = new + module.removeprefix(old)
        dotted_name = f"{module}.{name}"
        if dotted_name == JOBLIB_ARRAY:
            return _joblib_stand_in(self.stream)
        return stand_in(dotted_name)

    def get_extension(self, code: int) -> None:
        raise ValueError("the registry of extensions may hold real classes")

    def persistent_load(self, identity: Any) -> Any:
        if isinstance(identity, tuple) and identity[:1] == ("module",):
            # The legacy format of torch.save names a module's class together with its source.
            self.effects.append(stand_in("source")(*identity[1:]))
            return identity[1]
        reference = Persistent(identity)
        self.references.append(reference)
        return reference


def _joblib_stand_in(stream: io.BufferedReader) -> type[Inert]:
    """Return a stand-in for joblib's array wrapper, which reads the array's data from the stream.

    joblib writes that data into the middle of the pickle, right after the state of the wrapper.
    """

    def read_data(self: Inert, state: dict[str, Any]) -> None:
        dtype = dtype_of(state["dtype"])
        self.state = state
        if dtype.hasobject:
            self.args = (load(stream),)
            return
        if state.get("numpy_array_alignment_bytes") is not None:
            padding_size = stream.read(1)[0]
            stream.read(padding_size)
        size = math.prod(state["shape"]) * dtype.itemsize
        self.args = (stream.read(size),)

    return type("Inert", (Inert,), {"dotted_name": JOBLIB_ARRAY, "__setstate__": read_data})
