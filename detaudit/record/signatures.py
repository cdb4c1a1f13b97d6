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

# These ops allocate without writing.
_EMPTY = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided", "resize_"}
# These ops return views, though their schemas do not say so.
_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"}
# The backward of these only reshapes, so it is not worth knowing their line.
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "t", "transpose", "permute", "squeeze", "unsqueeze", "alias"}
# These ops write their first argument without reading it.
_OVERWRITES = {
    "copy_", "fill_", "zero_", "uniform_", "normal_", "random_", "bernoulli_", "exponential_", "geometric_",
    "cauchy_", "log_normal_", "_foreach_copy_", "_foreach_zero_",
}  # fmt: skip
_COPIES = {"copy_", "_to_copy", "_foreach_copy_"}
# These may wait for the device. So may ops whose result or shape depends on values, which have a tag for it.
_WAITING = {*_COPIES, "lift_fresh", "index_put", "index_put_", "_index_put_impl_", "_linalg_check_errors"}
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# These ops do not use the values of their first argument, and neither do those that end in `_like`.
_SHAPE_ONLY = {"new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided"}
# These parameters of a random op can switch its dropout off.
_DROPOUT_SWITCHES = ("dropout", "dropout_p", "train")
# All ops in these namespaces are collectives.
_COLLECTIVES = {"c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd"}
# An op in these namespaces is a collective if it takes the name of a group.
_MAY_COMMUNICATE = {"_dtensor", "symm_mem"}
_TENSORS = {torch.Tensor, torch.nn.Parameter}
_SEQUENCES = (list, tuple)
_CONSTANTS = {
    bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format,
}  # fmt: skip
_DTYPES_OF_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class Category(Enum):
    """How an op is recorded."""

    COMPUTE = auto()
    # The op reads and writes no values.
    VIEW = auto()
    # The op allocates without writing.
    EMPTY = auto()
    # The op makes a tensor from Python data.
    ENTRY = auto()
    # The op lays a tensor over existing memory.
    ADOPT = auto()
    # The op hands a value to Python.
    READ = auto()
    COLLECTIVE = auto()


_CATEGORY_BY_NAME = {
    "lift_fresh": Category.ENTRY,
    "set_": Category.ADOPT,
    "_local_scalar_dense": Category.READ,
    **dict.fromkeys(_EMPTY, Category.EMPTY),
}


