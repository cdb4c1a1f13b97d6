"""Works out, once for each op, what the recorder needs to know from its schema."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from detaudit.ops.scratch import (
    SCRATCH_INPUTS,
    SCRATCH_OUTPUTS,
    SCRATCH_WRITES,
    STATE_INPUTS,
    STATE_MAKERS,
    UNDECLARED_WRITES,
)
from detaudit.record import internals, keys
from detaudit.record.forecast.judge import WATCHED

_EMPTY = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided", "resize_"}
_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"}
# The backward of these only reshapes, so it is not worth knowing their line.
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "t", "transpose", "permute", "squeeze", "unsqueeze", "alias"}
_OVERWRITES = {
    "copy_", "fill_", "zero_", "uniform_", "normal_", "random_", "bernoulli_", "exponential_", "geometric_",
    "cauchy_", "log_normal_", "_foreach_copy_", "_foreach_zero_",
}  # fmt: skip
_COPIES = {"copy_", "_to_copy", "_foreach_copy_"}
# These may wait for the device. So may ops whose result or shape depends on values, which have a tag for it.
_WAITING = {*_COPIES, "lift_fresh", "index_put", "index_put_", "_index_put_impl_", "_linalg_check_errors"}
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_SHAPE_ONLY = {"new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided"}
_TENSORS, _SEQUENCES = {torch.Tensor, torch.nn.Parameter}, (list, tuple)
_COLLECTIVES = {"c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd"}
_MAY_COMMUNICATE = {"_dtensor", "symm_mem"}
_CONSTANTS = {
    bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format,
}  # fmt: skip


class Category(Enum):
    """How an op is recorded.

    A VIEW reads and writes no values. EMPTY allocates without writing. ENTRY makes a tensor from Python data, ADOPT
    lays one over existing memory, and READ hands a value to Python.
    """

    COMPUTE = auto()
    VIEW = auto()
    EMPTY = auto()
    ENTRY = auto()
    ADOPT = auto()
    READ = auto()
    COLLECTIVE = auto()


@dataclass(frozen=True, slots=True)
class Signature:
    """The facts about one op overload that do not depend on its arguments.

    - `func` is the op as a mode gets it, and `call` runs it. `split` runs the ops that a composite one is made of.
    - `written` names the arguments that it writes, and `written_at` has their positions. `unread` names those whose
      values it does not use.
    - `scratch` has the positions of returns that are scratch memory. `workspaces` names the arguments that it writes
      but that are no outputs. An `opaque` op writes a workspace, or makes a library's random state.
    - A `builtin` op is part of ATen, so no Python runs inside it. Any other counts as `random`, as it may draw.
    - A `watched` op is in the table of known ops. An `ignored` one only reshapes.
    - `copies` means that it may copy between the host and a device, `may_wait` that the host may wait for the device in
      it, and `clones` that it returns its argument's values in new memory.
    - A `simple` op computes values, is not composite or opaque, and uses no generator. Most ops are simple.
    """

    func: Any
    name: str
    call: Callable[..., Any]
    category: Category = Category.COMPUTE
    split: Callable[..., Any] | None = None
    parameters: tuple[str, ...] = ()
    written: frozenset[str] = frozenset()
    written_at: tuple[int, ...] = ()
    unread: frozenset[str] = frozenset()
    scratch: tuple[int, ...] = ()
    workspaces: tuple[str, ...] = ()
    opaque: bool = False
    builtin: bool = True
    random: bool = False
    watched: bool = False
    ignored: bool = False
    copies: bool = False
    may_wait: bool = False
    clones: bool = False
    simple: bool = False

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterable[tuple[str, Any]]:
        return (*zip(self.parameters, args, strict=False), *kwargs.items())

    def argument(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return dict(self.named(args, kwargs)).get(name)

    def may_draw(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Return whether this call of a random op has its dropout on. An op without such a switch always has."""
        switches = [name for name in self.parameters if name in ("dropout", "dropout_p", "train")]
        return all(self.argument(name, args, kwargs) for name in switches)

    def draws(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Return whether this call is known to draw from one of torch's generators. A custom op never is."""
        return self.builtin and self.random and self.may_draw(args, kwargs)

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[torch.Tensor], int]:
        """Return the tensors that the call reads, and a hash of its other arguments."""
        values: Iterable[Any] = args
        if self.unread:
            values = [value for name, value in self.named(args, kwargs) if name not in self.unread]
        elif kwargs:
            values = (*args, *kwargs.values())
        tensors: list[torch.Tensor] = []
        constants: list[object] = []
        sort(values, tensors, constants)
        return tensors, fingerprint(constants)

    def written_by(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        written = [args[place] for place in self.written_at if place < len(args)]
        if kwargs:
            written += [value for name, value in kwargs.items() if name in self.written]
        return tensors_in(written)

    def outputs(self, result: Any, written: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return the written arguments and then the new tensors, leaving out scratch memory."""
        if isinstance(result, torch.Tensor):
            is_known = written and result is written[0]
            return written if is_known or self.scratch else [*written, result]
        if self.scratch:
            result = [value for index, value in enumerate(result) if index not in self.scratch]
        if not written:
            return tensors_in((result,))
        known = set(map(id, written))
        return written + [tensor for tensor in tensors_in((result,)) if id(tensor) not in known]


def sort(values: Iterable[Any], tensors: list[torch.Tensor], constants: list[object]) -> None:
    """Append the tensors among `values` to `tensors`, and the plain values to `constants`. Drop anything else."""
    for value in values:
        kind = type(value)
        if kind in _TENSORS:
            tensors.append(value)
        elif kind in _CONSTANTS:
            constants.append(value)
        elif kind is list and _CONSTANTS.issuperset(map(type, value)):
            constants += value
        elif isinstance(value, _SEQUENCES):
            sort(value, tensors, constants)
        elif isinstance(value, torch.Tensor):
            tensors.append(value)


def fingerprint(constants: list[object]) -> int:
    return xxh3_64_intdigest(repr(constants).encode()) if constants else 0


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    sort(values, tensors, [])
    return tensors


def with_tensors_for_numbers(func: Any, args: tuple[Any, ...], error: Exception) -> tuple[Any, ...] | None:
    """Return `args` with numbers turned into tensors, if `error` says that the op wanted that, or else None.

    Where torch has made a tensor of a number, it hands a mode the number again, and most ops then refuse it.
    """
    schema = internals.schema(func)
    if schema is None or not str(error).startswith(f"{schema.name}() Expected a value of type 'Tensor'"):
        return None
    wide = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
    mended = list(args)
    for place, (parameter, value) in enumerate(zip(schema.arguments, args, strict=False)):
        if str(parameter.type) == "Tensor" and type(value) in wide:
            mended[place] = torch.scalar_tensor(value, dtype=wide[type(value)], device="cpu")
    return tuple(mended) if any(new is not old for new, old in zip(mended, args, strict=True)) else None


def signature(func: Any) -> Signature:
    schema = internals.schema(func)
    if schema is None:
        return Signature(func, f"higher_order.{func.name()}", func, builtin=False, random=True)
    name = str(func.overloadpacket)
    namespace, _, short = name.partition(".")
    builtin = namespace == "aten"
    written = {a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write}
    unread = {a.name for a in schema.arguments if a.is_out} | set(SCRATCH_INPUTS.get(name, ()))
    if builtin and (short in _OVERWRITES or short in _SHAPE_ONLY or short.endswith("_like")):
        unread.add(schema.arguments[0].name)
    parameters = tuple(argument.name for argument in schema.arguments)
    all_written = frozenset(written | set(UNDECLARED_WRITES.get(name, ())))
    found = Signature(
        func,
        name,
        internals.kernel(func),
        category=_category(func, namespace, short, bool(written)),
        split=internals.decomposition(func) if builtin else None,
        parameters=parameters,
        written=all_written,
        written_at=tuple(place for place, parameter in enumerate(parameters) if parameter in all_written),
        unread=frozenset(unread),
        scratch=SCRATCH_OUTPUTS.get(name, ()),
        workspaces=SCRATCH_WRITES.get(name, ()),
        opaque=name in SCRATCH_WRITES or name in STATE_MAKERS,
        builtin=builtin,
        random=not builtin or _uses_generator(func, name, parameters),
        watched=name in WATCHED,
        ignored=builtin and short in _RESHAPES,
        copies=builtin and short in _COPIES,
        may_wait=builtin and (short in _WAITING or not _WAITING_TAGS.isdisjoint(func.tags)),
        clones=builtin and short in ("clone", "_pin_memory"),
    )
    if found.split:
        found = replace(found, call=keys.as_called(func, found.call), split=keys.as_called(func, found.split))
    elif found.category is Category.COMPUTE and not builtin:
        found = replace(found, call=keys.as_called(func, found.call))
    is_special = found.split or found.random or found.opaque
    return replace(found, simple=found.category is Category.COMPUTE and not is_special)


def _uses_generator(func: Any, name: str, parameters: tuple[str, ...]) -> bool:
    """Return whether the op draws. Torch also tags ops that are given their random state, as attention's backward."""
    is_given_state = "philox_seed" in parameters or name in STATE_INPUTS or name in STATE_MAKERS
    return torch.Tag.nondeterministic_seeded in func.tags and not is_given_state


def _category(func: Any, namespace: str, short: str, writes: bool) -> Category:
    if namespace in _COLLECTIVES or (namespace in _MAY_COMMUNICATE and "group_name" in str(internals.schema(func))):
        return Category.COLLECTIVE
    if namespace in ("profiler", "prim"):
        return Category.VIEW
    if namespace != "aten":
        return Category.COMPUTE
    special = {"lift_fresh": Category.ENTRY, "set_": Category.ADOPT, "_local_scalar_dense": Category.READ}
    if short in special or short in _EMPTY:
        return special.get(short, Category.EMPTY)
    returns_tensors = any("Tensor" in str(value.type) for value in internals.schema(func).returns)
    in_place_view = torch.Tag.inplace_view in func.tags or short == "record_stream"
    if func.is_view or short in _UNMARKED_VIEWS or in_place_view or not (returns_tensors or writes):
        return Category.VIEW
    return Category.COMPUTE