@dataclass(frozen=True, slots=True)
class Signature:
    """The facts about one op overload that do not depend on its arguments."""

    # This is the op as a mode gets it.
    func: Any
    name: str
    # This runs the op.
    call: Callable[..., Any]
    category: Category = Category.COMPUTE
    # For a composite op, this runs the ops that it is made of.
    split: Callable[..., Any] | None = None
    parameters: tuple[str, ...] = ()
    # These are the names and the positions of the arguments that the op writes.
    written: frozenset[str] = frozenset()
    written_at: tuple[int, ...] = ()
    # The op does not use the values of these arguments.
    unread: frozenset[str] = frozenset()
    # The returns at these positions are scratch memory.
    scratch: tuple[int, ...] = ()
    # The op writes these arguments, but they are not outputs.
    workspaces: tuple[str, ...] = ()
    # The op writes a workspace, or makes a library's random state.
    opaque: bool = False
    # The op is part of ATen, so no Python runs inside it.
    builtin: bool = True
    # The op may draw. Any op that is not built in counts.
    random: bool = False
    # The op is in the table of known ops.
    watched: bool = False
    # The op only reshapes.
    ignored: bool = False
    # The op may copy between the host and a device.
    copies: bool = False
    # The host may wait for the device in the op.
    may_wait: bool = False
    # The op returns its argument's values in new memory.
    clones: bool = False
    # The op computes values, is not composite or opaque, and uses no generator. Most ops are simple.
    simple: bool = False

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterable[tuple[str, Any]]:
        return (*zip(self.parameters, args, strict=False), *kwargs.items())

    def argument(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return dict(self.named(args, kwargs)).get(name)

    def may_draw(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Return whether this call of a random op has its dropout on. An op without such a switch always has."""
        switches = [name for name in self.parameters if name in _DROPOUT_SWITCHES]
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
        split_arguments(values, tensors, constants)
        return tensors, fingerprint(constants)

    def written_by(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        written = [args[position] for position in self.written_at if position < len(args)]
        if kwargs:
            written += [value for name, value in kwargs.items() if name in self.written]
        return tensors_in(written)

    def outputs(self, result: Any, written: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return the written arguments and then the new tensors, leaving out scratch memory."""
        if isinstance(result, torch.Tensor):
            is_known = written and result is written[0]
            if is_known or self.scratch:
                return written
            return [*written, result]
        if self.scratch:
            result = [value for index, value in enumerate(result) if index not in self.scratch]
        if not written:
            return tensors_in((result,))
        known = set(map(id, written))
        return written + [tensor for tensor in tensors_in((result,)) if id(tensor) not in known]


def split_arguments(values: Iterable[Any], tensors: list[torch.Tensor], constants: list[object]) -> None:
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
            split_arguments(value, tensors, constants)
        elif isinstance(value, torch.Tensor):
            tensors.append(value)


def fingerprint(constants: list[object]) -> int:
    if constants:
        return xxh3_64_intdigest(repr(constants).encode())
    return 0


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    split_arguments(values, tensors, [])
    return tensors


def with_tensors_for_numbers(func: Any, args: tuple[Any, ...], error: Exception) -> tuple[Any, ...] | None:
    """Return `args` with numbers turned into tensors, if `error` says that the op wanted that, or else None.

    Where torch has made a tensor of a number, it hands a mode the number again, and most ops then refuse it.
    """
    schema = internals.schema(func)
    if schema is None or not str(error).startswith(f"{schema.name}() Expected a value of type 'Tensor'"):
        return None
    converted = {}
    for position, (parameter, value) in enumerate(zip(schema.arguments, args, strict=False)):
        if str(parameter.type) == "Tensor" and type(value) in _DTYPES_OF_NUMBERS:
            converted[position] = torch.scalar_tensor(value, dtype=_DTYPES_OF_NUMBERS[type(value)], device="cpu")
    if not converted:
        return None
    return tuple(converted.get(position, value) for position, value in enumerate(args))


def signature(func: Any) -> Signature:
    schema = internals.schema(func)
    if schema is None:
        return Signature(func, f"higher_order.{func.name()}", func, builtin=False, random=True)
    found = _from_schema(func, schema)
    computes = found.category is Category.COMPUTE
    # A composite or custom op calls further ops, which need the dispatch keys that the program had on.
    if found.split:
        return replace(found, call=keys.as_called(func, found.call), split=keys.as_called(func, found.split))
    if computes and not found.builtin:
        return replace(found, call=keys.as_called(func, found.call))
    return replace(found, simple=computes and not found.random and not found.opaque)


def _from_schema(func: Any, schema: Any) -> Signature:
    name = str(func.overloadpacket)
    namespace, _, short = name.partition(".")
    builtin = namespace == "aten"
    parameters = tuple(argument.name for argument in schema.arguments)
    declared_writes = _declared_writes(schema)
    written = declared_writes | frozenset(UNDECLARED_WRITES.get(name, ()))
    unread = {argument.name for argument in schema.arguments if argument.is_out}
    unread.update(SCRATCH_INPUTS.get(name, ()))
    if builtin and _ignores_first_argument(short):
        unread.add(parameters[0])
    split = internals.decomposition(func) if builtin else None
    return Signature(
        func,
        name,
        internals.kernel(func),
        category=_category(func, namespace, short, bool(declared_writes)),
        split=split,
        parameters=parameters,
        written=written,
        written_at=tuple(position for position, parameter in enumerate(parameters) if parameter in written),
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


def _declared_writes(schema: Any) -> frozenset[str]:
    aliased = [argument for argument in schema.arguments if argument.alias_info]
    return frozenset(argument.name for argument in aliased if argument.alias_info.is_write)


def _ignores_first_argument(short: str) -> bool:
    return short in _OVERWRITES or short in _SHAPE_ONLY or short.endswith("_like")


def _uses_generator(func: Any, name: str, parameters: tuple[str, ...]) -> bool:
    """Return whether the op draws. Torch also tags ops that are given their random state, as attention's backward."""
    is_given_state = "philox_seed" in parameters or name in STATE_INPUTS or name in STATE_MAKERS
    return torch.Tag.nondeterministic_seeded in func.tags and not is_given_state


def _category(func: Any, namespace: str, short: str, writes: bool) -> Category:
    """Return the op's category. `short` is its name without the namespace."""
    schema = internals.schema(func)
    if namespace in _COLLECTIVES or (namespace in _MAY_COMMUNICATE and "group_name" in str(schema)):
        return Category.COLLECTIVE
    if namespace in ("profiler", "prim"):
        return Category.VIEW
    if namespace != "aten":
        return Category.COMPUTE
    if short in _CATEGORY_BY_NAME:
        return _CATEGORY_BY_NAME[short]
    if func.is_view or short in _UNMARKED_VIEWS:
        return Category.VIEW
    if torch.Tag.inplace_view in func.tags or short == "record_stream":
        return Category.VIEW
    returns_tensors = any("Tensor" in str(value.type) for value in schema.returns)
    if returns_tensors or writes:
        return Category.COMPUTE
    return Category.VIEW
